-- Who is next.

local WAITER_LEASE_MS = 2000
local OFFER_LEASE_MS = 3000  -- as in contract/messages.py

local offers = 0

-- The clock keeps fences rising when the last one is lost with the registry.
local function next_fence()
  changed.fence = string.format('%d', math.max(last_fence() + 1, now_us))
  return changed.fence
end

-- A waiter may be frozen or dead, so it gets only a short lease until it is heard from.
-- One whose process listens starts work on the message alone.
local function offer(lock, ticket)
  local process = process_of(ticket)
  if count_subscribers(process) > 0 then
    hold_until(lock, ticket, now + math.min(tonumber(ticket.ttl), OFFER_LEASE_MS))
    publish(process, 'offer ' .. ticket.id .. ' ' .. ticket.fence .. ' ' .. ticket.sequence)
    offers = offers + 1
  else
    hold_until(lock, ticket, math.min(ticket.expires, now + ticket.ttl))
    publish(process, 'ask ' .. ticket.id)
  end
end

-- Grant the lock to the head of the queue for as long as there is room.
-- `caller` learns of its grant from the script's result, and gets its whole lease.
local function admit_waiters(lock, caller)
  while lock.waiters > 0 and not roll_call do
    local ticket = find_ticket(lock.next_up)
    if not has_room(lock, ticket) or steps_left == 0 and ticket ~= caller then
      return
    end
    ticket.state, ticket.since, ticket.fence = 'holding', now, next_fence()
    lock.next_up, lock.holders, lock.waiters = ticket.after, lock.holders + 1, lock.waiters - 1
    if ticket == caller then
      hold_until(lock, ticket, now + ticket.ttl)
    else
      offer(lock, ticket)
      steps_left = steps_left - 1
    end
    drop_expired(lock)
  end
end

local function keep_waiting(lock, ticket, sequence)
  ticket.expires, ticket.renewed = now + WAITER_LEASE_MS, now
  ticket.sequence = string.format('%d', math.max(tonumber(ticket.sequence), tonumber(sequence)))
  save(lock, ticket)
end
