-- Give up a lock, or a place in its queue: compare the key's value with the caller's
-- and delete it in one step, then hand the lock to whoever is next.
--   KEYS[2]  the lock's key
--   ARGV[2]  '1' if the caller has been listening without a break
--   ARGV[3]  the ticket's id
--   ARGV[4]  optional: milliseconds for which the lock stays taken (min_hold)
--   ARGV[5]  optional: the ticket's stamp, if the caller may ask for the lock again
-- Returns 1, 2 if the lock went to a waiter, or 0 if the caller did not hold it any more.

local key, id = KEYS[2], ARGV[3]
local value = redis.pcall('GET', key)

-- The usual case is the classic lock: the key is ours, and ours is the only ticket.
if value == id and #ARGV == 3 then
  local field, alone = 'lock ' .. key, id .. ' - ' .. id .. ' '
  if string.sub(redis.call('HGET', KEYS[1], field) or '', 1, #alone) == alone then
    redis.call('DEL', key)
    redis.call('HDEL', KEYS[1], field, 'ticket ' .. id)
    return 1
  end
end

--[[ shared files ]]

local rest, stamp = tonumber(ARGV[4] or 0), ARGV[5] and tonumber(ARGV[5])
work_even_if_memory_is_full()
prefetch({'format', 'roll', 'fence', 'lock ' .. key, 'ticket ' .. id})
open_registry(ARGV[2])

local lock = open_lock(key, value)
local ticket = find_ticket(id)
-- During a roll call nothing has been granted, so a forgotten holder was still alone.
local held = ticket or lock.value == id or roll_call

if ticket and stamp and tonumber(ticket.stamp) > stamp then
  -- The network delayed this request, and the caller has asked for the lock again.
  held = false
elseif ticket and ticket.state ~= 'waiting' and rest > 0 then
  ticket.state = 'resting'
  hold_until(lock, ticket, now + rest)
else
  if ticket then
    remove_ticket(lock, ticket)
  end
  local own_value = ticket and key_value(ticket) or id
  if lock.value == own_value and lock.holders == 0 then
    redis.call('DEL', key)
    lock.value = false
  end
  drop_expired(lock)
  admit_waiters(lock)
end
commit()
return held and (changed.fence and 2 or 1) or 0
