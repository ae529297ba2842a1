-- An epoch is a stretch in which the registry has forgotten nothing. A new one begins when
-- the registry is missing, or is found on another server than the one that wrote it.
--
-- Its id is a time in microseconds, and rises. It is `carried` if it took over
-- records, from a snapshot or a replica. `previous` is then the epoch of those records.

local FORMAT = '1'
local UNKNOWN = '?'
local EPOCH_FIELDS = {'format', 'epoch', 'origin', 'roll', 'fence'}

local server_changed = false  -- another server wrote the records, and no epoch has begun here yet

local function last_fence()
  return tonumber(changed.fence or read('fence') or 0)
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
  local carried, previous, announced, began, started, earliest_end, latest_end, listeners =
    string.match(read('origin'), '^(%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+) (%S+)')
  epoch = {
    id = id, server = server, began = tonumber(began), carried = carried == '1',
    previous = previous, announced = announced, started = tonumber(started),
    earliest_end = tonumber(earliest_end), latest_end = tonumber(latest_end),
    listeners = tonumber(listeners),
  }
  server_changed = server ~= SERVER and SERVER ~= UNKNOWN
  if server_changed then
    return false
  end
  if read('roll') then
    local ends, answers = string.match(read('roll'), '^%S+ (%S+) %S+ (%S+)')
    roll_call = {ends = tonumber(ends), answered = answers}
    end_roll_call_if_over()
  end
  return true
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
  local announced = type(redis.pcall('PUBLISH', CHANNELS .. 'all', call_text(id))) == 'number'
  local ends = now + GRACE_MS
  local earliest_end, latest_end = now + min_pause, math.max(ends, now + MAX_PAUSE_MS)
  if not announced then
    earliest_end, latest_end = ends, ends
  elseif count_listeners(PROCESS) == 0 then
    earliest_end = ends  -- the count misses the caller, so it may miss others
  end
  stored.epoch, stored.roll = id .. ' ' .. SERVER, false
  stored.origin = string.format('%d %s %d %d %s %d %d %d', carried and 1 or 0, previous,
    announced and 1 or 0, began, STARTED, earliest_end, latest_end, count_listeners('all'))
  changed.epoch, changed.origin, changed.answered = stored.epoch, stored.origin, false
  changed.called_at, outbox = string.format('%d', now), {}
  load_epoch()
  roll_call = {ends = ends, answered = ','}
  save_roll_call()
end

-- A request takes effect only in the epoch that it names. If that is over, this returns what
-- to reply: "epoch <id> <previous> <age in ms> <announced> <calling> <begun just now>".
-- `seen_fence` is the highest that the caller was given, which shows a step back in time
-- even where servers can't be told apart.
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
  return string.format('epoch %s %s %d %s %d %d', epoch.id, epoch.previous,
    math.max(now - epoch.began, 0), epoch.announced, roll_call and 1 or 0, changed.epoch and 1 or 0)
end

-- Whether a ticket was carried over, and its process has not renewed it in this epoch.
local function is_unconfirmed(ticket)
  return epoch and epoch.carried and ticket.renewed < epoch.began
end
