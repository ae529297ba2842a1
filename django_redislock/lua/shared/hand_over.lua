-- A lock in transit is a resting ticket whose `about` ends with a proof (see About in
-- records.py). Whoever shows that proof adopts the lock.
--
-- The reply to an adoption can be lost, and the token must then work again. So an adoption is
-- provisional until the adopter's first renewal. Meanwhile its ticket keeps the hand-over as
-- one more item of `about`, which that renewal overwrites.

local KEPT = ',{"adopted":["%s",%d,%d,%s,%s]}]'
local KEPT_PATTERN = ',{"adopted":%["([^"]*)",(%d+),(%d+),(%d+),(.*)%]}%]$'
local LONGEST_SEARCH = 200

local function ticket_in_transit(id, mode, ttl, expires, since, fence, about)
  return {
    id = id, state = 'resting', mode = mode, expires = tonumber(expires), ttl = ttl,
    since = tonumber(since), renewed = now, fence = fence, sequence = '0',
    before = NONE, after = NONE, about = about, encode = encode_ticket,
  }
end

local function keep_hand_over(adopter, sender)
  adopter.about = adopter.about:sub(1, -2)
    .. string.format(KEPT, sender.id, sender.expires, sender.since, sender.fence, sender.about)
end

-- The ticket that this one has adopted, while that is provisional.
local function kept_hand_over(ticket)
  local id, expires, since, fence, about = string.match(ticket.about, KEPT_PATTERN)
  return id and ticket_in_transit(id, ticket.mode, ticket.ttl, expires, since, fence, about)
end

-- Puts `new` in the place of the holder `old`, so that no waiter comes between.
local function replace_holder(lock, old, new, expires)
  remove_with_key(lock, old)
  add_ticket(lock, new)
  hold_until(lock, new, expires)
end

local function has_proof(ticket, proof)
  return ticket.about:sub(-#proof - 3) == '"' .. proof .. '"]'
end

-- The holder that is in transit with this proof, or has provisionally adopted one that was.
-- It need not be the token's sender: an adopter that can't begin hands the lock over again.
local function find_by_proof(lock, proof)
  local ticket = find_ticket(lock.first)
  for _ = 1, math.min(lock.holders, LONGEST_SEARCH) do
    if has_proof(kept_hand_over(ticket) or ticket, proof) then
      return own_ticket(lock, ticket.id)
    end
    ticket = find_ticket(ticket.after)
  end
end

-- The registry was evicted, and the sender is no longer there to put its ticket back. The key
-- still has the sender's id, which shows that nobody has had the lock since.
local function recover_from_key(lock, id, proof)
  local left = lock.value == id and lock.holders == 0 and redis.call('PTTL', lock.key)
  if left and left > 0 then
    local about = '["an unknown host",0,"a sender",null,false,null,"' .. proof .. '"]'
    local sender = ticket_in_transit(id, 'exclusive', left, now + left, now, '0', about)
    add_ticket(lock, sender)
    hold_until(lock, sender, sender.expires)
    return sender
  end
end

-- Returns the adopter's fence, or a verdict of acquire.lua.
local function adopt(lock, adopter, id, proof)
  local holder = own_ticket(lock, id) or find_by_proof(lock, proof)
    or recover_from_key(lock, id, proof)
  if not holder then
    return 'gone'
  end
  local kept = kept_hand_over(holder)
  local sender = kept or holder
  if holder.state == 'holding' and not (kept and holder.renewed + holder.ttl < now) then
    return 'unsent'
  elseif sender.expires < now or not has_proof(sender, proof) then
    return 'gone'
  end
  add_tombstone('left', holder.id)
  publish(process_of(sender), 'adopted ' .. sender.id)
  keep_hand_over(adopter, sender)
  adopter.state, adopter.fence = 'holding', next_fence()
  replace_holder(lock, holder, adopter, math.max(now + adopter.ttl, sender.expires))
  return tonumber(adopter.fence)
end
