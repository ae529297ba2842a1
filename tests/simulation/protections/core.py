"""The protections in the core."""

from django_redislock.core.callers import _pause_after_failure
from django_redislock.core.epoch import EpochTracker, Session, _RollCalls
from django_redislock.core.schedule import Schedule
from django_redislock.core.table import TicketTable
from django_redislock.core.ticket import Ticket

PROTECTIONS = {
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
    "repeated-unlock": (
        "work-ends-while-it-is-away",
        Ticket._may_be_our_doing,
        " or was_forgotten",
        "",
    ),
    "both-verdicts": (
        "slow-release-behind-a-proxy",
        Ticket._what_other_tries_show,
        '"missed" if',
        '"finished" if',
    ),
    "release-in-doubt": (
        "work-ends-while-it-is-away",
        Ticket.release,
        "now >= self.alone_until()",
        "now >= self.kept_until",
    ),
    "lost-message": ("revocation", TicketTable.hear, "ticket.revoked(message.number)", "pass"),
    "grant-counts-from-request": (
        "late-reply-and-a-stall",
        Ticket.granted,
        "_end_of(self.ttl, sent_at)",
        "_end_of(self.ttl, now)",
    ),
    "renewal-counts-from-request": (
        "late-reply-and-a-stall",
        Ticket.renewed,
        "_end_of(intent.lease, sent_at)",
        "_end_of(intent.lease, now)",
    ),
    "witnesses": ("failover-behind-a-proxy", Session.check, "for id_ in missing", "for id_ in ()"),
    "repeated-announcement": (
        "flush-beside-a-slow-link",
        _RollCalls.hear_start,
        "elif subscription is self.subscription:",
        "elif False:",
    ),
    "answer-again": (
        "failover-behind-a-proxy-in-a-roll-call",
        Schedule.can_answer,
        " or tracker.is_called_again",
        "",
    ),
    "riding-out-slowness": (None, _pause_after_failure, "else Slow", "else Unacknowledged"),
}
