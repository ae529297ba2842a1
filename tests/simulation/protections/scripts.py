"""The protections in the Lua scripts and the link."""

from django_redislock.backends.redis.link import Link
from django_redislock.backends.redis.presence import Presence

LUA = None

PROTECTIONS = {
    "server-identity": (
        "snapshot-from-before-the-grant",
        LUA,
        "server ~= SERVER and SERVER ~= UNKNOWN",
        "false",
    ),
    "grace-after-change": (
        "away-while-redis-forgets-twice",
        LUA,
        "epoch.id + 1)), GRACE_MS",
        "epoch.id + 1)), 0",
    ),
    "roll-call": (
        "flush-in-a-stall",
        LUA,
        "lock.waiters > 0 and not roll_call do",
        "lock.waiters > 0 do",
    ),
    "wait-for-the-silent": (
        "flush-in-a-stall",
        LUA,
        "math.max(grace_ends, now + MAX_PAUSE_MS)",
        "grace_ends",
    ),
    "wait-until-the-deadline": ("flush-in-a-stall", LUA, "presence.deadline < now", "true"),
    "idle-only-without-tickets": (
        "flush-in-a-stall",
        Presence._is_idle,
        "self._observer.is_idle()",
        "True",
    ),
    "drop-abandoned": (
        "snapshot-from-before-the-grant",
        LUA,
        "if is_abandoned(ticket) then",
        "if false then",
    ),
    "answer-by-a-new-id": (
        "failover-after-a-new-id",
        LUA,
        "or string.find(answered(), ',' .. first_id .. '.', 1, true)",
        "",
    ),
    "short-offer": (
        "stall-in-the-queue",
        LUA,
        "math.min(tonumber(ticket.ttl), OFFER_LEASE_MS)",
        "ticket.ttl",
    ),
    "make-room": (
        "snapshot-from-before-the-grant",
        LUA,
        "not make_room(lock, intent)",
        "not has_room(lock, intent)",
    ),
    "put-back-evicted": ("eviction-before-a-failover", LUA, "or server_may_evict())", ")"),
    "put-back-carried": (
        "eviction-before-a-failover",
        LUA,
        "(is_unconfirmed(tickets[lock.first]) or",
        "(",
    ),
    "holder-was-waiter": (
        "snapshot-from-before-the-grant",
        LUA,
        "ticket.state == 'waiting' and intent.restore",
        "false",
    ),
    "tombstone-left": ("late-request", LUA, "if tombstone == '1' then", "if false then"),
    "tombstone-revoked": (
        "unheard-revocation-and-a-lost-reply",
        LUA,
        "add_tombstone('revoked', ticket.id, ticket.state == 'holding' and ticket.expires)",
        "",
    ),
    "fence-from-clock": (
        "long-restart",
        LUA,
        "math.max(last_fence() + 1, now_us)",
        "last_fence() + 1",
    ),
    "restore-only-in-roll-call": (
        "away-just-as-it-hears-of-a-loss",
        LUA,
        "intent.restore and roll_call or",
        "intent.restore or",
    ),
    "grace-on-new-server": (
        "long-restart",
        Link._make_context,
        "max(until - self._clock(), 0)",
        "0",
    ),
    "subscription-follows": (
        "flush-in-a-stall-after-a-failover",
        Link.forget,
        "self.unsubscribed()",
        "",
    ),
    "pause-without-info": (
        "snapshot-on-a-server-without-a-name",
        Link.exchange,
        "if is_paused and",
        "if False and",
    ),
    "offer-needs-replica": (
        "callers-on-both-sides-of-a-failover",
        Link.hear,
        "self._replicas.needed or",
        "",
    ),
}
