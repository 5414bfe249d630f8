-- Every call of RedisStore, each atomic. base.py has the rules.
-- KEYS[1] is the prefix of all keys. ARGV: the call as JSON, then a beat's note and report.
--
--   process:<process>      hash   epoch, note, report; while it exists, the process is known
--   held:<process>         hash   permit -> tenant
--   places:<process>       hash   line -> when the place was taken; `tokens` of its pool place
--   waiting                zset   process -> when its places expire
--   pool:<pool>:members    zset   process -> expiry
--   pool:<pool>:leases     zset   permit -> expiry
--   pool:<pool>:tokens     hash   permit -> tokens
--   tenant:<tenant>:leases zset   permit -> expiry
--
-- A line is named `pool:<pool>` or `tenant:<tenant>`. Expiries are milliseconds of TIME.

local prefix, call = KEYS[1], cjson.decode(ARGV[1])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local microseconds = time[1] .. string.format('%06d', time[2])
local me, expiry = call.process, now + call.ttl

local function permits_of(line) return prefix .. line .. ':leases' end
local function places_of(process) return prefix .. 'places:' .. process end
local function profile_of(process) return prefix .. 'process:' .. process end

local pool = call.pool
local pool_tokens, members = prefix .. pool .. ':tokens', prefix .. pool .. ':members'
local held, places, waiting = prefix .. 'held:' .. me, places_of(me), prefix .. 'waiting'

local freed_lines = {}
local retry_at = math.huge

-- Processes may differ in their ttl, so a shared key's life is never shortened.
local function keep(key, milliseconds)
  if redis.call('PTTL', key) < milliseconds then redis.call('PEXPIRE', key, milliseconds) end
end

local function drop_expired(key) redis.call('ZREMRANGEBYSCORE', key, '-inf', now) end

local function drop_expired_permits()
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', permits_of(pool), '-inf', now)) do
    redis.call('HDEL', pool_tokens, id)
  end
  drop_expired(permits_of(pool))
end

