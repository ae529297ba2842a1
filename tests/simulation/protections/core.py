"""The protections in the core."""

from django_redislock.core.contact import Contact
from django_redislock.core.table import TicketTable
from django_redislock.core.ticket import Ticket

PROTECTIONS = {
    "vouching": (
        "two-flushes-in-one-stall",
        Contact.can_vouch_for,
        "assert ticket.view",
        "return bool(self.epoch.id) or None",
    ),
    "missed-roll-call": (
        "two-flushes-in-one-stall",
        Contact.can_vouch_for,
        "self._ended_before <= old.id",
        "True",
    ),
    "long-silence": (
        "away-while-redis-forgets-twice",
        Contact.can_vouch_for,
        "quiet_since < accounted_for + SURE_FOR",
        "True",
    ),
    "seen-down": ("long-restart", Contact.can_vouch_for, "if seen_down and", "if False and"),
    "doubt-after-silence": (
        "work-ends-while-it-is-away",
        Contact.confirmed,
        "sent_at + SURE_FOR",
        "math.inf",
    ),
    "stale-reply": ("flush-behind-a-grant", Contact.confirmed, "epoch is not self.epoch or", ""),
    "answer-last": (
        "flush-that-is-announced-late",
        TicketTable._can_answer,
        "ticket.is_behind for",
        "False for",
    ),
    "repeated-unlock": ("work-ends-while-it-is-away", Ticket._ended, "and not intent.restore", ""),
    "release-in-doubt": (
        "work-ends-while-it-is-away",
        Ticket.release,
        "now < self.view.vouched_until and",
        "",
    ),
}
