-- Who holds a lock, and who has stopped holding it. A mode is 'exclusive', 'shared' or a limit.

local GROUP = 'django_redislock:group:'

-- Tickets that one script may look at, drop or admit. The next script goes on from there.
local steps_left = 200

-- What the lock's key holds: the id of its only holder, or a mark that a group shares.
local function key_value(ticket)
  return ticket.mode == 'exclusive' and ticket.id or GROUP .. ticket.mode
end

local function process_of(ticket)
  return string.match(ticket.id, '^[^-]*')
end

-- As records.py reads it.
local function describe_holder(ticket)
  return string.format('%d %s ', now, ticket.id) .. ticket:encode()
end

local function revoke(lock, ticket)
  remove_ticket(lock, ticket)
  -- A holder that is at work may ask after its lock until its lease ends.
  add_tombstone('revoked', ticket.id, ticket.state == 'holding' and ticket.expires)
  publish(process_of(ticket), 'lost ' .. ticket.id .. ' ' .. ticket.fence)
end

-- Remove a ticket, and with the last holder the key, if that is still ours.
local function remove_with_key(lock, ticket)
  remove_ticket(lock, ticket)
  if lock.holders == 0 and lock.value == key_value(ticket) then
    redis.call('DEL', lock.key)
    lock.value = false
  end
end

-- A snapshot or a replica can bring back a lock that was released. It is abandoned if its
-- process has answered without it, or has not been heard from since the server started.
local function is_abandoned(ticket)
  if roll_call or ticket.state ~= 'holding' or not is_unconfirmed(ticket) then
    return false
  end
  -- A process may have drawn a new id since. That is its first id, a dot, and more.
  local first_id = string.match(ticket.id, '^[^-.]*')
  return ticket.renewed < epoch.started or has_answered(first_id)
    or string.find(answered(), ',' .. first_id .. '.', 1, true)
end

local MOST_EXPIRIES = 20  -- that one script reports
local expiries = {}

-- For the history. A `min_hold` is meant to expire, and a waiter that never took up its offer
-- was no holder. A ticket that was carried over may have been released in time.
local function report_expiry(lock, ticket)
  local has_a_proof = ticket.about:sub(-2) == '"]'  -- see About in records.py
  local is_min_hold = ticket.state == 'resting' and not has_a_proof
  local is_offer = ticket.state == 'holding' and ticket.expires < ticket.since + ticket.ttl
  if not (is_min_hold or is_offer or server_changed or is_unconfirmed(ticket))
      and #expiries < MOST_EXPIRIES then
    expiries[#expiries + 1] = {lock.key, describe_holder(ticket)}
  end
end

-- What a script returns: its result, or {'expired', result, {{key, holder}, ...}}.
local function with_expiries(result)
  return #expiries > 0 and {'expired', result, expiries} or result
end

local function drop_ended_holders(lock)
  -- Each late answer to a roll call can show more tickets to be abandoned.
  local outcome = epoch and epoch.carried and not roll_call and epoch.id .. '+' .. #answered()
  if outcome and lock.checked ~= outcome then
    lock.checked, lock.cursor, lock.earliest = outcome, NONE, 0
  end
  if lock.holders == 0 or lock.earliest >= now then
    return
  end
  local ticket, earliest = find_ticket(lock.cursor), now
  if not ticket then
    ticket, earliest = find_ticket(lock.first), lock.latest
  end
  lock.cursor, changed[lock.field] = NONE, lock
  local steps = 0  -- the first is free, so that each lock of a batch gets at least one
  while ticket and ticket.state ~= 'waiting' do
    if steps > 0 and steps_left == 0 then
      lock.cursor = ticket.id
      return
    elseif ticket.expires < now then
      report_expiry(lock, ticket)
      remove_ticket(lock, ticket)
    elseif is_abandoned(ticket) then
      remove_ticket(lock, ticket)
    else
      earliest = math.min(earliest, ticket.expires)
    end
    steps_left, steps = steps_left - math.min(steps, 1), steps + 1
    ticket = find_ticket(ticket.after)
  end
  -- The more holders, the rarer the search, so that its share of the server's time is fixed.
  lock.earliest = math.min(lock.latest, math.max(earliest, now + math.floor(lock.holders / 10)))
end

local function drop_expired(lock)
  drop_ended_holders(lock)
  while lock.waiters > 0 and steps_left > 0 and find_ticket(lock.next_up).expires < now do
    remove_ticket(lock, tickets[lock.next_up])
    steps_left = steps_left - 1
  end
end

local evicts

-- True unless the server says that it has no way to evict, and never has.
local function server_may_evict()
  if evicts == nil then
    local stats, memory = redis.pcall('INFO', 'stats'), redis.pcall('INFO', 'memory')
    evicts = type(stats) ~= 'string' or string.find(stats, '\nevicted_keys:[1-9]') ~= nil
      or string.find(memory, '\nmaxmemory:[1-9]') ~= nil
        and not string.find(memory, '\nmaxmemory_policy:noeviction')
  end
  return evicts
end

-- Load a lock, and settle any difference between its record and its key.
-- `value` is the result of GET: text, false, or an error table for another type.
local function open_lock(key, value)
  if type(value) == 'table' and not string.find(value.err, 'WRONGTYPE') then
    value = redis.call('GET', key)  -- the command itself is refused, and this says so
  end
  local lock = load_lock(key)
  local ours = lock.holders > 0 and key_value(find_ticket(lock.first))
  drop_expired(lock)
  if lock.holders == 0 then
    if value and (value == ours
        or not roll_call and type(value) == 'string' and value:sub(1, #GROUP) == GROUP) then
      redis.call('DEL', key)
      value = false
    end
  elseif not value and (is_unconfirmed(tickets[lock.first]) or server_changed or server_may_evict()) then
    redis.call('SET', key, ours, 'PXAT', string.format('%d', lock.latest))
    value = ours
  elseif value ~= ours then  -- deleted or overwritten on purpose
    repeat
      revoke(lock, find_ticket(lock.first))
      steps_left = math.max(steps_left - 1, 0)
    until lock.holders == 0 or steps_left == 0
    lock.revoking = lock.holders > 0
  end
  lock.value = value
  return lock
end

local locks = {}  -- by key, and in the order in which they were opened

-- A batch can have several tickets of one lock.
local function lock_at(key)
  if not locks[key] then
    locks[key] = open_lock(key, redis.pcall('GET', key))
    locks[#locks + 1] = locks[key]
  end
  return locks[key]
end

-- The caller's own ticket, unless it belongs to a group that is being revoked.
local function own_ticket(lock, id)
  local ticket = find_ticket(id)
  if ticket and lock.revoking and ticket.state ~= 'waiting' then
    revoke(lock, ticket)
    return nil
  end
  return ticket
end

-- Only tickets of one mode share a lock. So a caller with another limit waits until the
-- holders have left, and no holder's limit is exceeded.
local function has_room(lock, ticket)
  if lock.revoking or lock.value and lock.value ~= key_value(ticket) then
    return false
  end
  return lock.holders == 0 or ticket.mode == 'shared'
    or lock.holders < (tonumber(ticket.mode) or 1)
end

-- Let a holder's lease run until `expires`, and the lock's key with it.
local function hold_until(lock, ticket, expires)
  ticket.expires, ticket.renewed = expires, epoch and math.max(now, epoch.began) or now
  changed.touched = string.format('%d', now)  -- by which the next server dates these records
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
