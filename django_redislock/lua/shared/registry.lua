-- The registry: one hash without expiry that records every holder and waiter.
--
-- The files of this folder are joined to each script, which is called with:
--   KEYS[1]  the registry
--   ARGV[1]  "<epoch> <server>": the epoch that the caller knows, and the run_id of the
--            server that it is connected to, or '?'
--   ARGV[2]  "<min pause> <started> <max pause> <process> <channels>". If this call begins a
--            roll call, that lasts at least `min pause` ms, as some holders may not have
--            subscribed yet, and waits at most `max pause` ms for a silent subscriber.
--            `started` is when the server started, `process` is the caller's id, and our
--            channels' names start with `channels`.
--
-- Redis does not roll a failed script back, so changes and messages are
-- collected here and applied together by commit().

local REGISTRY = KEYS[1]
local KNOWN_EPOCH, SERVER = string.match(ARGV[1], '^(%S+) (%S+)')
local MIN_PAUSE_MS, STARTED, MAX_PAUSE_MS, PROCESS, CHANNELS =
  string.match(ARGV[2], '^(%d+) (%d+) (%d+) (%S+) (.*)')
local NONE = '-'
local unpack = table.unpack or unpack  -- Lua 5.4 has moved it

local clock = redis.call('TIME')
local now_us = clock[1] * 1000000 + clock[2]
local now = math.floor(now_us / 1000)

local stored = {}   -- field -> its text, or false if there is none
local changed = {}  -- field -> new text, a record that can encode itself, or false
local outbox = {}

local function prefetch(fields)
  local texts = redis.call('HMGET', REGISTRY, unpack(fields))
  for i = 1, #fields do
    stored[fields[i]] = texts[i]
  end
end

local function read(field)
  if stored[field] == nil then
    stored[field] = redis.call('HGET', REGISTRY, field)
  end
  return stored[field]
end

local function publish(channel, message)
  outbox[#outbox + 1] = {CHANNELS .. channel, message}
end

-- Unlike PUBLISH's own count, this leaves out tools that watch by pattern.
local function count_subscribers(channel)
  return redis.pcall('PUBSUB', 'NUMSUB', CHANNELS .. channel)[2] or 0
end

-- With memory full, Redis stops a script only if its first write could grow memory.
local function work_even_if_memory_is_full()
  redis.call('HDEL', REGISTRY, '')
end

local function commit()
  local written, deleted = {}, {}
  for field, value in pairs(changed) do
    if value then
      written[#written + 1] = field
      written[#written + 1] = type(value) == 'table' and value:encode() or value
    else
      deleted[#deleted + 1] = field
    end
  end
  -- In slices, because unpack() is limited by Lua's stack.
  for i = 1, #written, 1000 do
    redis.call('HSET', REGISTRY, unpack(written, i, math.min(i + 999, #written)))
  end
  for i = 1, #deleted, 1000 do
    redis.call('HDEL', REGISTRY, unpack(deleted, i, math.min(i + 999, #deleted)))
  end
  -- An ACL user may have no channels. Its processes then know that they hear nothing.
  for i = 1, #outbox do
    redis.pcall('PUBLISH', outbox[i][1], outbox[i][2])
  end
end
