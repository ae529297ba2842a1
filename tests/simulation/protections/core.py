"""The protections in the core."""

from django_redislock.core.epoch import EpochTracker
from django_redislock.core.schedule import Schedule
from django_redislock.core.ticket import Ticket

PROTECTIONS = {
    "vouching": (
        "two-flushes-in-one-stall",
        EpochTracker.can_vouch_for,
        "if not self._lease_rule(kept_until):\n        return False",
        "return True",
    ),
    "missed-roll-call": (
        "two-flushes-in-one-stall",
        EpochTracker._subscription_rule,
        "heard.ended_earlier <= session.epoch.id",
        "True",
    ),
    "long-silence": (
        "away-while-redis-forgets-twice",
        EpochTracker._silence_rule,
        "unknown_until < unknown_from + SURE_FOR",
        "True",
    ),
    "seen-down": ("long-restart", EpochTracker._silence_rule, "if old.address", "if False and 0"),
    "doubt-after-silence": (
        "work-ends-while-it-is-away",
        Ticket.alone_until,
        "shown_at + SURE_FOR",
        "math.inf",
    ),
    "stale-reply": (
        "flush-behind-a-grant",
        EpochTracker.confirmed,
        "epoch is not self.epoch or",
        "",
    ),
    "answer-last": (
        "flush-that-is-announced-late",
        Schedule.can_answer,
        " and not self._behind",
        "",
    ),
    "repeated-unlock": ("work-ends-while-it-is-away", Ticket._ended, "and not intent.restore", ""),
    "release-in-doubt": (
        "work-ends-while-it-is-away",
        Ticket.release,
        "now >= self.alone_until()",
        "now >= self.kept_until",
    ),
}
