-- Describe a batch of locks.
--   KEYS[2..]  the locks' keys
-- Returns the server's time in milliseconds, then a text for each lock that was
-- reached: the caller sends the rest again. A text's first line is
-- "<the key's PTTL> <waiters> <foreign id or ->", and each further one "<id> <record>".

local MOST_TICKETS = 1000

work_even_if_memory_is_full()
load_roll_call()

local result, described = {now}, 0
for i = 2, #KEYS do
  local lock = open_lock(KEYS[i], redis.pcall('GET', KEYS[i]))
  local foreign = lock.holders == 0 and lock.value and foreign_id(lock) or NONE
  local lines = {string.format('%d %d %s', redis.call('PTTL', lock.key), lock.waiters, foreign)}
  local id = lock.first
  while id ~= NONE and #lines <= MOST_TICKETS do
    local ticket = find_ticket(id)
    lines[#lines + 1] = id .. ' ' .. ticket:encode()
    id = ticket.after
  end
  result[i] = table.concat(lines, '\n')
  described = described + #lines
  if described > MOST_TICKETS / 4 then
    break
  end
end
commit()
return result
