-- Describe a batch of locks, or as much of it as fits in a short call.
--   KEYS[2..]  the locks' keys
--   ARGV[3..]  to go on with a long lock: ids already seen, the latest first
-- Returns the server's time in milliseconds; nil, or who is awaited while holders are still
-- being put back after a loss of data; and a text for each lock that was reached. A text's
-- first line is "<the key's PTTL> <tickets in all> <foreign id or -> <more|end>", and
-- each further one "<id> <record>".

local tickets_left = 200

-- If Redis has forgotten and no roll call has begun, this announces one with the id 0. Each
-- subscriber then sends a heartbeat, and the first of those begins the real one.
local function is_recovering()
  if load_epoch() then
    return roll_call ~= nil
  end
  epoch = nil
  return count_subscribers('all') > 0
    and type(redis.pcall('PUBLISH', CHANNELS .. 'all', announcement(0))) == 'number'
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
  local lines = {''}  -- the first is filled in last
  local id = first_unseen(lock)
  while id ~= NONE and tickets_left > 0 do
    local ticket = find_ticket(id)
    lines[#lines + 1] = id .. ' ' .. ticket:encode()
    id = ticket.after
    tickets_left = tickets_left - 1
  end
  lines[1] = string.format('%d %d %s %s', redis.call('PTTL', lock.key),
    lock.holders + lock.waiters, foreign_id(lock) or NONE, id == NONE and 'end' or 'more')
  return table.concat(lines, '\n')
end

work_even_if_memory_is_full()
local result = {now, is_recovering() and awaited()}
for i = 2, #KEYS do
  result[#result + 1] = describe(open_any_key(KEYS[i]))
  if tickets_left == 0 or #expiries == MOST_EXPIRIES then
    break
  end
end
commit()
return with_expiries(result)
