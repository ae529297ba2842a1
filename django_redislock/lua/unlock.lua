-- Give up locks, or places in their queues: compare each key's value with the caller's
-- and delete it in one step, then offer the lock to whoever is next.
--   KEYS[2..]  each lock's key
--   ARGV[3..]  each ticket's id, or "<id> <fence> <restore> <tombstone>". `fence` is 0 if the
--              caller never saw a grant, `restore` is as in parse_intent, and `tombstone` is 1
--              if a request for the ticket may still be on its way.
-- Returns 1 if all were freed, 2 if a waiter was offered one too, the news of another epoch
-- (see enter_epoch), or a character for each: 'f' freed, 'r' revoked before, '0' not held.
-- Offers to waiters in the caller's own process follow those characters, each on a new line.

-- The usual case is the classic lock: the key is ours, and ours is the only ticket.
local function short_cut()
  for i = 2, #KEYS do
    local id, value = ARGV[i + 1], redis.pcall('GET', KEYS[i])
    local known = redis.call('HMGET', KEYS[1], 'epoch', 'lock ' .. KEYS[i])
    local alone = id .. ' - ' .. id .. ' '
    if known[1] ~= ARGV[1] or string.sub(known[2] or '', 1, #alone) ~= alone or value ~= id
        and (type(value) ~= 'string' or not string.find(value, '^django_redislock:group:')) then
      return false
    end
  end
  for i = 2, #KEYS do
    redis.call('DEL', KEYS[i])
    redis.call('HDEL', KEYS[1], 'lock ' .. KEYS[i], 'ticket ' .. ARGV[i + 1])
  end
  return true
end

if short_cut() then
  return 1
end

--[[ shared files ]]

local function unlock(key, text)
  local id, fence, restore, tombstone = string.match(text .. ' - 0 0', '^(%S+) (%S+) (%S+) (%S+)')
  local lock = lock_at(key)
  local ticket = own_ticket(lock, id)
  -- Nothing is granted during a roll call, so a holder that was forgotten is still alone.
  local held = restore == '1' and roll_call and not has_tombstone('revoked', id)
  local sender = ticket and fence == '0' and kept_hand_over(ticket)
  if sender and sender.expires >= now then  -- its work never began, so the token works again
    replace_holder(lock, ticket, sender, sender.expires)
  elseif ticket then
    remove_with_key(lock, ticket)
    if fence ~= NONE and fence ~= '0' and tonumber(ticket.fence) > tonumber(fence) then
      -- Granted again, to a delayed request or in older data. So the caller's own grant had ended.
      held = false
      add_tombstone('revoked', id)
    else
      held = held or ticket.state ~= 'waiting'  -- a snapshot may have a holder as a waiter
    end
  elseif lock.value == id then
    redis.call('DEL', key)
    lock.value, held = false, true
  end
  if tombstone == '1' then
    add_tombstone('left', id)
  end
  drop_expired(lock)
  admit_waiters(lock)
  return held and 'f' or has_tombstone('revoked', id) and 'r' or '0'
end

-- The caller passes these on, which spares its process a message and a switch of threads.
-- If the reply is lost, the waiter finds its grant when it next checks in.
local function take_own_offers()
  local own, others = '', {}
  for _, message in ipairs(outbox) do
    if message[1] == CHANNELS .. PROCESS and string.find(message[2], '^offer ') then
      own = own .. '\n' .. message[2]
    else
      others[#others + 1] = message
    end
  end
  outbox = others
  return own
end

work_even_if_memory_is_full()
prefetch({'lock ' .. KEYS[2], 'ticket ' .. string.match(ARGV[3], '^%S+'), unpack(EPOCH_FIELDS)})
local news = enter_epoch(0)
if news then
  return news
end
local verdicts = ''
for i = 2, #KEYS do
  verdicts = verdicts .. unlock(KEYS[i], ARGV[i + 1])
end
verdicts = verdicts .. take_own_offers()
changed.touched = string.format('%d', now)  -- always a write, for replicas to acknowledge
commit()
return with_expiries(string.find(verdicts, '[^f]') and verdicts or offers > 0 and 2 or 1)
