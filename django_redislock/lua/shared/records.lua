-- The registry's records. A ticket is one caller's claim on one lock. A lock's tickets
-- form a doubly linked list, holders first and then waiters in order of arrival, so
-- that joining and leaving cost the same however long the line is.

local NONE = '-'
local tickets = {}

local function encode_ticket(t)
  return string.format('%s %s %d %s %d %d %s %s %s %s ', t.state, t.mode, t.expires, t.ttl,
    t.since, t.renewed, t.fence, t.stamp, t.before, t.after) .. t.about
end

local function find_ticket(id)
  if tickets[id] == nil and id ~= NONE then
    local text = read('ticket ' .. id)
    if text then
      local state, mode, expires, ttl, since, renewed, fence, stamp, before, after, about =
        string.match(text, '^(%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (.*)')
      tickets[id] = {
        id = id, state = state, mode = mode, expires = tonumber(expires), ttl = ttl,
        since = since, renewed = renewed, fence = fence, stamp = stamp,
        before = before, after = after, about = about, encode = encode_ticket,
      }
    end
  end
  return tickets[id]
end

-- A ticket as its own process sees it: "id state mode ttl stamp fence age about".
local function parse_request(text)
  local id, state, mode, ttl, stamp, fence, age, about =
    string.match(text, '^(%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (.*)')
  return {
    id = id, state = state, mode = mode, expires = now, ttl = ttl,
    since = now - age, renewed = now, fence = fence, stamp = stamp,
    before = NONE, after = NONE, about = about, encode = encode_ticket,
  }
end

local function encode_lock(l)
  return string.format('%s %s %s %d %d %d %d',
    l.first, l.next_up, l.last, l.holders, l.waiters, l.earliest, l.latest)
end

-- `next_up` is the first waiter. Expired holders are next looked for at `earliest`,
-- and all have expired at `latest`.
local function load_lock(key)
  local field = 'lock ' .. key
  local first, next_up, last, holders, waiters, earliest, latest = NONE, NONE, NONE, 0, 0, 0, 0
  if read(field) then
    first, next_up, last, holders, waiters, earliest, latest =
      string.match(stored[field], '^(%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+)')
  end
  return {
    key = key, field = field, first = first, next_up = next_up, last = last,
    holders = tonumber(holders), waiters = tonumber(waiters),
    earliest = tonumber(earliest), latest = tonumber(latest),
    value = false, encode = encode_lock,
  }
end

local function save(lock, ticket)
  changed[lock.field] = lock
  changed['ticket ' .. ticket.id] = ticket
end

-- Make two tickets neighbours. NONE stands for an end of the list.
local function join(lock, before, after)
  if before == NONE then
    lock.first = after
  else
    find_ticket(before).after = after
    save(lock, tickets[before])
  end
  if after == NONE then
    lock.last = before
  else
    find_ticket(after).before = before
    save(lock, tickets[after])
  end
end

-- A waiter goes to the back of the list, a holder to the front.
local function add_ticket(lock, ticket)
  local before, after = NONE, lock.first
  if ticket.state == 'waiting' then
    before, after = lock.last, NONE
    lock.waiters = lock.waiters + 1
    if lock.next_up == NONE then
      lock.next_up = ticket.id
    end
  else
    lock.holders = lock.holders + 1
  end
  tickets[ticket.id] = ticket
  join(lock, before, ticket.id)
  join(lock, ticket.id, after)
end

local function remove_ticket(lock, ticket)
  if ticket.state == 'waiting' then
    lock.waiters = lock.waiters - 1
    if lock.next_up == ticket.id then
      lock.next_up = ticket.after
    end
  else
    lock.holders = lock.holders - 1
  end
  join(lock, ticket.before, ticket.after)
  tickets[ticket.id] = false
  changed['ticket ' .. ticket.id] = false
  changed[lock.field] = lock.first ~= NONE and lock
end
