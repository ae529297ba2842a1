-- Give up a lock, or a place in its queue: compare the key's value with the caller's
-- and delete it in one step, then hand the lock to whoever is next.
--   KEYS[2]  the lock's key
--   ARGV[2]  '1' if the caller has been listening without a break
--   ARGV[3]  the ticket's id
--   ARGV[4]  its stamp, which rises with every request
--   ARGV[5]  milliseconds for which the lock stays taken (min_hold), or 0
-- Returns 1, or 0 if the caller did not hold the lock any more.

local key, id, stamp, rest = KEYS[2], ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5])
work_even_if_memory_is_full()
prefetch({'format', 'roll', 'fence', 'lock ' .. key, 'ticket ' .. id})
open_registry(ARGV[2])

local lock = open_lock(key, redis.pcall('GET', key))
local ticket = find_ticket(id)
-- During a roll call nothing has been granted, so a forgotten holder was still alone.
local held = ticket or lock.value == id or roll_call

if ticket and tonumber(ticket.stamp) > stamp then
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
return held and 1 or 0
