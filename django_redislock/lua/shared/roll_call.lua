-- The roll call that opens each epoch. Nothing is granted while it lasts, and processes
-- put their tickets back and answer.

local GRACE_MS = 2750  -- longer than a holder stays sure without a reply
local CALL_AGAIN_MS = 100

local epoch      -- see epoch.lua
local roll_call  -- while one is open: {ends, answered}

-- The third item is unused, and keeps the stored format.
local function save_roll_call()
  changed.roll = string.format('%s %d 0 %s', epoch.id, roll_call.ends, roll_call.answered)
end

local function call_text(id)
  return 'roll ' .. id .. ' ' .. REGISTRY
end

local function answered()
  return roll_call and roll_call.answered or changed.answered or read('answered') or ','
end

local function has_answered(process)
  return string.find(answered(), ',' .. process .. ',', 1, true)
end

-- A process that is subscribed but silent may be a holder in a long C call.
local function all_listeners_have_answered()
  local silent = count_listeners('all')
  for process in string.gmatch(roll_call.answered, '[^,]+') do
    silent = silent - count_listeners(process)
  end
  return silent <= 0
end

local function roll_call_is_over(just_answered)
  if now >= epoch.latest_end then
    return true
  elseif now < epoch.earliest_end then
    return false
  end
  local _, commas = string.gsub(roll_call.answered, ',', ',')
  local call_again = now >= tonumber(read('called_at') or 0) + CALL_AGAIN_MS
  -- A listener that has gone without an answer may still be sure, until the grace ends.
  if (commas > epoch.listeners or now >= roll_call.ends) and (just_answered or call_again)
      and all_listeners_have_answered() then
    return true
  end
  if call_again then  -- for those who have subscribed since it began
    changed.called_at = string.format('%d', now)
    publish('all', call_text(epoch.id))
  end
  return false
end

local function end_roll_call_if_over(just_answered)
  if roll_call and roll_call_is_over(just_answered) then
    changed.answered = epoch.carried and roll_call.answered
    roll_call, changed.roll, changed.called_at = nil, false, false
    publish('all', 'open ' .. REGISTRY)
  end
end

-- The caller has put back every ticket that it still wants. A late answer counts too.
local function answer_roll_call()
  if has_answered(PROCESS) then
    return
  elseif roll_call then
    roll_call.answered = roll_call.answered .. PROCESS .. ','
    save_roll_call()
    end_roll_call_if_over(true)
  elseif epoch.carried then
    changed.answered = answered() .. PROCESS .. ','
  end
end
