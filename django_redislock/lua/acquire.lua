-- Take a lock, or join its queue. Sent again, it finds its own ticket and goes on.
-- Several locks are taken only if all of them are free, and then share one fence.
--   KEYS[2..]  each lock's key
--   ARGV[3]    'queue', 'try', 'check' to try and ask whether the holder is alive,
--              or "<ticket> <proof>" to take over a lock that is in transit
--   ARGV[4..]  each lock's ticket (see parse_intent)
--   then       if the caller's SUBSCRIBE may still be on its way, a channel that only that joins
-- Returns the fence if granted, the news of another epoch (see enter_epoch), or one of:
--   'early'            that channel has no subscriber yet, and nothing was done
--   'queued'
--   'recovering <who>' queued during a roll call, even if the caller only tries. See awaited.
--   'again'            queued, and more ended tickets must be removed before it can be granted
--   'busy <holder>'    "now id record", or nothing if the holder is not one of ours
--   'alive <holder>'   the same, to 'check', if the holder's process is subscribed here
--   'apart'            not all of several locks are free, and none was taken
--   'unsent'           the lock that is to be taken over has not been let go yet, or
--                      another caller's adoption of it is still provisional
--   'gone'             there is nothing to take over, or the caller has left already

-- A roll call must count a holder from the moment of its grant.
local joined = ARGV[#KEYS + 3]
if joined and (redis.pcall('PUBSUB', 'NUMSUB', joined)[2] or 0) == 0 then
  return 'early'
end

-- The short cut needs it too, so it can't use the shared count_subscribers and process_of.
local function refusal(holder_id, description)
  local channel = ARGV[3] == 'check'
    and string.match(ARGV[2], '^%S+ %S+ %S+ %S+ (.*)') .. string.match(holder_id, '^[^-]*')
  local is_alive = channel and (redis.pcall('PUBSUB', 'NUMSUB', channel)[2] or 0) > 0
  return (is_alive and 'alive ' or 'busy ') .. description
end

-- The usual case is the classic lock: nobody else is there, so SET NX decides, and the
-- records are written whole. The next most usual is a try at a lock that has one holder.
-- They come first because defining the shared functions takes longer than all of this.
local function short_cut()
  local id, mode, ttl, sequence, about =
    string.match(ARGV[4], '^(%S+) %S+ (%S+) (%S+) (%S+) 0 0 0 (.*)')
  local known = redis.call('HMGET', KEYS[1], 'lock ' .. KEYS[2], 'left ' .. id,
    'roll', 'epoch', 'fence', 'sweep_at')
  local lock, has_left, roll_call, epoch = known[1], known[2], known[3], known[4]
  local last_fence, sweep_at = known[5] or 0, known[6] or ''
  local clock = redis.call('TIME')
  local now_us = clock[1] * 1000000 + clock[2]
  local now = string.format('%d', math.floor(now_us / 1000))
  if has_left or roll_call or epoch ~= ARGV[1] or now >= sweep_at then
    return
  end

  if lock then
    local holder = ARGV[3] ~= 'queue' and #KEYS == 2 and redis.pcall('GET', KEYS[2])
    if type(holder) == 'string' then
      local more = redis.call('HMGET', KEYS[1], 'ticket ' .. holder, 'ticket ' .. id, 'origin')
      local expires, renewed = string.match(more[1] or '', '^%S+ exclusive (%S+) %S+ %S+ (%S+)')
      local began = string.match(more[3], '^%S+ %S+ %S+ (%S+)')
      if expires and not more[2] and expires >= now and renewed >= began then
        return refusal(holder, now .. ' ' .. holder .. ' ' .. more[1])
      end
    end
    return
  end

  -- Tickets that come together differ only in their ids. ids[i] is the one for KEYS[i],
  -- so ids[1] only fills the place of the registry's key.
  local ids = {id, id}
  for i = 3, #KEYS do
    ids[i] = string.match(ARGV[i + 2], '^%S+')
    local more = redis.call('HMGET', KEYS[1], 'lock ' .. KEYS[i], 'left ' .. ids[i])
    if more[1] or more[2] or redis.call('EXISTS', KEYS[i]) == 1 then
      return
    end
  end
  local fence = math.max(last_fence + 1, now_us)
  local ends, fence_text = string.format('%d', now + ttl), string.format('%d', fence)
  local record = 'holding ' .. mode .. ' ' .. ends .. ' ' .. ttl .. ' ' .. now .. ' ' .. now
    .. ' ' .. fence_text .. ' ' .. sequence .. ' - - ' .. about
  for i = 2, #KEYS do
    id = ids[i]
    local value = mode == 'exclusive' and id or 'django_redislock:group:' .. mode
    if not redis.call('SET', KEYS[i], value, 'NX', 'PXAT', ends) then
      return
    end
    redis.call('HSET', KEYS[1], 'fence', fence_text, 'ticket ' .. id, record,
      'lock ' .. KEYS[i], id .. ' - ' .. id .. ' 1 0 ' .. ends .. ' ' .. ends)
  end
  return fence
end

local adopting = ARGV[3] ~= 'queue' and ARGV[3] ~= 'try' and ARGV[3] ~= 'check'
local quick_result = not adopting and short_cut()
if quick_result then
  return quick_result
end

--[[ shared files ]]

local function join_queue(lock, intent)
  if lock.value == intent.id then
    -- The key of a grant that this caller never saw, and the registry has forgotten.
    redis.call('DEL', lock.key)
    lock.value = false
  end
  add_ticket(lock, intent)
  return intent
end

local function acquire(lock, intent, ticket)
  ticket = ticket or join_queue(lock, intent)
  keep_waiting(lock, ticket, intent.sequence)
  admit_waiters(lock, ticket)

  if ticket.state ~= 'waiting' then
    return tonumber(ticket.fence)
  elseif roll_call then
    return 'recovering ' .. awaited()
  elseif steps_left == 0 and (lock.cursor ~= NONE or lock.revoking or has_room(lock, ticket)) then
    return 'again'
  elseif ARGV[3] == 'queue' then
    return 'queued'
  end
  remove_ticket(lock, ticket)
  local holder = lock.holders > 0 and find_ticket(lock.first)
  return holder and refusal(holder.id, describe_holder(holder)) or 'busy'
end

local function acquire_one(key, intent)
  if has_tombstone('left', intent.id) then
    return 'gone'
  end
  local lock = lock_at(key)
  local ticket = own_ticket(lock, intent.id)
  if ticket and tonumber(ticket.sequence) > tonumber(intent.sequence) then
    return 'queued'  -- the network delayed this request, and a later one has been answered
  elseif ticket and ticket.state ~= 'waiting' then
    if not roll_call and (adopting or not is_unconfirmed(ticket)) then
      hold_until(lock, ticket, math.max(ticket.expires, now + ticket.ttl))
      admit_waiters(lock)
      return tonumber(ticket.fence)
    elseif not adopting then
      remove_with_key(lock, ticket)  -- granted in another epoch, so someone may have come between
      ticket = nil
    end
  end
  if not adopting then
    return acquire(lock, intent, ticket)
  elseif roll_call then
    return 'recovering ' .. awaited()
  end
  return adopt(lock, intent, string.match(ARGV[3], '^(%S+) (%S+)'))
end

local function acquire_all()
  local intents = {}
  for i = 2, #KEYS do
    local lock = lock_at(KEYS[i])
    intents[i - 1] = parse_intent(ARGV[i + 2])
    if roll_call or lock.value or lock.first ~= NONE or has_tombstone('left', intents[i - 1].id) then
      return 'apart'
    end
  end
  next_fence()
  for i, intent in ipairs(intents) do
    intent.state, intent.fence = 'holding', changed.fence
    add_ticket(locks[i], intent)
    hold_until(locks[i], intent, now + intent.ttl)
  end
  return tonumber(changed.fence)
end

local intent = parse_intent(ARGV[4])
prefetch({'sweep_at', 'lock ' .. KEYS[2], 'ticket ' .. intent.id, 'left ' .. intent.id,
  unpack(EPOCH_FIELDS)})
local news = enter_epoch(0)
if news then
  return news
end
local result = #KEYS > 2 and acquire_all() or acquire_one(KEYS[2], intent)
sweep()
commit()
return with_expiries(result)
