-- Take a lock, or join its queue. Sent again, it finds its own ticket and goes on.
--   KEYS[2]  the lock's key
--   ARGV[2]  '1' if the caller has been listening without a break
--   ARGV[3]  the ticket (see parse_request)
--   ARGV[4]  '1' to queue if the lock is taken, '0' to leave the queue
-- Returns the fence if granted, else one of:
--   'queued'
--   'recovering'       queued during a roll call, whatever ARGV[4] says
--   'busy <holder>'    "now id record", or nothing if the holder is not one of ours
--   'limit <n>'        others use this lock with a different limit

-- The usual case is the classic lock: nobody else is there, so SET NX decides, and the
-- records are written whole. It comes first because defining the shared functions
-- takes longer than all of this.
do
  local id, mode, ttl, stamp, about = string.match(ARGV[3], '^(%S+) %S+ (%S+) (%S+) (%S+) 0 0 (.*)')
  local field = 'lock ' .. KEYS[2]
  local known = redis.call('HMGET', KEYS[1], field, 'roll', 'format', 'fence', 'sweep_at')
  if mode == 'exclusive' and not known[1] and not known[2] and known[3] == '1' then
    local clock = redis.call('TIME')
    local now_us = clock[1] * 1000000 + clock[2]
    local now = string.format('%d', now_us / 1000)
    local ends = string.format('%d', now + ttl)
    if now < (known[5] or '') and redis.call('SET', KEYS[2], id, 'NX', 'PXAT', ends) then
      local fence = math.max((known[4] or 0) + 1, now_us)
      local fence_text = string.format('%d', fence)
      redis.call('HSET', KEYS[1], 'fence', fence_text,
        field, id .. ' - ' .. id .. ' 1 0 ' .. ends .. ' ' .. ends,
        'ticket ' .. id, 'holding exclusive ' .. ends .. ' ' .. ttl .. ' ' .. now .. ' ' .. now
          .. ' ' .. fence_text .. ' ' .. stamp .. ' - - ' .. about)
      return fence
    end
  end
end

--[[ shared files ]]

-- Dead tickets on a name that nobody asks for again would stay for ever, so callers
-- take turns at walking the registry: at once while there is litter, else rarely.
local function sweep(except)
  if tonumber(read('sweep_at') or 0) > now then
    return
  end
  local cursor = read('sweep_cursor') or 0
  local page = redis.call('HSCAN', REGISTRY, cursor, 'MATCH', 'lock *', 'COUNT', 40)
  local pause = 250
  for i = 1, #page[2], 2 do
    local field = page[2][i]
    if field ~= except and changed[field] == nil then
      local lock = load_lock(field:sub(#'lock ' + 1))
      drop_expired(lock)
      if lock.first == NONE then
        pause = 0
      end
    end
  end
  changed.sweep_at, changed.sweep_cursor = string.format('%d', now + pause), page[1]
end

local function other_limit(lock, mode)
  for _, id in ipairs({lock.first, lock.last}) do
    local other = find_ticket(id)
    if other and other.mode ~= mode and tonumber(other.mode) then
      return other.mode
    end
  end
end

local function acquire(lock, request, may_queue)
  local ticket = find_ticket(request.id)
  if ticket and ticket.state ~= 'waiting' then
    ticket.stamp = request.stamp
    hold_until(lock, ticket, now + ticket.ttl)
    admit_waiters(lock)
    return tonumber(ticket.fence)
  end

  if not ticket then
    local limit = tonumber(request.mode) and other_limit(lock, request.mode)
    if limit then
      return 'limit ' .. limit
    end
    if lock.value == request.id then
      -- The key of a grant that this caller never saw, and the registry has forgotten.
      redis.call('DEL', lock.key)
      lock.value = false
    end
    ticket = request
    add_ticket(lock, ticket)
  end
  keep_waiting(lock, ticket, request.stamp)
  admit_waiters(lock, ticket)

  if ticket.state ~= 'waiting' then
    return tonumber(ticket.fence)
  elseif roll_call or steps_left == 0 then
    return 'recovering'
  elseif may_queue then
    return 'queued'
  end
  remove_ticket(lock, ticket)
  local holder = lock.holders > 0 and find_ticket(lock.first)
  return holder and string.format('busy %d %s ', now, holder.id) .. holder:encode() or 'busy'
end

local key, request = KEYS[2], parse_request(ARGV[3])
prefetch({'format', 'roll', 'fence', 'sweep_at', 'lock ' .. key, 'ticket ' .. request.id})
open_registry(ARGV[2])
local lock = open_lock(key, redis.pcall('GET', key))
local result = acquire(lock, request, ARGV[4] == '1')
sweep(lock.field)
commit()
return result
