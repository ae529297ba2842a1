-- Merge a beat's records with the stored ones. The higher rank wins.
--   ARGV[1]    the app's channel
--   ARGV[2]    a barrier, announced with the changes: whoever hears it has heard all earlier ones
--   ARGV[3]    the app's field, which is present once its records are known to be complete
--   ARGV[4]    the epoch in which the caller knows of every claim, or ''
--   ARGV[5..]  a field and its record, for each entry
-- Returns the epoch, 1 if the records are complete, 1 if the barrier was announced, and a
-- line for each of the app's records.

local CHANNEL, BARRIER, APP, COMPLETE_IN = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local ENTRIES = string.sub(APP, 1, -2) .. ','
-- Another app's beats may only be stopped, so what they left is kept much longer.
local OTHER_APPS_SECONDS = 90 * 86400

local now = tonumber(clock[1])
if not epoch then
  epoch = string.format('%d', now_us)
  redis.call('HSET', STATE, 'format', FORMAT, 'epoch', epoch)
end

local changes = {BARRIER}
for i = 5, #ARGV, 2 do
  local field, stored = ARGV[i], redis.call('HGET', STATE, ARGV[i])
  local rank, keep_until, rest = parse(ARGV[i + 1])
  local is_newer = true
  if stored then
    local stored_rank, stored_until, stored_rest = parse(stored)
    keep_until = math.max(keep_until, stored_until)
    if stored_rank >= rank then
      rank, rest, is_newer = stored_rank, stored_rest, false
    end
  end
  local record = string.format('%d %d %s', rank, keep_until, rest)
  redis.call('HSET', STATE, field, record)
  if is_newer then
    changes[#changes + 1] = line(field, record)
  end
end

-- Old records are dropped only by a beat that has read them, and so has renewed those it wants.
local is_complete = COMPLETE_IN == epoch
if is_complete then
  redis.call('HSET', STATE, APP, string.format('0 %d {}', now))
end
local lines, fields = {}, redis.call('HGETALL', STATE)
for i = 1, #fields, 2 do
  local field, record = fields[i], fields[i + 1]
  if is_record(field) then
    local ours = string.sub(field, 1, #ENTRIES) == ENTRIES
    local _, keep_until = parse(record)
    if is_complete and keep_until + (ours and 0 or OTHER_APPS_SECONDS) < now then
      redis.call('HDEL', STATE, field)
    elseif ours then
      lines[#lines + 1] = line(field, record)
    end
  end
end
return {epoch, redis.call('HEXISTS', STATE, APP), announce(CHANNEL, changes) and 1 or 0, lines}
