-- Every call of RedisStore, each atomic. base.py has the rules.
-- KEYS[1] is the prefix of all keys. ARGV: the call as JSON, then a beat's note and report.
--
--   process:<process>      hash   epoch, note, report; while it exists, the process is known
--   held:<process>         hash   permit -> tenant
--   places:<process>       hash   line -> when the place was taken; `tokens` of its pool place
--   waiting                zset   process -> when its places lapse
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
local me, expiry = call.process, now + call.lease

local function leases_of(line) return prefix .. line .. ':leases' end
local function places_of(process) return prefix .. 'places:' .. process end
local function profile_of(process) return prefix .. 'process:' .. process end

local pool = call.pool
local pool_tokens, members = prefix .. pool .. ':tokens', prefix .. pool .. ':members'
local held, places, waiting = prefix .. 'held:' .. me, places_of(me), prefix .. 'waiting'

local freed_lines = {}
local retry_at = math.huge

-- Processes may differ in their leases, so a shared key's life is never shortened.
local function keep(key, milliseconds)
  if redis.call('PTTL', key) < milliseconds then redis.call('PEXPIRE', key, milliseconds) end
end

local function drop_expired(key) redis.call('ZREMRANGEBYSCORE', key, '-inf', now) end

local function drop_expired_permits()
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', leases_of(pool), '-inf', now)) do
    redis.call('HDEL', pool_tokens, id)
  end
  drop_expired(leases_of(pool))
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
  keep(members, call.lease)
  redis.call('PEXPIRE', profile_of(me), call.lease)
end

local function renew_permit(id, tenant)
  drop_expired(leases_of(tenant))
  redis.call('ZADD', leases_of(pool), expiry, id)
  redis.call('ZADD', leases_of(tenant), expiry, id)
  for _, key in ipairs({leases_of(pool), leases_of(tenant), pool_tokens, held}) do
    keep(key, call.lease)
  end
end

local function hold(claim)
  redis.call('HSET', held, claim.id, claim.tenant)
  redis.call('HSET', pool_tokens, claim.id, claim.tokens)
  renew_permit(claim.id, claim.tenant)
end

local function release(id)
  local tenant = redis.call('HGET', held, id)
  if tenant then
    redis.call('HDEL', held, id)
    redis.call('HDEL', pool_tokens, id)
    redis.call('ZREM', leases_of(pool), id)
    redis.call('ZREM', leases_of(tenant), id)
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

-- The hash's own expiry can come a millisecond after the others have stopped counting it.
local function drop_lapsed_places()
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

-- The permits of a line plus its places ahead of ours, those places' tokens, and the first lapse.
local function in_the_way(line)
  drop_expired(leases_of(line))
  local count, tokens = redis.call('ZCARD', leases_of(line)), 0
  local lapse = tonumber(redis.call('ZRANGE', leases_of(line), 0, 0, 'WITHSCORES')[2]) or math.huge
  local ours = tonumber(redis.call('HGET', places, line)) or math.huge
  for _, other in ipairs(others_in(waiting)) do
    local place = redis.call('HMGET', places_of(other.process), line, 'tokens')
    if place[1] and tonumber(place[1]) < ours then
      count, tokens = count + 1, tokens + tonumber(place[2] or 0)
      lapse = math.min(lapse, other.expiry)
    end
  end
  return count, tokens, lapse
end

local function decide(claim)
  if call.tenant_permits then
    local count, _, lapse = in_the_way(claim.tenant)
    if count >= call.tenant_permits then return 'tenant', lapse end
  end
  local count, tokens, lapse = in_the_way(pool)
  if call.permits and count >= call.permits then return 'permit', lapse end
  if call.tokens and count > 0 then
    for _, each in ipairs(redis.call('HVALS', pool_tokens)) do tokens = tokens + tonumber(each) end
    if tokens + tonumber(claim.tokens) > call.tokens then return 'tokens', lapse end
  end
  return 'granted', math.huge
end

local function ask(claim)
  if redis.call('ZSCORE', leases_of(pool), claim.id) then return 'granted' end
  local verdict, lapse = decide(claim)
  retry_at = math.min(retry_at, lapse)
  if verdict == 'granted' then
    hold(claim)
    give_up_place(pool)
    give_up_place(claim.tenant)
  elseif verdict == 'tenant' then
    take_place(claim.tenant)
  else
    take_place(pool, claim.tokens)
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
  for _, claim in ipairs(call.register) do hold(claim) end
  return {}
end

function calls.settle()
  if not known_epoch or is_outdated then return false end
  drop_lapsed_places()
  for _, id in ipairs(call.release) do release(id) end
  for _, claim in ipairs(call.register) do hold(claim) end
  for _, line in ipairs(call.give_up) do give_up_place(line) end
  local verdicts = {}
  for i, claim in ipairs(call.ask) do verdicts[i] = ask(claim) end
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
    if tenant and redis.call('ZSCORE', leases_of(pool), id) then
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
  return {redis.call('ZCARD', leases_of(pool)), redis.call('HVALS', pool_tokens), reports}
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
