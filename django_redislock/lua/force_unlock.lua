-- Take a lock away from one named holder, tell it, and serve the next waiter.
--   KEYS[2]  the lock's key
--   ARGV[3]  the holder's id, as inspect.lua gave it
-- Returns 1, or 0 if that holder does not hold this lock.

-- A ticket doesn't name its lock. In a group too large to walk, the caller's word is taken.
local function holds(lock, ticket)
  local other = find_ticket(lock.first)
  for _ = 1, math.min(lock.holders, 200) do
    if other == ticket then
      return true
    end
    other = find_ticket(other.after)
  end
  return lock.holders > 200 and other.mode == ticket.mode
end

local key, id = KEYS[2], ARGV[3]
work_even_if_memory_is_full()
local settled = load_epoch()
epoch = settled and epoch

local lock = open_any_key(key)
local holder = find_ticket(id)
local freed = foreign_id(lock) == id
if holder and holder.state ~= 'waiting' and holds(lock, holder) then
  revoke(lock, holder)
  freed = true
end

if freed and lock.holders == 0 then
  redis.call('UNLINK', key)  -- another program's value may be large
  lock.value = false
end
if settled then
  admit_waiters(lock)
end
commit()
return with_expiries(freed and 1 or 0)
