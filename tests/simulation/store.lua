-- As much of Redis as our scripts use. A node is {keys, listeners, info, refuses, replica}.

local unpack = table.unpack or unpack
local node, now_us, events
local commands = {}

local function text(value)
  return type(value) == 'number' and string.format('%.17g', value) or value
end

local function find(key)
  local entry = node.keys[key]
  if entry and entry.expires and entry.expires < math.floor(now_us / 1000) then
    node.keys[key] = nil
    return nil
  end
  return entry
end

local function fields(key)
  return find(key) and node.keys[key].fields or {}
end

local function write()
  if node.replica then
    error('READONLY', 0)
  end
end

function commands.TIME()
  return {string.format('%d', math.floor(now_us / 1e6)), string.format('%d', now_us % 1e6)}
end

function commands.GET(key)
  return find(key) and node.keys[key].value or false
end

function commands.SET(key, value, ...)
  write()
  local options = {...}
  if options[1] == 'NX' and find(key) then
    return false
  end
  node.keys[key] = {value = value, expires = tonumber(options[#options])}
  return {ok = 'OK'}
end

function commands.EXISTS(...)
  local count = 0
  for _, key in ipairs({...}) do
    count = count + (find(key) and 1 or 0)
  end
  return count
end

function commands.DEL(...)
  write()
  for _, key in ipairs({...}) do
    node.keys[key] = nil
  end
end
commands.UNLINK = commands.DEL

function commands.PEXPIREAT(key, at)
  write()
  if find(key) then
    node.keys[key].expires = tonumber(at)
  end
end

function commands.PTTL(key)
  return find(key) and node.keys[key].expires - math.floor(now_us / 1000) or -2
end

function commands.STRLEN(key)
  return #(commands.GET(key) or '')
end

function commands.HGET(key, field)
  return fields(key)[field] or false
end

function commands.HMGET(key, ...)
  local hash, values = fields(key), {...}
  for i = 1, #values do
    values[i] = hash[values[i]] or false
  end
  return values
end

local function report(channel, message)
  events[#events + 1], events[#events + 2] = channel, message
end

-- Each step of a ticket into a queue, out of it or past it is reported, on a channel with no name.
local function set_field(hash, field, value)
  local id = string.match(field, '^ticket (.*)')
  if id then
    local before, expires = string.match(hash[field] or 'none - 0', '^(%S+) %S+ (%S+)')
    local after = string.match(value or 'none', '^%S+')
    if before == 'waiting' and tonumber(expires) < math.floor(now_us / 1000) then
      before = 'expired'
    end
    if before ~= after and (after == 'waiting' or after == 'holding' or before ~= 'holding') then
      report('', id .. ' ' .. before .. ' ' .. after)
    end
  end
  hash[field] = value
end

function commands.HSET(key, ...)
  write()
  local hash, items = fields(key), {...}
  node.keys[key] = node.keys[key] or {fields = hash}
  for i = 1, #items, 2 do
    set_field(hash, items[i], text(items[i + 1]))
  end
end

function commands.HDEL(key, ...)
  write()
  local hash = fields(key)
  for _, field in ipairs({...}) do
    set_field(hash, field, nil)
  end
end

function commands.HSCAN(key, cursor, _, count)
  local hash, names, page = fields(key), {}, {}
  for field in pairs(hash) do
    names[#names + 1] = field
  end
  table.sort(names)
  local last = math.min(tonumber(cursor) + count, #names)
  for i = tonumber(cursor) + 1, last do
    page[#page + 1], page[#page + 2] = names[i], hash[names[i]]
  end
  return {last < #names and string.format('%d', last) or '0', page}
end

function commands.PUBLISH(channel, message)
  report(channel, message)
  return node.listeners[channel] or 0
end

-- CHANNELS takes every pattern for '*'.
function commands.PUBSUB(what, channel)
  if what == 'NUMSUB' then
    return {channel, node.listeners[channel] or 0}
  end
  local channels = {}
  for name in pairs(node.listeners) do
    channels[#channels + 1] = name
  end
  return channels
end

function commands.INFO(section)
  return node.info[section]
end

redis = {
  call = function(name, ...)
    return commands[name](...)
  end,
  pcall = function(name, ...)
    return node.refuses[name] and {err = 'NOPERM'} or commands[name](...)
  end,
  sha1hex = function(value)
    return value
  end,
}

collectgarbage('setpause', 800)  -- the data is small, and scripts make much garbage
if jit then
  jit.off()  -- scripts are too short to gain by it, and LuaJIT's interpreter is quick
end

local store = {}

function store.compile(source)
  return assert((loadstring or load)(source))
end

-- Returns whether it ran to its end, its result, and channels and messages in turn.
function store.run(script, on_node, at_us, key_count, ...)
  local all = {...}
  node, now_us, events = on_node, at_us, {}
  KEYS, ARGV = {unpack(all, 1, key_count)}, {unpack(all, key_count + 1)}
  local ok, result = pcall(script)
  return ok, result, unpack(events)
end

-- A key's value, or with `field`, that of a hash's field. It changes nothing.
function store.peek(on_node, at_us, key, field)
  local entry = on_node.keys[key]
  if entry and not (entry.expires and entry.expires < math.floor(at_us / 1000)) then
    return field and entry.fields[field] or entry.value
  end
  return nil
end

function store.copy(original)
  local copy = {}
  for name, value in pairs(original) do
    copy[name] = type(value) == 'table' and store.copy(value) or value
  end
  return copy
end

return store
