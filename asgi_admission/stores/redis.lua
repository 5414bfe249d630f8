-- Every call of RedisStore, each atomic. base.py has the rules.
-- KEYS[1] is the prefix of all keys. ARGV: the call as JSON, then a beat's note and report,
-- or a proposed secret.
--
--   process:<process>    hash   epoch, note, report; while it exists, the process is known
--   held:<process>       hash   claim -> its tenant's line
--   entries:<process>    hash   claim -> its permits and its class's line, as JSON
--   places:<process>     hash   <line> -> when the place was taken (the pool's or a tenant's);
--                               tokens, wants:<line> -> what it waits for;
--                               classes:<pool's line> -> the places of classes, as JSON
--   waiting              zset   process -> when its places expire
--   pool:<pool>:members  zset   process -> expiry
--   pool:<pool>:tokens   hash   claim -> tokens
--   <line>:leases        zset   permit -> expiry
--   <tenant's line>:quota hash  level, at
--   secret               text   kept for a week after it was last asked for
--
-- A line is `pool:<pool>`, `pool:<pool>:class:<class>` or `tenant:<tenant>`. A claim's permits are
-- <claim>, <claim>+2 and so on, so that a line's size is its count. Expiries are milliseconds of
-- TIME. A turn is microseconds, kept as text because cjson would round it.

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
local entries, class_places = prefix .. 'entries:' .. me, 'classes:' .. pool