local function others_in(key)
  drop_expired(key)
  local others, entries = {}, redis.call('ZRANGE', key, 0, -1, 'WITHSCORES')
  for i = 1, #entries, 2 do
    if entries[i] ~= me then
      others[#others + 1] = {process = entries[i], expiry = tonumber(entries[i + 1])}
    end
  end
  return others
end

local function renew_process()
  drop_expired(members)
  redis.call('ZADD', members, expiry, me)
  keep(members, call.ttl)
  redis.call('PEXPIRE', profile_of(me), call.ttl)
end

local function renew_permit(id, tenant)
  drop_expired(permits_of(tenant))
  redis.call('ZADD', permits_of(pool), expiry, id)
  redis.call('ZADD', permits_of(tenant), expiry, id)
  for _, key in ipairs({permits_of(pool), permits_of(tenant), pool_tokens, held}) do
    keep(key, call.ttl)
  end
end

local function hold(entry)
  redis.call('HSET', held, entry.id, entry.tenant)
  redis.call('HSET', pool_tokens, entry.id, entry.tokens)
  renew_permit(entry.id, entry.tenant)
end

local function release(id)
  local tenant = redis.call('HGET', held, id)
  if tenant then
    redis.call('HDEL', held, id)
    redis.call('HDEL', pool_tokens, id)
    redis.call('ZREM', permits_of(pool), id)
    redis.call('ZREM', permits_of(tenant), id)
    freed_lines[pool], freed_lines[tenant] = true, true
  end
end

local function take_place(line, tokens)
  redis.call('HSETNX', places, line, microseconds)
  if tokens then
    local before = tonumber(redis.call('HGET', places, 'tokens') or 0)
    if tonumber(tokens) < before then freed_lines[line] = true end
    redis.call('HSET', places, 'tokens', tokens)
  end
end

local function give_up_place(line)
  if redis.call('HDEL', places, line) == 1 then freed_lines[line] = true end
  if line == pool then redis.call('HDEL', places, 'tokens') end
end

local function keep_only_places(lines)
  local kept = {tokens = true}
  for _, line in ipairs(lines) do kept[line] = true end
  for _, line in ipairs(redis.call('HKEYS', places)) do
    if not kept[line] then give_up_place(line) end
  end
end

-- The hash's own expiry can come a millisecond after the others have stopped counting it.
local function drop_expired_places()
  if (tonumber(redis.call('ZSCORE', waiting, me)) or 0) <= now then redis.call('DEL', places) end
end

local function renew_places()
  if redis.call('PEXPIRE', places, call.place) == 1 then
    redis.call('ZADD', waiting, now + call.place, me)
    keep(waiting, call.place)
  else
    redis.call('ZREM', waiting, me)
  end
end

local function free_everything()
  for _, id in ipairs(redis.call('HKEYS', held)) do release(id) end
  for _, line in ipairs(redis.call('HKEYS', places)) do give_up_place(line) end
  renew_places()
end

-- The permits of a line plus its places ahead of ours, those places' tokens, and the first expiry.
local function in_the_way(line)
  drop_expired(permits_of(line))
  local count, tokens = redis.call('ZCARD', permits_of(line)), 0
  local expires = tonumber(redis.call('ZRANGE', permits_of(line), 0, 0, 'WITHSCORES')[2]) or math.huge
  local ours = tonumber(redis.call('HGET', places, line)) or math.huge
  for _, other in ipairs(others_in(waiting)) do
    local place = redis.call('HMGET', places_of(other.process), line, 'tokens')
    if place[1] and tonumber(place[1]) < ours then
      count, tokens = count + 1, tokens + tonumber(place[2] or 0)
      expires = math.min(expires, other.expiry)
    end
  end
  return count, tokens, expires
end

local function decide(entry)
  if call.tenant_permits then
    local count, _, expires = in_the_way(entry.tenant)
    if count >= call.tenant_permits then return 'tenant', expires end
  end
  local count, tokens, expires = in_the_way(pool)
  if call.permits and count >= call.permits then return 'permit', expires end
  if call.tokens and count > 0 then
    for _, each in ipairs(redis.call('HVALS', pool_tokens)) do tokens = tokens + tonumber(each) end
    if tokens + tonumber(entry.tokens) > call.tokens then return 'tokens', expires end
  end
  return 'granted', math.huge
end

local function ask(entry)
  if redis.call('ZSCORE', permits_of(pool), entry.id) then return 'granted' end
  local verdict, expires = decide(entry)
  retry_at = math.min(retry_at, expires)
  if verdict == 'granted' then
    hold(entry)
    give_up_place(pool)
    give_up_place(entry.tenant)
  elseif verdict == 'tenant' then
    take_place(entry.tenant)
  else
    take_place(pool, entry.tokens)
  end
  return verdict
end

-- A user who may not publish still gets its permits: the others then ask again by the clock.
local function wake(process) redis.pcall('PUBLISH', prefix .. 'wake:' .. process, '') end

local function wake_those_in_freed_lines()
  if next(freed_lines) == nil then return end
  for _, other in ipairs(others_in(waiting)) do
    for line in pairs(freed_lines) do
      if redis.call('HEXISTS', places_of(other.process), line) == 1 then
        wake(other.process)
        break
      end
    end
  end
end

-- A call that timed out can still arrive, after the join that followed it.
local known_epoch = tonumber(redis.call('HGET', profile_of(me), 'epoch'))
local is_outdated = known_epoch and known_epoch > call.epoch

-- Each returns false for a process that has to join again.
local calls = {}

function calls.join()
  if is_outdated then return false end
  free_everything()
  redis.call('HSET', profile_of(me), 'epoch', call.epoch)
  renew_process()
  for _, entry in ipairs(call.register) do hold(entry) end
  return {}
end

function calls.settle()
  if not known_epoch or is_outdated then return false end
  drop_expired_places()
  for _, id in ipairs(call.release) do release(id) end
  for _, entry in ipairs(call.register) do hold(entry) end
  keep_only_places(call.keep)
  local verdicts = {}
  for i, entry in ipairs(call.ask) do verdicts[i] = ask(entry) end
  renew_places()
  return {verdicts, retry_at < math.huge and retry_at - now + 1}
end

function calls.beat()
  if not known_epoch then return false end
  redis.call('HSET', profile_of(me), 'note', ARGV[2])
  if ARGV[3] then redis.call('HSET', profile_of(me), 'report', ARGV[3]) end
  renew_process()
  local missing, notes = {}, {}
  for _, id in ipairs(call.renew) do
    local tenant = redis.call('HGET', held, id)
    if tenant and redis.call('ZSCORE', permits_of(pool), id) then
      renew_permit(id, tenant)
    else
      missing[#missing + 1] = id
    end
  end
  for i, other in ipairs(others_in(members)) do
    notes[i] = redis.call('HGET', profile_of(other.process), 'note') or ''
  end
  return {missing, notes}
end

function calls.census()
  local reports = {}
  for _, other in ipairs(others_in(members)) do
    reports[#reports + 1] = redis.call('HGET', profile_of(other.process), 'report') or nil
  end
  return {redis.call('ZCARD', permits_of(pool)), redis.call('HVALS', pool_tokens), reports}
end

function calls.leave()
  free_everything()
  redis.call('DEL', profile_of(me))
  redis.call('ZREM', members, me)
  wake(me) -- so that its listener sees the end at once
  return {}
end

drop_expired_permits()
local reply = calls[call.name]()
wake_those_in_freed_lines()
return reply
