-- The roll call that opens each epoch. Nothing is granted while it lasts, and processes
-- put their tickets back and answer. It waits for each subscriber of the channel 'all',
-- since one that is silent may be a holder in a long C call. Idle processes don't subscribe, and
-- each of the others says until when it must be waited for (see presence.py).

local GRACE_MS = 2750  -- longer than a holder stays sure without a reply
local CALL_AGAIN_MS = 100
local MOST_NAMES = 5  -- of awaited processes, in an error

local epoch      -- see epoch.lua
local roll_call  -- while one is open: {grace_ends, answered}

-- The third item is unused, and keeps the stored format.
local function save_roll_call()
  changed.roll = string.format('%s %d 0 %s', epoch.id, roll_call.grace_ends, roll_call.answered)
end

local function announcement(id)
  return 'roll ' .. id .. ' ' .. REGISTRY
end

-- The ids of the processes that have answered, each between commas.
local function answered()
  return roll_call and roll_call.answered or changed.answered or read('answered') or ','
end

local function has_answered(process)
  return string.find(answered(), ',' .. process .. ',', 1, true)
end

-- Who the roll call waits for, in words. It is empty if that isn't known.
local function awaited()
  return changed.awaited or read('awaited') or ''
end

local function count_silent_subscribers()
  local silent = count_subscribers('all')
  for process in string.gmatch(roll_call.answered, '[^,]+') do
    silent = silent - count_subscribers(process)
  end
  return silent
end

-- Our channels that have a subscriber and match this pattern, without their common start.
local function find_channels(pattern)
  local found, start = {}, string.gsub(CHANNELS, '[%[%]*?\\]', '\\%0')
  for i, channel in ipairs(redis.pcall('PUBSUB', 'CHANNELS', start .. pattern)) do
    found[i] = string.sub(channel, #CHANNELS + 1)
  end
  return found
end

-- Each process's deadline, host and pid, from the channel that presence.py describes.
-- A process has two such channels while it moves its deadline on.
local function read_presences()
  local presences = {}
  for _, channel in ipairs(find_channels('* *')) do
    local process, deadline, where = string.match(channel, '^([^ :]+) (%d+) (.*)')
    local known = presences[process]
    if process and not (known and known.deadline > tonumber(deadline)) then
      presences[process] = {deadline = tonumber(deadline), where = where}
    end
  end
  return presences
end

-- Returns how many silent subscribers are past their deadlines, and so can't be sure of any
-- lock. It stores the names of the others, for errors and `doctor`.
local function excuse_lapsed(silent)
  local lapsed, names = 0, {}
  for process, presence in pairs(read_presences()) do
    if has_answered(process) then
      -- It is not among the silent.
    elseif presence.deadline < now then
      lapsed = lapsed + count_subscribers(process)
    elseif #names < MOST_NAMES then
      names[#names + 1] = presence.where
    end
  end
  table.sort(names)
  local unnamed = silent - lapsed - #names
  if unnamed > 0 then
    local noun = unnamed > 1 and 'processes' or 'process'
    names[#names + 1] = string.format('%d unnamed %s', unnamed, noun)
  end
  changed.awaited = table.concat(names, ', ')
  return lapsed
end

local function roll_call_is_over(just_answered)
  if now >= epoch.latest_end then
    return true
  elseif now < epoch.earliest_end then
    return false
  end
  local answers = select(2, string.gsub(roll_call.answered, ',', ',')) - 1
  -- A subscriber that has gone without an answer may still be sure, until the grace ends.
  local missing = now >= roll_call.grace_ends and 0 or epoch.subscribers - answers
  if now < tonumber(read('called_at') or 0) + CALL_AGAIN_MS then
    return just_answered and missing <= 0 and count_silent_subscribers() <= 0
  end
  local silent = count_silent_subscribers()
  if math.max(missing, silent) <= (silent > 0 and excuse_lapsed(silent) or 0) then
    return true
  end
  changed.called_at = string.format('%d', now)
  stored.called_at = changed.called_at
  publish('all', announcement(epoch.id))  -- for those who have subscribed since it began
  return false
end

local function end_roll_call_if_over(just_answered)
  if roll_call and roll_call_is_over(just_answered) then
    changed.answered = epoch.carried and roll_call.answered
    roll_call, changed.roll, changed.called_at = nil, false, false
    changed.called, changed.awaited = false, false
    publish('all', 'open ' .. REGISTRY)
  end
end
