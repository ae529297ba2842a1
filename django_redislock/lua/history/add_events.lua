-- Store the events whose id is new.
--   KEYS[1]    the hash of one kind of event
--   ARGV[1]    for how many ms the history is kept
--   ARGV[2..]  each event's id and text
-- Returns how many events the hash has.

for i = 2, #ARGV, 2 do
  redis.call('HSETNX', KEYS[1], ARGV[i], ARGV[i + 1])
end
redis.call('PEXPIRE', KEYS[1], ARGV[1])
return redis.call('HLEN', KEYS[1])
