-- An epoch is a stretch in which the registry has forgotten nothing. A new one begins when
-- the registry is missing, or is found on another server than the one that wrote it.
--
-- Its id is a time in microseconds, and rises. It is `carried` if it took over
-- records, from a snapshot or a replica. `previous` is then the epoch of those records.

local FORMAT = '1'
local UNKNOWN = '?'
local NEXT_BATCH_MS = 500  -- how long a process may take between batches that it puts back
local EPOCH_FIELDS = {'format', 'epoch', 'origin', 'roll', 'fence'}

local server_changed = false  -- another server wrote the records, and no epoch has begun here yet

local function last_fence()
  return tonumber(changed.fence or read('fence') or 0)
end

-- How the epoch began. Its roll call ends between `earliest_end` and `latest_end`, and was
-- `announced` if the server allows messages. `subscribers` is how many answers it expects, and
-- `started` is when the server started.
local function save_origin()
  changed.origin = string.format('%d %s %d %d %d %d %d %d', epoch.carried and 1 or 0,
    epoch.previous, epoch.announced and 1 or 0, epoch.began, epoch.started, epoch.earliest_end,
    epoch.latest_end, epoch.subscribers)
end

-- Returns whether the stored epoch goes on.
local function load_epoch()
  local format, name = read('format'), read('epoch')
  if format and format ~= FORMAT then
    error('the record of who holds what has format ' .. format .. ', and this release knows ' .. FORMAT)
  elseif not name then
    return false
  end
  local id, server = string.match(name, '^(%S+) (%S+)')
  local carried, previous, announced, began, started, earliest_end, latest_end, subscribers =
    string.match(read('origin'), '^(%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+)')
  epoch = {
    id = id, began = tonumber(began), carried = carried == '1',
    previous = previous, announced = announced == '1', started = tonumber(started),
    earliest_end = tonumber(earliest_end), latest_end = tonumber(latest_end),
    subscribers = tonumber(subscribers),
  }
  server_changed = server ~= SERVER and SERVER ~= UNKNOWN
  if server_changed then
    return false
  end
  if read('roll') then
    local grace_ends, answers = string.match(read('roll'), '^%S+ (%S+) %S+ (%S+)')
    roll_call = {grace_ends = tonumber(grace_ends), answered = answers}
    end_roll_call_if_over()
  end
  return true
end

-- "<epoch>,<process>,...,": who hears the first announcement. False if the server won't say.
local function list_subscribers(id)
  local names = {id}
  for _, channel in ipairs(find_channels('*')) do
    names[#names + 1] = string.match(channel, '^[^ :]+$')
  end
  return #names > 1 and table.concat(names, ',') .. ','
end

local function begin_epoch(previous)
  local id, carried, min_pause = string.format('%d', now_us), epoch ~= nil, tonumber(MIN_PAUSE_MS)
  local began = now
  if carried then
    -- The other server's clock may be ahead, and its records must look older than the epoch.
    local last_write = math.max(tonumber(read('touched') or 0), math.floor(last_fence() / 1000))
    began = math.max(now, math.min(last_write + 1, now + GRACE_MS))
    -- Holders may still be talking to that server.
    id, min_pause = string.format('%d', math.max(now_us, epoch.id + 1)), GRACE_MS
  end
  redis.call('HSET', REGISTRY, 'format', FORMAT)  -- so that a replica fails before it publishes
  local announced = type(redis.pcall('PUBLISH', CHANNELS .. 'all', announcement(id))) == 'number'
  local grace_ends = now + GRACE_MS
  local earliest_end, latest_end = now + min_pause, math.max(grace_ends, now + MAX_PAUSE_MS)
  if not announced then
    earliest_end, latest_end = grace_ends, grace_ends
  elseif count_subscribers(PROCESS) == 0 then
    earliest_end = grace_ends  -- the count misses the caller, so it may miss others
  end
  epoch = {
    id = id, began = began, carried = carried, previous = previous, announced = announced,
    started = tonumber(STARTED), earliest_end = earliest_end, latest_end = latest_end,
    subscribers = count_subscribers('all'),
  }
  roll_call, outbox = {grace_ends = grace_ends, answered = ','}, {}
  changed.epoch, changed.called_at = id .. ' ' .. SERVER, string.format('%d', now)
  changed.answered, changed.awaited, changed.called = false, false, list_subscribers(id)
  save_origin()
  save_roll_call()
end

-- The caller has put back every ticket that it still wants. A late answer counts too.
local function answer_roll_call()
  if has_answered(PROCESS) then
    return
  elseif roll_call then
    local called = string.match(read('called') or '', '^' .. epoch.id .. '(,.*)')
    if called and not string.find(called, ',' .. PROCESS .. ',', 1, true) then
      -- It has subscribed since, so its answer must not stand in for that of one who has gone.
      epoch.subscribers = epoch.subscribers + 1
      save_origin()
    end
    roll_call.answered = roll_call.answered .. PROCESS .. ','
    save_roll_call()
    end_roll_call_if_over(true)
  elseif epoch.carried then
    changed.answered = answered() .. PROCESS .. ','
  end
end

-- The caller is putting tickets back, which for very many takes longer than a roll call lasts.
local function prolong_roll_call()
  if count_subscribers(PROCESS) > 0 then
    epoch.latest_end = math.max(epoch.latest_end, now + math.max(GRACE_MS, tonumber(MAX_PAUSE_MS)))
  else  -- nothing else shows that it is still at work
    epoch.earliest_end = math.max(epoch.earliest_end, now + NEXT_BATCH_MS)
    epoch.latest_end = math.max(epoch.latest_end, epoch.earliest_end)
  end
  save_origin()
end

-- A request takes effect only in the epoch that it names. If that is over, this returns what
-- to reply: "epoch <id> <previous> <age in ms> <announced> <calling> <begun just now>".
-- `seen_fence` is the highest fence that the caller was given. If the registry's is lower, the
-- server has gone back to older data, which shows even where servers can't be told apart.
local function enter_epoch(seen_fence)
  if not load_epoch() then
    begin_epoch(epoch and epoch.id or NONE)
  elseif epoch.id ~= KNOWN_EPOCH then
    -- The epoch goes on, but the caller knows an earlier one.
  elseif seen_fence > last_fence() then
    begin_epoch(NONE)
  else
    return nil
  end
  commit()
  return string.format('epoch %s %s %d %d %d %d', epoch.id, epoch.previous,
    math.max(now - epoch.began, 0), epoch.announced and 1 or 0, roll_call and 1 or 0,
    changed.epoch and 1 or 0)
end

-- Whether a ticket was carried over, and its process has not renewed it in this epoch.
local function is_unconfirmed(ticket)
  return epoch and epoch.carried and ticket.renewed < epoch.began
end
