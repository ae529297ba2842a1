-- Take a lock away from one named holder, tell it, and serve the next waiter.
--   KEYS[2]  the lock's key
--   ARGV[2]  the holder's id, as inspect.lua gave it
-- Returns 1, or 0 if that holder does not hold this lock.

local key, id = KEYS[2], ARGV[2]
work_even_if_memory_is_full()
load_roll_call()

local lock = open_any_key(key)
local freed = foreign_id(lock) == id
local holder = find_ticket(lock.first)
for _ = 1, lock.holders do
  if holder.id == id then
    revoke(lock, holder)
    freed = true
    break
  end
  holder = find_ticket(holder.after)
end

if freed and lock.holders == 0 then
  redis.call('UNLINK', key)  -- another program's value may be large
  lock.value = false
end
admit_waiters(lock)
commit()
return freed and 1 or 0
