"""Faults that only a check of their own shows, since no two holders need come of them."""

from django_redislock.core.table import TicketTable
from django_redislock.core.ticket import Ticket

LUA = None

PROTECTIONS = {
    "first-in-first-out": (
        "crowd",
        LUA,
        "before, after = lock.last, NONE",
        "after = lock.next_up "
        "before = after == NONE and lock.last or find_ticket(after).before "
        "lock.next_up = NONE",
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
}
