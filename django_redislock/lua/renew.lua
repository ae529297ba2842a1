-- Extend the leases of a batch of holders and waiters, and move their queues on.
--   KEYS[2..]  each ticket's lock key
--   ARGV[2]    '1' if the caller has been listening without a break
--   ARGV[3..]  the tickets (see parse_request)
-- Returns a character for each ticket: '1' if it stands as its process believes,
-- '0' for a holder that has lost the lock or a waiter that should ask again.

local function renew_holder(lock, request)
  local ticket = find_ticket(request.id)
  if not ticket then
    -- Put a forgotten holder back only if nobody can have held the lock meanwhile.
    if not (roll_call or lock.value == request.id) or not has_room(lock, request) then
      return
    end
    ticket = request
    add_ticket(lock, ticket)
  elseif ticket.state ~= request.state then
    return
  end
  -- Names that are taken together share the highest of their fences.
  if tonumber(request.fence) > tonumber(ticket.fence) then
    ticket.fence, ticket.since = request.fence, request.since
  end
  if tonumber(request.fence) > last_fence() then
    changed.fence = request.fence
  end
  hold_until(lock, ticket, math.max(ticket.expires, now + request.ttl))
end

local requests, fields = {}, {'format', 'roll', 'fence'}
for i = 2, #KEYS do
  requests[i] = parse_request(ARGV[i + 1])
  fields[#fields + 1] = 'lock ' .. KEYS[i]
  fields[#fields + 1] = 'ticket ' .. requests[i].id
end
work_even_if_memory_is_full()
prefetch(fields)
open_registry(ARGV[2])

local locks = {}
for i = 2, #KEYS do
  local key, request = KEYS[i], requests[i]
  locks[key] = locks[key] or open_lock(key, redis.pcall('GET', key))
  local ticket = find_ticket(request.id)
  if request.state ~= 'waiting' then
    renew_holder(locks[key], request)
  elseif ticket and ticket.state == 'waiting' then
    keep_waiting(locks[key], ticket, request.stamp)
  end
end
for _, lock in pairs(locks) do
  admit_waiters(lock)
end

local verdicts = {}
for i = 2, #KEYS do
  local ticket = find_ticket(requests[i].id)
  verdicts[i - 1] = ticket and ticket.state == requests[i].state and '1' or '0'
end
commit()
return table.concat(verdicts)
