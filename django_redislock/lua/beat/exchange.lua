-- Merge a beat's records with the stored ones. The higher rank wins.
--   ARGV[1]    the app's channel
--   ARGV[2]    a mark, announced with the changes: whoever hears it has heard all before it
--   ARGV[3]    the app's field, which is present once its records are known to be complete
--   ARGV[4]    the epoch for which the caller vouches for that, or ''
--   ARGV[5..]  a field and its record, for each entry
-- Returns the epoch, 1 if the records are complete, 1 if the mark was announced, and a
-- line for each of the app's records.

local CHANNEL, MARK, APP, VOUCHED = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local ENTRIES = string.sub(APP, 1, -2) .. ','
-- Another app's beats may only be stopped, so what they left is kept much longer.
local OTHER_APPS_SECONDS = 90 * 86400

local now = tonumber(clock[1])
if not epoch then
  epoch = string.format('%d', now_us)
  redis.call('HSET', STATE, 'format', FORMAT, 'epoch', epoch)
end

local news = {MARK}
for i = 5, #ARGV, 2 do
  local field, stored = ARGV[i], redis.call('HGET', STATE, ARGV[i])
  local rank, keep_until, rest = parse(ARGV[i + 1])
  local is_news = true
  if stored then
    local stored_rank, stored_until, stored_rest = parse(stored)
    keep_until = math.max(keep_until, stored_until)
    if stored_rank >= rank then
      rank, rest, is_news = stored_rank, stored_rest, false
    end
  end
  local record = string.format('%d %d %s', rank, keep_until, rest)
  redis.call('HSET', STATE, field, record)
  if is_news then
    news[#news + 1] = line(field, record)
  end
end

-- Only a beat that has read the records has had the chance to say which it still wants.
local vouched = VOUCHED == epoch
if vouched then
  redis.call('HSET', STATE, APP, string.format('0 %d {}', now))
end
local lines, fields = {}, redis.call('HGETALL', STATE)
for i = 1, #fields, 2 do
  local field, record = fields[i], fields[i + 1]
  if is_record(field) then
    local ours = string.sub(field, 1, #ENTRIES) == ENTRIES
    local _, keep_until = parse(record)
    if vouched and keep_until + (ours and 0 or OTHER_APPS_SECONDS) < now then
      redis.call('HDEL', STATE, field)
    elseif ours then
      lines[#lines + 1] = line(field, record)
    end
  end
end
return {epoch, redis.call('HEXISTS', STATE, APP), announce(CHANNEL, news) and 1 or 0, lines}
