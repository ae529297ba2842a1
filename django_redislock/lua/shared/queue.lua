-- Who may hold a lock, and who is next. A mode is 'exclusive', 'shared' or a limit.

local WAITER_LEASE_MS = 2000
local GROUP = 'django_redislock:group:'

-- Waiters that one script may drop or admit. The next script goes on from there.
local steps_left = 200

-- What the lock's key holds: the id of its only holder, or a mark that a group shares.
local function key_value(ticket)
  return ticket.mode == 'exclusive' and ticket.id or GROUP .. ticket.mode
end

local function process_of(ticket)
  return string.match(ticket.id, '^[^-]*')
end

local function revoke(lock, ticket)
  remove_ticket(lock, ticket)
  publish(process_of(ticket), 'lost ' .. ticket.id .. ' ' .. ticket.fence)
end

local function drop_expired(lock)
  if lock.holders > 0 and lock.earliest < now then
    local ticket = find_ticket(lock.first)
    lock.earliest, changed[lock.field] = lock.latest, lock
    for _ = 1, lock.holders do
      if ticket.expires < now then
        remove_ticket(lock, ticket)
      else
        lock.earliest = math.min(lock.earliest, ticket.expires)
      end
      ticket = find_ticket(ticket.after)
    end
    -- The more holders, the rarer the walk, so that its share of the server's time is fixed.
    local pause = math.floor(lock.holders / 10)
    lock.earliest = math.min(lock.latest, math.max(lock.earliest, now + pause))
  end
  while lock.waiters > 0 and steps_left > 0 and find_ticket(lock.next_up).expires < now do
    remove_ticket(lock, tickets[lock.next_up])
    steps_left = steps_left - 1
  end
end

-- Load a lock, and settle any difference between its record and its key.
-- `value` is the result of GET: text, false, or an error table for another type.
local function open_lock(key, value)
  local lock = load_lock(key)
  local ours = lock.holders > 0 and key_value(find_ticket(lock.first))
  drop_expired(lock)
  if lock.holders == 0 then
    if value and (value == ours
        or not roll_call and type(value) == 'string' and value:sub(1, #GROUP) == GROUP) then
      redis.call('DEL', key)
      value = false
    end
  elseif value ~= ours then
    -- A missing key was deleted on purpose only if the server says it never evicted one.
    local stats = not value and redis.pcall('INFO', 'stats')
    if stats and (type(stats) ~= 'string' or string.find(stats, '\nevicted_keys:[1-9]')) then
      redis.call('SET', key, ours, 'PXAT', string.format('%d', lock.latest))
      value = ours
    else
      while lock.holders > 0 do
        revoke(lock, find_ticket(lock.first))
      end
    end
  end
  lock.value = value
  return lock
end

local function has_room(lock, ticket)
  if lock.value and lock.value ~= key_value(ticket) then
    return false
  end
  return lock.holders == 0 or ticket.mode == 'shared'
    or lock.holders < (tonumber(ticket.mode) or 1)
end

-- Let a holder's lease run until `expires`, and the lock's key with it.
local function hold_until(lock, ticket, expires)
  ticket.expires, ticket.renewed = expires, now
  if lock.holders == 1 then
    lock.earliest, lock.latest = expires, expires
  else
    lock.earliest = math.min(lock.earliest, expires)
    lock.latest = math.max(lock.latest, expires)
  end
  local latest = string.format('%d', lock.latest)
  if lock.value then
    redis.call('PEXPIREAT', lock.key, latest)
  else
    lock.value = key_value(ticket)
    assert(redis.call('SET', lock.key, lock.value, 'NX', 'PXAT', latest))
  end
  save(lock, ticket)
end

local function last_fence()
  return tonumber(changed.fence or read('fence') or 0)
end

-- A waiter whose process listens gets its whole lease, and starts work on the message
-- alone. Any other may be dead, so it has only its waiter's lease in which to claim it.
local function hand_over(lock, ticket)
  local process = process_of(ticket)
  if count_listeners(process) > 0 then
    hold_until(lock, ticket, now + ticket.ttl)
    publish(process, 'granted ' .. ticket.id .. ' ' .. ticket.fence .. ' ' .. ticket.stamp)
  else
    hold_until(lock, ticket, math.min(ticket.expires, now + ticket.ttl))
    publish(process, 'ask ' .. ticket.id)
  end
end

-- Grant the lock to the head of the queue for as long as there is room.
-- `caller` learns of its grant from the script's result, and sets its own lease.
local function admit_waiters(lock, caller)
  while lock.waiters > 0 and steps_left > 0 and not roll_call do
    local ticket = find_ticket(lock.next_up)
    if not has_room(lock, ticket) then
      return
    end
    -- The clock keeps fences rising when the last one is lost with the registry.
    changed.fence = string.format('%d', math.max(last_fence() + 1, now_us))
    ticket.state, ticket.since, ticket.fence = 'holding', now, changed.fence
    lock.next_up, lock.holders, lock.waiters = ticket.after, lock.holders + 1, lock.waiters - 1
    if ticket == caller then
      hold_until(lock, ticket, now + ticket.ttl)
    else
      hand_over(lock, ticket)
    end
    steps_left = steps_left - 1
    drop_expired(lock)
  end
end

local function keep_waiting(lock, ticket, stamp)
  ticket.expires, ticket.renewed, ticket.stamp = now + WAITER_LEASE_MS, now, stamp
  save(lock, ticket)
end
