-- Keys that other programs have set under our prefix.

-- An id that changes with the key's owner, without showing a value that may be secret.
local function foreign_id(lock)
  local sample = lock.value
  if type(sample) == 'string' then
    sample = #sample .. ' ' .. sample:sub(1, 1024)
  else
    sample = redis.call('TYPE', lock.key).ok
    if sample == 'hash' then
      sample = sample .. ' ' .. (redis.call('HSCAN', lock.key, 0, 'COUNT', 1)[2][1] or '')
    end
  end
  return 'foreign-' .. redis.sha1hex(sample):sub(1, 16)
end
