"""Whom a roll call waits for."""

from django_redislock.backends.redis.presence import Presence

LUA = None

PROTECTIONS = {
    "idle-process-leaves": (
        "flush-while-an-idle-process-is-frozen",
        Presence._may_leave,
        "return now",
        "return False and now",
    ),
    "not-awaited-twice": ("frozen-through-two-roll-calls", LUA, "presence.deadline < now", "false"),
    "rejoin-before-asking": (
        "flush-just-after-a-return",
        Presence.next_channels,
        "self.good_until = -math.inf",
        "pass",
    ),
    "renew-before-asking": (
        "flush-just-after-a-return",
        Presence.confirmed,
        "subscription.deadline - GRACE",
        "math.inf",
    ),
}
