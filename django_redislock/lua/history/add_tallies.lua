-- Add to the figures of contention.
--   KEYS[1]    the hash of tallies
--   ARGV[1]    for how many ms the history is kept
--   ARGV[2..]  each tally's id and "<waited> <turned away> <total wait> <longest wait> <the rest>"
-- Returns how many tallies the hash has.

local function parse(text)
  local waited, turned_away, total_wait, longest_wait, rest =
    string.match(text, '^(%S+) (%S+) (%S+) (%S+) (.*)')
  return {
    waited = tonumber(waited), turned_away = tonumber(turned_away),
    total_wait = tonumber(total_wait), longest_wait = tonumber(longest_wait), rest = rest,
  }
end

local function add(old, new)
  return string.format('%.0f %.0f %.6f %.6f ',
    old.waited + new.waited,
    old.turned_away + new.turned_away,
    old.total_wait + new.total_wait,
    math.max(old.longest_wait, new.longest_wait)) .. new.rest
end

for i = 2, #ARGV, 2 do
  local id = ARGV[i]
  local tally = ARGV[i + 1]
  local stored = redis.call('HGET', KEYS[1], id)
  if stored then
    tally = add(parse(stored), parse(tally))
  end
  redis.call('HSET', KEYS[1], id, tally)
end
redis.call('PEXPIRE', KEYS[1], ARGV[1])
return redis.call('HLEN', KEYS[1])
