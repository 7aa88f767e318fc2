"""The Lua that runs on the server. Each script is atomic, reads only the server's clock, and lets its key expire.

Times are microseconds. A reply is text, because the server would cut a number down to a whole one. A `Receipt` follows.
"""

SHARE_SECONDS = 60.0  # a process's share is that of about this long, so a key is kept this much longer than it matters
_EVICTED_SECONDS = 30 * 86400  # a full server may evict the keys that expire soonest

# The first three arguments are a `Sightings.reminder`. The fleet's use is in the field -1, because an older retry
# budget deletes that as a stale slice, and would misread any word.
_PRELUDE = f"""
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]
local function argument(n) return tonumber(ARGV[n + 3]) or 0 end
local should_last, last_reply = tonumber(ARGV[1]), tonumber(ARGV[2])
local evicted = should_last > 0  -- until the script finds the key
local function finish(reply, used, matters_for, kept_for)
  local fleet_used = used > 0 and redis.call('HINCRBYFLOAT', KEYS[1], '-1', used) or '0'
  kept_for = math.max(kept_for or matters_for, (evicted or ARGV[3] == '1') and {_EVICTED_SECONDS} or 0)
  redis.call('PEXPIRE', KEYS[1], string.format('%d', (math.min(kept_for, 1e9) + {SHARE_SECONDS}) * 1000))
  return string.format('%.14g %.14g %.14g %s %d', reply, matters_for + 1, used, fleet_used, evicted and 1 or 0)
end
"""

# What the bucket's script does with its amount.
TAKE_IF_FREE, TAKE_ON_CREDIT = 0, 1  # these reply with the seconds until the tokens are free
SETTLE = 2  # takes them, or gives them back if they are negative
GIVE_BACK = 3  # unless others have reserved since: the last of them and the next to ask would be told the same time
PAUSE = 4  # for that many seconds. It replies with the seconds of pause that are left, so 0 only asks.

# A paused bucket earns nothing and holds one token at most, so that waiters come back one by one.
BUCKET = (
    _PRELUDE
    + f"""
local rate, burst, amount, action = argument(1), argument(2), argument(3), argument(4)
local stored = redis.call('HMGET', KEYS[1], 'balance', 'at', 'paused_until', 'kept_until')
local balance, paused_until = burst, tonumber(stored[3]) or 0
if stored[1] then
  evicted = false
  balance = math.min(burst, stored[1] + math.max(0, now - math.max(tonumber(stored[2]), paused_until)) / 1e6 * rate)
elseif evicted then
  balance = burst - math.max(0, should_last - 1) * rate
end
local paused, reply, used = math.max(0, paused_until - now) / 1e6, 0, 0
if action == {PAUSE} then
  if amount > paused then
    balance, paused = balance + (amount - paused) * rate, amount  -- reservations that fall within it are made again
    redis.call('HSET', KEYS[1], 'paused_until', now + math.min(paused, 1e9) * 1e6)
  end
  reply = paused
elseif action == {SETTLE} then
  balance = balance - amount
elseif action == {GIVE_BACK} then
  if balance > -1e-6 then balance = balance + amount end
else
  if balance < amount - 1e-9 then reply = (amount - balance) / rate end
  reply = reply + paused
  if reply == 0 or action == {TAKE_ON_CREDIT} then balance, used = balance - amount, amount end
end
balance = math.min(balance, paused > 0 and 1 or burst)
local full_in = paused + (burst - balance) / rate
-- A refund brings the expiry no nearer, or another process would take it for an eviction.
local kept_until = math.max(tonumber(stored[4]) or 0, now + full_in * 1e6)
redis.call('HSET', KEYS[1], 'balance', balance, 'at', now, 'kept_until', kept_until)
return finish(reply, used, full_in, (kept_until - now) / 1e6)
"""
)

# Adds first attempts, and replies 1 if a retry was wanted and is allowed. Each twentieth of the window is a
# field, named for its start, that holds its first attempts and its retries.
RETRY_BUDGET = (
    _PRELUDE
    + """
local ratio, floor, window, wanted, fresh = argument(1), argument(2), argument(3), argument(4) == 1, argument(5)
local current = string.format('%.0f', now - now % math.ceil(window * 1e6 / 20))
evicted = evicted and redis.call('HLEN', KEYS[1]) == 0
if evicted then redis.call('HSET', KEYS[1], 'floor_free_at', now) end
local stored, free_at = redis.call('HGETALL', KEYS[1]), -math.huge
local firsts, retries, current_firsts, current_retries = fresh, 0, fresh, 0
for i = 1, #stored, 2 do
  local start = tonumber(stored[i])
  if not start then
    free_at = math.min(now, tonumber(stored[i + 1]))
  elseif start > now or now - start >= window * 1e6 then
    if start >= 0 then redis.call('HDEL', KEYS[1], stored[i]) end
  else
    local first, retried = string.match(stored[i + 1], '(%d+) (%d+)')
    firsts, retries = firsts + first, retries + retried
    if stored[i] == current then current_firsts, current_retries = fresh + first, tonumber(retried) end
  end
end
local allowed, saved_up = 0, floor > 0 and math.max(1, 1 / floor) or 0
if wanted and retries + 1 <= ratio * firsts + 1e-9 then
  allowed, current_retries = 1, current_retries + 1
elseif wanted and floor > 0 then
  free_at = math.max(free_at, now - saved_up * 1e6) + 1e6 / floor
  if free_at <= now + 1 then
    allowed = 1
    redis.call('HSET', KEYS[1], 'floor_free_at', free_at)
  end
end
redis.call('HSET', KEYS[1], current, string.format('%.0f %.0f', current_firsts, current_retries))
return finish(allowed, fresh, math.max(window, saved_up))
"""
)

# Applies a batch of answers (see `_Answers`), and replies with the thousandths that the counter is below its ceiling.
GRPC_BUDGET = (
    _PRELUDE
    + """
local ceiling, shift, least, most = argument(1), argument(2), argument(3), tonumber(ARGV[7]) or math.huge
local stored = redis.call('HGET', KEYS[1], 'missing')
evicted = evicted and not stored
local missing = (stored or evicted and last_reply or 0) + shift
missing = math.min(math.max(missing, least), most, ceiling)
redis.call('HSET', KEYS[1], 'missing', missing)
return finish(missing, 0, 3600)
"""
)
