-- Bring a batch of tickets up to date: renew holders and waiters, put back those that
-- Redis has forgotten, and let those rest or expire that ask to.
--   KEYS[2..]  each ticket's lock key
--   ARGV[3]    "<seen fence> <answer>": see enter_epoch, and 1 to answer the roll call
--   ARGV[4..]  the tickets (see parse_intent)
-- Returns the news of another epoch (see enter_epoch), or a character for each ticket:
--   '1' it stands as its process believes    '0' it doesn't
--   'r' it was revoked                       'f' it has gone of its own accord
--   'a' more ended tickets must be removed first, so it must be sent again
--
-- Without lock keys it is a heartbeat. ARGV[4..] are then "<id> <fence>" of the caller's holders.
-- It returns the ids of those that don't hold here, as after a failover that a proxy has hidden.

-- The usual case is one exclusive holder, as after an offer or before a commit. As in
-- acquire.lua, it comes first.
local function short_cut()
  local id, ttl, fence, about =
    string.match(ARGV[4], '^(%S+) holding exclusive (%S+) %S+ (%S+) %S+ 0 (.*)')
  if not id or string.sub(ARGV[3], -1) == '1' or redis.pcall('GET', KEYS[2]) ~= id then
    return false
  end
  local field = 'lock ' .. KEYS[2]
  local known = redis.call('HMGET', KEYS[1], 'epoch', 'roll', 'fence', field, 'ticket ' .. id)
  local expires, middle, rest = string.match(known[5] or '',
    '^holding exclusive (%S+) (%S+ %S+) %S+ (' .. fence .. ' .*)')
  local clock = redis.call('TIME')
  local now = string.format('%d', clock[1] * 1000 + math.floor(clock[2] / 1000))
  if known[1] ~= ARGV[1] or known[2] or not expires or expires < now
      or string.sub(rest, -#about - 1) ~= ' ' .. about
      or tonumber(string.match(ARGV[3], '^%S+')) > tonumber(known[3]) then
    return false
  end
  local ends = string.format('%d', math.max(tonumber(expires), now + ttl))
  redis.call('PEXPIREAT', KEYS[2], ends)  -- first, so that it works even if memory is full
  redis.call('HSET', KEYS[1], 'touched', now,
    field, string.match(known[4], '^%S+ %S+ %S+ %S+ %S+ ') .. ends .. ' ' .. ends,
    'ticket ' .. id, 'holding exclusive ' .. ends .. ' ' .. middle .. ' ' .. now .. ' ' .. rest)
  return true
end

if #KEYS == 2 and short_cut() then
  return '1'
end

--[[ shared files ]]

-- What a snapshot or a replica has brought back gives way to a holder that is here. If that
-- ticket is alive after all, its own process puts it back in turn.
local function make_room(lock, intent)
  local other = find_ticket(lock.waiters > 0 and find_ticket(lock.next_up).before or lock.last)
  while other and not has_room(lock, intent) do
    local outranked = tonumber(other.fence) < tonumber(intent.fence)
    local same_permit = other.mode == intent.mode and tonumber(intent.mode)
    if is_unconfirmed(other) and (outranked or same_permit)
        or outranked and other.state == 'resting' and not same_permit then
      if steps_left == 0 then
        intent.deferred = true
        break
      end
      remove_with_key(lock, other)
      steps_left = steps_left - 1
    elseif not same_permit then
      break
    end
    other = find_ticket(other.before)
  end
  return has_room(lock, intent)
end

local function renew_holder(lock, intent, ticket)
  if ticket and ticket.state == 'waiting' and intent.restore then  -- as it was before its grant
    remove_ticket(lock, ticket)
    ticket = nil
  end
  if not ticket then
    -- Nothing is granted during a roll call, nor while the key has the holder's own id.
    if not (intent.restore and roll_call or lock.value == intent.id)
        or has_tombstone('revoked', intent.id) or has_tombstone('left', intent.id)
        or not make_room(lock, intent) then
      return false
    end
    ticket = intent
    add_ticket(lock, ticket)
  elseif tonumber(ticket.fence) > tonumber(intent.fence) then
    return false  -- a later grant to the same id, by a request that was delayed
  elseif ticket.state == 'holding' and intent.state == 'resting' then
    ticket.state, ticket.expires = 'resting', now
    left_to_expire = left_to_expire + 1
  elseif ticket.state ~= intent.state then
    return false
  elseif kept_hand_over(ticket) then
    ticket.expires = now  -- the adoption is final, so the hand-over's time no longer counts
  end
  ticket.about = intent.about
  -- Names that are taken together share the highest of their fences.
  if tonumber(intent.fence) > tonumber(ticket.fence) then
    ticket.fence, ticket.since = intent.fence, intent.since
  end
  if tonumber(intent.fence) > last_fence() then
    changed.fence = intent.fence
  end
  hold_until(lock, ticket, math.max(ticket.expires, now + intent.ttl))
  return true
end

-- Its process is exiting with the work still running, so it must end as a dead holder does.
local function cut_short(lock, intent, ticket)
  if ticket and ticket.state == 'holding' and now + intent.ttl < ticket.expires then
    ticket.ttl = intent.ttl
    hold_until(lock, ticket, now + intent.ttl)
  end
end

local function missing_holders()
  local missing = {}
  for i = 4, #ARGV do
    local id, fence = string.match(ARGV[i], '^(%S+) (%S+)')
    -- Not find_ticket, which is too slow for the thousands that a burst of grants brings.
    local state, granted =
      string.match(read('ticket ' .. id) or '', '^(%S+) %S+ %S+ %S+ %S+ %S+ (%S+)')
    -- A higher fence is that of a second grant, after a return to when the ticket waited.
    if not state or state == 'waiting' or tonumber(granted) > tonumber(fence) then
      missing[#missing + 1] = id
    end
  end
  return table.concat(missing, ' ')
end

local seen_fence, answer = string.match(ARGV[3], '^(%S+) (%S+)')
local intents, fields = {}, {unpack(EPOCH_FIELDS)}
for i = 2, #KEYS do
  intents[i] = parse_intent(ARGV[i + 2])
  fields[#fields + 1] = 'lock ' .. KEYS[i]
  fields[#fields + 1] = 'ticket ' .. intents[i].id
end
work_even_if_memory_is_full()
prefetch(fields)
local news = enter_epoch(tonumber(seen_fence))
if news then
  return news
end

local stands, restoring = {}, false
for i = 2, #KEYS do
  local lock, intent = lock_at(KEYS[i]), intents[i]
  local ticket = own_ticket(lock, intent.id)
  if intent.state == 'expiring' then
    cut_short(lock, intent, ticket)
  elseif intent.state ~= 'waiting' then
    stands[i] = renew_holder(lock, intent, ticket)
    restoring = restoring or intent.restore and stands[i]
  elseif ticket and ticket.state == 'waiting' then
    keep_waiting(lock, ticket, intent.sequence)
    stands[i] = true
  end
end
for _, lock in ipairs(locks) do
  admit_waiters(lock)
end
if restoring and roll_call then
  prolong_roll_call()
end
if answer == '1' then
  answer_roll_call()
end

local verdicts = {}
for i = 2, #KEYS do
  local id = intents[i].id
  local ticket = find_ticket(id)
  verdicts[i - 1] = stands[i] and ticket and ticket.state == intents[i].state and '1'
    or has_tombstone('revoked', id) and 'r' or has_tombstone('left', id) and 'f'
    or intents[i].deferred and 'a' or '0'
end
if left_to_expire > 0 then
  sweep()
end
changed.touched = string.format('%d', now)  -- always a write, for replicas to acknowledge
commit()
return with_expiries(#KEYS == 1 and missing_holders() or table.concat(verdicts))
