-- Add to the figures of contention.
--   KEYS[1]    the hash of tallies
--   ARGV[1]    for how many ms the history is kept
--   ARGV[2..]  each tally's id and "<waited> <turned away> <total wait> <longest wait> <hour> <key>"
-- Returns how many tallies the hash has.

local FIGURES = '^(%S+) (%S+) (%S+) (%S+) (.*)'

for i = 2, #ARGV, 2 do
  local tally, stored = ARGV[i + 1], redis.call('HGET', KEYS[1], ARGV[i])
  if stored then
    local new, old = {string.match(tally, FIGURES)}, {string.match(stored, FIGURES)}
    tally = string.format('%.0f %.0f %.6f %.6f ', new[1] + old[1], new[2] + old[2],
      new[3] + old[3], math.max(tonumber(new[4]), tonumber(old[4]))) .. new[5]
  end
  redis.call('HSET', KEYS[1], ARGV[i], tally)
end
redis.call('PEXPIRE', KEYS[1], ARGV[1])
return redis.call('HLEN', KEYS[1])
