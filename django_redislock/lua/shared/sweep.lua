-- Removing records that have expired. A hash's fields don't expire by themselves, and a name
-- that nobody asks for again would keep its record for ever.

local FIELDS_PER_SWEEP = 40
local SWEEP_EVERY_MS = 250  -- while sweeps find nothing
-- A lock has two fields. So about four locks are looked at for each one that is left to
-- expire, which keeps the dead ones in proportion to the living.
local FIELDS_PER_NEW_RECORD = 8

-- Callers take turns at walking the registry. Call it last, just before commit().
local function sweep()
  local is_due = tonumber(read('sweep_at') or 0) <= now
  local count = math.max(is_due and FIELDS_PER_SWEEP or 0, FIELDS_PER_NEW_RECORD * left_to_expire)
  if count == 0 then
    return
  end
  local page = redis.call('HSCAN', REGISTRY, read('sweep_cursor') or 0, 'COUNT', count)
  local pause = SWEEP_EVERY_MS
  for i = 1, #page[2], 2 do
    local field, text = page[2][i], page[2][i + 1]
    local kind, subject = string.match(field, '^(%S+) (.*)')
    if changed[field] ~= nil then
      -- This script has changed it, so the page is out of date.
    elseif kind == 'lock' then
      -- A script may touch only the keys in KEYS, so a holder goes only if its key has expired.
      stored[field] = text
      local lock = load_lock(subject)
      if lock.holders == 0 or lock.latest < now then
        drop_expired(lock)
        pause = lock.first == NONE and 0 or pause
      end
    elseif (kind == 'left' or kind == 'revoked') and tonumber(text) < now then
      changed[field], pause = false, 0
    end
  end
  changed.sweep_at, changed.sweep_cursor = string.format('%d', now + pause), page[1]
end
