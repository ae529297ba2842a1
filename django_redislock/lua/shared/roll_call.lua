-- The roll call. A missing registry means that Redis has forgotten who holds what.
-- Subscriptions outlive a flush, so the listening processes are asked to put their
-- locks back, and nothing is granted until all have answered or the grace has passed.

local FORMAT = '1'
local GRACE_MS = 3000

local roll_call  -- while one is open: {id, ends, absent, answered}

local function save_roll_call()
  changed.roll = string.format('%s %d %d %s',
    roll_call.id, roll_call.ends, roll_call.absent, roll_call.answered)
end

local function close_roll_call()
  roll_call, changed.roll = nil, false
  publish('all', 'open')
end

local function load_roll_call()
  local format, text = read('format'), read('roll')
  if format and format ~= FORMAT then
    error('the lock registry has format ' .. format .. ', and this release knows ' .. FORMAT)
  end
  if text then
    local id, ends, absent, answered = string.match(text, '^(%S+) (%S+) (%S+) (%S+)')
    roll_call = {id = id, ends = tonumber(ends), absent = tonumber(absent), answered = answered}
    if roll_call.ends <= now then
      close_roll_call()
    end
  end
  return format
end

-- `steady` is '1' if the caller has been listening without a break. If it has not,
-- others may be cut off too, so the count means nothing and the whole grace applies.
local function open_registry(steady)
  if load_roll_call() then
    return
  end
  local listeners = steady == '1' and count_listeners('all') or 0
  roll_call = {
    id = string.format('%d', now_us),
    ends = now + GRACE_MS,
    absent = listeners > 0 and listeners or -1,
    answered = ',',
  }
  changed.format = FORMAT
  save_roll_call()
  publish('all', 'roll ' .. roll_call.id .. ' ' .. REGISTRY)
end
