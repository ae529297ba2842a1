-- Whether anyone has one lock, where that shows at a glance. It changes nothing.
--   KEYS[2]  the lock's key
-- Returns 1 or 0, or nil if the records must first be settled, as inspect.lua does.

local known = redis.call('HMGET', KEYS[1], 'format', 'epoch', 'origin', 'roll', 'lock ' .. KEYS[2])
local format, epoch, origin, roll, lock = known[1], known[2], known[3], known[4], known[5]
if format ~= '1' or not epoch or roll
    or string.match(epoch, ' .*') ~= string.match(ARGV[1], ' .*') then  -- another server's
  return nil
end

local has_key = redis.call('EXISTS', KEYS[2])
if not lock then
  return has_key
end

-- Holders come first in a lock's line, and one that lives is enough.
local first = redis.call('HGET', KEYS[1], 'ticket ' .. string.match(lock, '^%S+'))
local state, expires, renewed = string.match(first, '^(%S+) %S+ (%S+) %S+ %S+ (%S+)')
local clock = redis.call('TIME')
local lives = state ~= 'waiting' and tonumber(expires) > clock[1] * 1000 + clock[2] / 1000
  and tonumber(renewed) >= tonumber(string.match(origin, '^%S+ %S+ %S+ (%S+)'))
return lives and has_key == 1 and 1 or nil
