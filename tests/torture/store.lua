-- A fenced counter, standing in for a database row.
--   KEYS[1]  the counter
--   ARGV[1]  the caller's fence
--   ARGV[2]  the new value, or nothing to claim the counter and read it
-- Returns the value, or nil if a later holder has been here.

if tonumber(redis.call('HGET', KEYS[1], 'fence') or 0) > tonumber(ARGV[1]) then
  return nil
end
redis.call('HSET', KEYS[1], 'fence', ARGV[1])
if ARGV[2] then
  redis.call('HSET', KEYS[1], 'value', ARGV[2])
  redis.call('RPUSH', KEYS[1] .. ':writes', ARGV[2])
end
return tonumber(redis.call('HGET', KEYS[1], 'value') or 0)
