"""Whom a roll call waits for."""

from django_redislock.backends.redis.presence import Presence

LUA = None

PROTECTIONS = {
    "idle-process-leaves": (
        "flush-while-an-idle-process-is-frozen",
        Presence.leave,
        "if self.has_left or",
        "if True or",
    ),
    "not-awaited-twice": ("frozen-through-two-roll-calls", LUA, "presence.deadline < now", "false"),
    "rejoin-before-asking": (
        "flush-just-after-a-return",
        Presence.leave,
        "self.good_until = -math.inf",
        "pass",
    ),
    "ask-after-its-join": (
        "ask-that-overtakes-its-subscription",
        LUA,
        "if joined and",
        "if false and",
    ),
    "renew-before-asking": (
        "flush-just-after-a-return",
        Presence.confirmed,
        "subscription.deadline - GRACE",
        "math.inf",
    ),
}
