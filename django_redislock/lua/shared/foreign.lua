-- Keys under our prefix as operators meet them: any program may have set one.

local LONGEST_VALUE = 16384
local FIRST_MEMBERS = {
  hash = {'HSCAN', 0, 'COUNT', 1},
  set = {'SSCAN', 0, 'COUNT', 1},
  zset = {'ZSCAN', 0, 'COUNT', 1},
}

-- Like open_lock, but a key that the registry doesn't know is left exactly as it is.
local function open_any_key(key)
  local size = redis.pcall('STRLEN', key)
  local value
  if type(size) == 'number' and size > LONGEST_VALUE then
    value = size .. ' ' .. redis.call('GETRANGE', key, 0, LONGEST_VALUE)
  else
    value = redis.pcall('GET', key)
  end
  if read('lock ' .. key) then
    return open_lock(key, value)
  end
  local lock = load_lock(key)
  lock.value = value
  return lock
end

-- An id that changes with the key's owner, without showing a value that may be secret.
-- False unless the key is there and none of our holders has it.
local function foreign_id(lock)
  if lock.holders > 0 or not lock.value then
    return false
  end
  local sample = lock.value
  if type(sample) ~= 'string' then
    sample = redis.call('TYPE', lock.key).ok
    local scan = FIRST_MEMBERS[sample]
    if scan then
      sample = sample .. ' ' .. (redis.call(scan[1], lock.key, unpack(scan, 2))[2][1] or '')
    end
  end
  return 'foreign-' .. redis.sha1hex(sample):sub(1, 16)
end
