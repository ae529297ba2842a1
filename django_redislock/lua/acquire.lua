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

-- Dead tickets on a name that nobody asks for again would stay for ever, so callers
-- take turns at walking the registry: at once while there is litter, else rarely.
local function sweep(except)
  local due, cursor = string.match(read('sweep') or '0 0', '^(%S+) (%S+)')
  if tonumber(due) > now then
    return
  end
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
  changed.sweep = string.format('%d %s', now + pause, page[1])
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
prefetch({'format', 'roll', 'fence', 'sweep', 'lock ' .. key, 'ticket ' .. request.id})
open_registry(ARGV[2])
local lock = open_lock(key, redis.pcall('GET', key))
local result = acquire(lock, request, ARGV[4] == '1')
sweep(lock.field)
commit()
return result
