-- The registry's records. A ticket is one caller's place in one lock's line. A lock's tickets
-- form a doubly linked list, holders first and then waiters in order of arrival, so
-- that joining and leaving cost the same however long the line is.

local tickets = {}

local function encode_ticket(t)
  return string.format('%s %s %d %s %d %d %s %s %s %s ', t.state, t.mode, t.expires, t.ttl,
    t.since, t.renewed, t.fence, t.sequence, t.before, t.after) .. t.about
end

local function find_ticket(id)
  if tickets[id] == nil and id ~= NONE then
    local text = read('ticket ' .. id)
    if text then
      local state, mode, expires, ttl, since, renewed, fence, sequence, before, after, about =
        string.match(text, '^(%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (.*)')
      tickets[id] = {
        id = id, state = state, mode = mode, expires = tonumber(expires), ttl = ttl,
        since = since, renewed = tonumber(renewed), fence = fence, sequence = sequence,
        before = before, after = after, about = about, encode = encode_ticket,
      }
    end
  end
  return tickets[id]
end

-- A ticket as its own process sees it: "id state mode ttl sequence fence age restore about".
-- `restore` is 1 if the process can show that nobody has had the lock since its last epoch.
local function parse_intent(text)
  local id, state, mode, ttl, sequence, fence, age, restore, about =
    string.match(text, '^(%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (.*)')
  return {
    id = id, state = state, mode = mode, expires = now, ttl = ttl,
    since = now - age, renewed = now, fence = fence, sequence = sequence, restore = restore == '1',
    before = NONE, after = NONE, about = about, encode = encode_ticket,
  }
end

local function encode_lock(l)
  local text = string.format('%s %s %s %d %d %d %d',
    l.first, l.next_up, l.last, l.holders, l.waiters, l.earliest, l.latest)
  if l.cursor == NONE and l.checked == NONE then
    return text
  end
  return text .. ' ' .. l.cursor .. ' ' .. l.checked
end

-- `next_up` is the first waiter. Expired holders are next looked for at `earliest`,
-- and all have expired at `latest`. A search that one script couldn't finish goes on at
-- `cursor`, and `checked` says which outcome of a roll call the last search knew of.
local function load_lock(key)
  local field = 'lock ' .. key
  local first, next_up, last, holders, waiters, earliest, latest = NONE, NONE, NONE, 0, 0, 0, 0
  local cursor, checked = NONE, NONE
  if read(field) then
    first, next_up, last, holders, waiters, earliest, latest, cursor, checked = string.match(
      stored[field] .. ' - -', '^(%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+)')
  end
  return {
    key = key, field = field, first = first, next_up = next_up, last = last,
    holders = tonumber(holders), waiters = tonumber(waiters),
    earliest = tonumber(earliest), latest = tonumber(latest),
    cursor = cursor, checked = checked, value = false, encode = encode_lock,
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
  if lock.cursor == ticket.id then
    lock.cursor = ticket.after
  end
  join(lock, ticket.before, ticket.after)
  tickets[ticket.id] = false
  changed['ticket ' .. ticket.id] = false
  changed[lock.field] = lock.first ~= NONE and lock
end

-- A ticket that has gone can leave a tombstone, for requests that are late or repeated:
-- 'left' if it must not come back, and 'revoked' if it was taken from its holder.
local TOMBSTONE_MS = 120000  -- as long as TCP lets a packet live

-- Records that this script leaves behind to expire, and that a sweep must later remove.
local left_to_expire = 0

-- Its time counts from now, or from `from` if that is later.
local function add_tombstone(kind, id, from)
  changed[kind .. ' ' .. id] = string.format('%d', math.max(from or 0, now) + TOMBSTONE_MS)
  left_to_expire = left_to_expire + 1
end

local function has_tombstone(kind, id)
  return changed[kind .. ' ' .. id] or read(kind .. ' ' .. id)
end
