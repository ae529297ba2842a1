-- Claim a tick by compare-and-set. A repeated call finds its own claim and succeeds.
--   ARGV[1]  the app's channel
--   ARGV[2]  the epoch up to which the caller has heard of every claim
--   ARGV[3]  the entry's field
--   ARGV[4]  the rank of the record by which the entry is due
--   ARGV[5]  the new record
-- Returns the line that stands now, or '' if the caller must exchange records first.

local CHANNEL, EPOCH, FIELD, SEEN, CLAIM = unpack(ARGV)

local stored = epoch == EPOCH and redis.call('HGET', STATE, FIELD)
if not stored then
  return ''
end
local rank, _, rest = parse(stored)
local _, _, claimed = parse(CLAIM)
if rank > tonumber(SEEN) and rest ~= claimed then
  return line(FIELD, stored)
end
-- A repeat writes too, because WAIT counts only the writes of its own connection.
redis.call('HSET', STATE, FIELD, CLAIM)
announce(CHANNEL, {'', line(FIELD, CLAIM)})
return line(FIELD, CLAIM)
