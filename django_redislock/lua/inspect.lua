-- Describe a batch of locks, or as much of it as fits in a short call.
--   KEYS[2..]  the locks' keys
--   ARGV[3..]  to go on with a long lock: ids already seen, the latest first
-- Returns the server's time in milliseconds, 1 while holders are still being put back
-- after a loss of data (else 0), and a text for each lock that was reached. A text's
-- first line is "<the key's PTTL> <tickets in all> <foreign id or -> <more|end>", and
-- each further one "<id> <record>".

local tickets_left = 200

-- Only an acquire or a renewal would open a roll call, and the next may be far off.
-- Asked to answer one that doesn't exist, any listening process opens it.
local function is_recovering()
  if load_epoch() then
    return roll_call ~= nil
  end
  epoch = nil
  return count_listeners('all') > 0
    and type(redis.pcall('PUBLISH', CHANNELS .. 'all', call_text(0))) == 'number'
end

local function first_unseen(lock)
  for i = 3, #ARGV do
    if find_ticket(ARGV[i]) then
      return tickets[ARGV[i]].after
    end
  end
  return lock.first
end

local function describe(lock)
  local lines, id = {''}, first_unseen(lock)
  while id ~= NONE and tickets_left > 0 do
    local ticket = find_ticket(id)
    lines[#lines + 1] = id .. ' ' .. ticket:encode()
    id, tickets_left = ticket.after, tickets_left - 1
  end
  lines[1] = string.format('%d %d %s %s', redis.call('PTTL', lock.key),
    lock.holders + lock.waiters, foreign_id(lock) or NONE, id == NONE and 'end' or 'more')
  return table.concat(lines, '\n')
end

work_even_if_memory_is_full()
local result = {now, is_recovering() and 1 or 0}
for i = 2, #KEYS do
  result[#result + 1] = describe(open_any_key(KEYS[i]))
  if tickets_left == 0 then
    break
  end
end
commit()
return with_expiries(result)