local freed_lines = {}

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
  local others, found = {}, redis.call('ZRANGE', key, 0, -1, 'WITHSCORES')
  for i = 1, #found, 2 do
    if found[i] ~= me then
      others[#others + 1] = {process = found[i], expiry = tonumber(found[i + 1])}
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

-- What is held

local function permit_name(id, number) return number == 1 and id or id .. '+' .. number end

-- One of our claims: the lines that it counts in, and its permits.
local function held_claim(id)
  local tenant, rest = redis.call('HGET', held, id), redis.call('HGET', entries, id)
  if not (tenant and rest) then return nil end
  rest = cjson.decode(rest)
  return {pool, tenant, rest.class}, rest.permits
end

local function renew_claim(id, lines, permits)
  for _, line in ipairs(lines) do
    drop_expired(permits_of(line))
    for n = 1, permits do redis.call('ZADD', permits_of(line), expiry, permit_name(id, n)) end
    keep(permits_of(line), call.ttl)
  end
  for _, key in ipairs({pool_tokens, held, entries}) do keep(key, call.ttl) end
end

local function release(id)
  local lines, permits = held_claim(id)
  if not lines then return end
  for _, key in ipairs({pool_tokens, held, entries}) do redis.call('HDEL', key, id) end
  for _, line in ipairs(lines) do
    for n = 1, permits do redis.call('ZREM', permits_of(line), permit_name(id, n)) end
    freed_lines[line] = true
  end
end

local function hold(claim)
  release(claim.id)
  redis.call('HSET', held, claim.id, claim.tenant)
  redis.call('HSET', entries, claim.id, cjson.encode({permits = claim.permits, class = claim.class}))
  redis.call('HSET', pool_tokens, claim.id, claim.tokens)
  renew_claim(claim.id, {pool, claim.tenant, claim.class}, claim.permits)
end

-- The permits that are out in a line, and when the first of them expires.
local function running_in(line)
  drop_expired(permits_of(line))
  local first = redis.call('ZRANGE', permits_of(line), 0, 0, 'WITHSCORES')[2]
  return redis.call('ZCARD', permits_of(line)), tonumber(first) or math.huge
end

-- Places: {turn, permits, class, tokens}, and for a class's also {tenant, at_cap}

local function place_in(line, process)
  local found = redis.call('HMGET', places_of(process), line, 'wants:' .. line, 'tokens')
  if not found[1] then return nil end
  local place = cjson.decode(found[2])
  place.turn, place.tokens = found[1], line == pool and found[3] or 0
  return place
end

local function class_places_of(process)
  return cjson.decode(redis.call('HGET', places_of(process), class_places) or '{}')
end

local function turn_of(place) return place and tonumber(place.turn) or math.huge end

local function note_change(line, old, new)
  if old and (not new or new.permits < old.permits or tonumber(new.tokens) < tonumber(old.tokens)
    or new.class ~= old.class or new.at_cap ~= old.at_cap) then
    freed_lines[line] = true
  end
end

local function set_place(line, new)
  note_change(line, place_in(line, me), new)
  if new then
    local wants = cjson.encode({permits = new.permits, class = new.class})
    redis.call('HSET', places, line, new.turn, 'wants:' .. line, wants)
    if line == pool then redis.call('HSET', places, 'tokens', new.tokens) end
  else
    redis.call('HDEL', places, line, 'wants:' .. line)
    if line == pool then redis.call('HDEL', places, 'tokens') end
  end
end

local function set_class_place(class, new)
  local ours = class_places_of(me)
  note_change(pool, ours[class], new)
  ours[class] = new
  if next(ours) then
    redis.call('HSET', places, class_places, cjson.encode(ours))
  else
    redis.call('HDEL', places, class_places)
  end
end

local function keep_only_places(lines)
  local kept = {}
  for _, line in ipairs(lines) do kept[line] = true end
  for _, field in ipairs(redis.call('HKEYS', places)) do
    if (field == pool or field:find('^tenant:')) and not kept[field] then set_place(field, nil) end
  end
  for class in pairs(class_places_of(me)) do
    if not kept[class] then set_class_place(class, nil) end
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
  keep_only_places({})
  renew_places()
end

-- Asks

-- The pool's line includes the places of classes. The second result is when the first expires.
local function places_ahead(line, turn)
  local ahead, expires = {}, math.huge
  for _, other in ipairs(others_in(waiting)) do
    local theirs = line == pool and class_places_of(other.process) or {}
    theirs[line] = place_in(line, other.process)
    for _, place in pairs(theirs) do
      if turn_of(place) < turn then
        ahead[#ahead + 1], expires = place, math.min(expires, other.expiry)
      end
    end
  end
  return ahead, expires
end

-- The permits that these places wait for: all, or one class's.
local function wanted(ahead, class)
  local permits = 0
  for _, place in ipairs(ahead) do
    if not class or place.class == class then permits = permits + place.permits end
  end
  return permits
end

local function at_most(limit, permits) return math.max(1, math.min(limit, permits)) end
local function passes(cap, taken, permits) return cap and taken + at_most(cap, permits) > cap end

local function wait_for_tenant(claim)
  local old, of_class = place_in(claim.tenant, me), class_places_of(me)[claim.class]
  local turn = old and old.turn or microseconds
  set_place(claim.tenant, {turn = turn, permits = claim.permits, tokens = 0})
  if of_class and of_class.tenant == claim.tenant then set_class_place(claim.class, nil) end
  return 'tenant'
end

local function wait_for_class(claim, at_cap)
  local old, in_pool = class_places_of(me)[claim.class], place_in(pool, me)
  if in_pool and in_pool.class == claim.class then
    old = in_pool
    set_place(pool, nil)
  end
  set_class_place(claim.class, {
    turn = old and old.turn or microseconds, permits = claim.permits, class = claim.class,
    tokens = 0, tenant = claim.tenant, at_cap = at_cap,
  })
  return 'class'
end

local function oldest_place_in_pool(class)
  local in_pool, of_class = place_in(pool, me), class_places_of(me)[class]
  return turn_of(of_class) < turn_of(in_pool) and of_class or in_pool
end

local function wait_in_pool(claim)
  local old = oldest_place_in_pool(claim.class)
  set_class_place(claim.class, nil)
  set_place(pool, {
    turn = old and old.turn or microseconds, permits = claim.permits, class = claim.class,
    tokens = claim.tokens,
  })
end

local function grant(claim, is_reserved)
  hold(claim)
  local in_pool = place_in(pool, me)
  if in_pool and (not is_reserved or in_pool.class == claim.class) then set_place(pool, nil) end
  set_class_place(claim.class, nil)
  set_place(claim.tenant, nil)
  return 'granted'
end

-- `reserved` is by other classes.
local function decide_in_pool(claim, running, reserved, ahead)
  local taken = running + wanted(ahead)
  if call.permits then
    local set_aside, is_one_free = 0, false
    for class, permits in pairs(reserved) do
      local unused = permits - running_in(class)
      set_aside = set_aside + math.max(0, unused - wanted(ahead, class))
      is_one_free = is_one_free or (unused > 0 and running < call.permits)
    end
    if taken + set_aside + claim.permits > call.permits then
      return is_one_free and 'class' or 'permit'
    end
  end
  if call.tokens and taken > 0 then
    local tokens = tonumber(claim.tokens)
    for _, place in ipairs(ahead) do tokens = tokens + tonumber(place.tokens) end
    for _, each in ipairs(redis.call('HVALS', pool_tokens)) do tokens = tokens + tonumber(each) end
    if tokens > call.tokens then return 'tokens' end
  end
  return 'granted'
end

-- The decision, and when the first thing in the way expires.
local function ask(claim)
  if redis.call('ZSCORE', permits_of(pool), claim.id) then return 'granted' end
  local reserved, whole = {}, call.permits or math.huge
  for class, permits in pairs(call.reserved) do
    if class ~= claim.class then reserved[class], whole = permits, whole - permits end
  end
  claim.permits = at_most(whole, claim.permits)
  if claim.tenant_cap then
    local running, permit_expires = running_in(claim.tenant)
    local ahead, place_expires = places_ahead(claim.tenant, turn_of(place_in(claim.tenant, me)))
    if passes(claim.tenant_cap, running + wanted(ahead), claim.permits) then
      return wait_for_tenant(claim), math.min(permit_expires, place_expires)
    end
  end

  local running, permit_expires = running_in(pool)
  local all_ahead, place_expires = places_ahead(pool, turn_of(oldest_place_in_pool(claim.class)))
  local in_class, expires = running_in(claim.class), math.min(permit_expires, place_expires)
  if passes(claim.class_cap, in_class + wanted(all_ahead, claim.class), claim.permits) then
    return wait_for_class(claim, true), expires
  end
  local ahead = {}
  for _, place in ipairs(all_ahead) do
    if not place.at_cap then ahead[#ahead + 1] = place end
  end
  local is_covered =
    in_class + wanted(ahead, claim.class) + claim.permits <= (call.reserved[claim.class] or 0)
  if is_covered then ahead, reserved = {}, {} end

  local decision = decide_in_pool(claim, running, reserved, ahead)
  if decision == 'granted' then return grant(claim, is_covered) end
  if decision == 'class' then return wait_for_class(claim, false), expires end
  wait_in_pool(claim)
  return decision, expires
end

-- Quotas: {tenant, tokens, size}

local LONGEST_EXPIRY = 1e15 -- beyond it, Redis's own sum would overflow

local function key_of(quota) return prefix .. quota.tenant .. ':quota' end
local function exactly(number) return string.format('%.17g', number) end

local function level_of(quota)
  local found = redis.call('HMGET', key_of(quota), 'level', 'at')
  if not found[1] then return quota.size end
  -- After a failover, the clock is another machine's and may be behind.
  local refill = math.max(0, now - found[2]) * quota.size / 60000
  return math.min(quota.size, found[1] + refill)
end

local function set_level(quota, level)
  if level >= quota.size then return redis.call('DEL', key_of(quota)) end
  local full_in = math.min(LONGEST_EXPIRY, math.ceil((quota.size - level) * 60000 / quota.size))
  redis.call('HSET', key_of(quota), 'level', exactly(level), 'at', now)
  redis.call('PEXPIRE', key_of(quota), exactly(full_in))
end

-- Waking

-- A user who may not publish still gets its permits: the others then ask again by the clock.
local function wake(process) redis.pcall('PUBLISH', prefix .. 'wake:' .. process, '') end

local function wake_those_in_freed_lines()
  if next(freed_lines) == nil then return end
  for _, other in ipairs(others_in(waiting)) do
    for line in pairs(freed_lines) do
      local found = redis.call('HMGET', places_of(other.process), line, 'classes:' .. line)
      if found[1] or found[2] then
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
  drop_expired_places()
  for _, quota in ipairs(call.refunds) do set_level(quota, level_of(quota) + quota.tokens) end
  for _, id in ipairs(call.release) do release(id) end
  for _, claim in ipairs(call.register) do hold(claim) end
  keep_only_places(call.keep)
  local decisions, retry_at = {}, math.huge
  for i, claim in ipairs(call.ask) do
    local decision, expires = ask(claim)
    decisions[i], retry_at = decision, math.min(retry_at, expires or math.huge)
  end
  renew_places()
  return {decisions, retry_at < math.huge and retry_at - now + 1}
end

function calls.beat()
  if not known_epoch then return false end
  redis.call('HSET', profile_of(me), 'note', ARGV[2])
  if ARGV[3] then redis.call('HSET', profile_of(me), 'report', ARGV[3]) end
  renew_process()
  local missing, notes = {}, {}
  for _, id in ipairs(call.renew) do
    local lines, permits = held_claim(id)
    if lines and redis.call('ZSCORE', permits_of(pool), id) then
      renew_claim(id, lines, permits)
    else
      missing[#missing + 1] = id
    end
  end
  for i, other in ipairs(others_in(members)) do
    notes[i] = redis.call('HGET', profile_of(other.process), 'note') or ''
  end
  return {missing, notes}
end

function calls.charge()
  local quota = call.quota
  local level = level_of(quota)
  if level < math.min(quota.tokens, quota.size) then return {0, exactly(level)} end
  set_level(quota, level - quota.tokens)
  return {1, exactly(level - quota.tokens)}
end

function calls.secret()
  local key, week = prefix .. 'secret', 7 * 24 * 3600
  redis.call('SET', key, ARGV[2], 'NX')
  redis.call('EXPIRE', key, week)
  return redis.call('GET', key)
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
