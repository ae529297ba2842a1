"""When the keeper must see to each ticket of one shard, and when a heartbeat is due.

A process may have a million tickets, and most locks are freed within milliseconds. So an event
only notes that its ticket has changed, and nothing walks all the tickets while a session lasts.
The keeper later gives a timer to those that are still there, a bounded number at a time. When a
ticket's time comes, it joins a queue of those that need a request. There is one queue for each
`Urgency`, so that no crowd of waiters delays a holder.

This module has no clock, no I/O and no mutex.
"""

from __future__ import annotations

import enum
import heapq
import math
from collections import OrderedDict

from .epoch import HEARTBEAT_EVERY, EpochTracker
from .ticket import NEEDS_NO_REQUEST, WITH_A_GRANT, Ticket

_PROBE_EVERY = 0.1  # after a failure, unless the keeper backs off: callers wait for one to succeed
STEPS = 2000  # tickets that one call looks at, since callers wait for the mutex meanwhile


class Urgency(enum.Enum):
    """What a ticket's request is for, in the order in which they are sent."""

    RENEWAL = enum.auto()  # its lease is running out, or its release has yet to reach the store
    CONFIRMATION = enum.auto()  # it has time, but its session has ended
    CHECK_IN = enum.auto()  # it has no grant, so at worst it loses its place in line


class Schedule:
    def __init__(self, tracker: EpochTracker) -> None:
        self.tracker = tracker
        self.tickets: dict[str, Ticket] = {}
        self.changed: dict[str, Ticket] = {}  # whoever changes a ticket puts it here
        self.moving_until = -math.inf  # the shard is on its way to another server
        self.paused_until = -math.inf
        self.served_at = -math.inf
        self.heartbeat_sent_at = -math.inf
        self._changes = 0  # the tracker's count, when all tickets were last marked as changed
        self._due: dict[str, Urgency] = {}  # the queue in which each ticket stands, if any
        self._queues: dict[Urgency, OrderedDict[str, Ticket]] = {
            urgency: OrderedDict() for urgency in Urgency
        }
        self._behind: set[str] = set()
        self._timers: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []  # an entry counts only if it is in `_timers`

    def remove(self, ticket: Ticket) -> bool:
        """False if it was not here."""
        id_ = ticket.id
        self.changed.pop(id_, None)
        if urgency := self._due.get(id_):
            self._queues[urgency].pop(id_, None)
            del self._due[id_]
        self._behind.discard(id_)
        self._timers.pop(id_, None)
        return self.tickets.pop(id_, None) is not None

    def is_idle(self) -> bool:
        return not (self.tickets or self.tracker.wants_heartbeat or self.tracker.owes_answer)

    def review_all(self) -> None:
        self.changed.update(self.tickets)
        self._changes = self.tracker.changes

    def review(self, now: float) -> list[Ticket]:
        """Queue the tickets that need a request, and return those whose time is up."""
        if self._changes != self.tracker.changes:
            self.review_all()
        self._take_timers(now)
        expired = []
        for _ in range(STEPS):
            if not self.changed:
                break
            _, ticket = self.changed.popitem()
            over_at = ticket.over_at()
            if now >= over_at or ticket.state in NEEDS_NO_REQUEST:
                expired.append(ticket)
            else:
                self._place(now, ticket, over_at)
        is_mostly_stale = len(self._heap) > 4 * len(self._timers) + STEPS
        if is_mostly_stale:
            self._heap[:] = [(at, id_) for id_, at in self._timers.items()]
            heapq.heapify(self._heap)
        return expired

    def _take_timers(self, now: float) -> None:
        """Mark the tickets whose timers have run out as changed."""
        for _ in range(STEPS // 2):
            if not self._heap or self._heap[0][0] > now:
                return
            at, id_ = heapq.heappop(self._heap)
            if self._timers.get(id_) == at:
                del self._timers[id_]
                self.changed.pop(id_, None)  # so that it goes to the end, and is the next
                self.changed[id_] = self.tickets[id_]

    def _place(self, now: float, ticket: Ticket, over_at: float) -> None:
        id_ = ticket.id
        due_at = ticket.due_at()
        if ticket.is_behind():
            self._behind.add(id_)
        else:
            self._behind.discard(id_)
        has_grant = ticket.state in WITH_A_GRANT
        if due_at <= now:
            self._queue(ticket, Urgency.RENEWAL if has_grant else Urgency.CHECK_IN)
            due_at = math.inf
        elif ticket.is_unconfirmed():
            self._queue(ticket, Urgency.CONFIRMATION if has_grant else Urgency.CHECK_IN)
        if (at := min(due_at, over_at)) < self._timers.get(id_, math.inf):
            self._timers[id_] = at
            heapq.heappush(self._heap, (at, id_))

    def _queue(self, ticket: Ticket, urgency: Urgency) -> None:
        """One that stands in that queue already keeps its place."""
        id_ = ticket.id
        before = self._due.get(id_, urgency)
        if before is not urgency:
            self._queues[before].pop(id_, None)
        self._due[id_] = urgency
        self._queues[urgency][id_] = ticket

    def review_at(self) -> float:
        """When `review` next has work, unless a ticket changes before that."""
        if self.changed:
            return 0
        return self._heap[0][0] if self._heap else math.inf

    def send_at(self) -> float:
        """When there is next a request to send, going by the last review."""
        return max(0 if self._has_due() else self.heartbeat_at(), self.paused_until)

    def _has_due(self) -> bool:
        """Once the epoch is known to have changed, no ticket's request could take effect."""
        tracker = self.tracker
        epoch_has_changed = tracker.wants_heartbeat and not tracker.epoch.id
        return any(self._queues.values()) and not epoch_has_changed

    def take_due(self, now: float, urgency: Urgency, most: int) -> list[Ticket]:
        """They come due again only when they, or what is known of the epoch, have changed."""
        tickets: list[Ticket] = []
        queue = self._queues[urgency]
        while queue and len(tickets) < most and self._has_due():
            id_, ticket = queue.popitem(last=False)
            self._due.pop(id_, None)
            # One that was released since it came due is its caller's to report.
            if ticket.is_unconfirmed() or ticket.due_at() <= now:
                tickets.append(ticket)
                self.served_at = now
        return tickets

    def heartbeat_at(self) -> float:
        """One is due each second for holders, or in a roll call. Otherwise any reply will do."""
        tracker = self.tracker
        session = self.tracker.session
        if tracker.wants_heartbeat or (tracker.owes_answer and self.can_answer()):
            return 0
        if not self.tickets:
            return math.inf
        if tracker.failing:
            return self.heartbeat_sent_at + _PROBE_EVERY
        is_needed = session.checked or session.unchecked or tracker.is_called_again
        shown_at = -math.inf if is_needed else session.heard_at
        return max(shown_at, self.heartbeat_sent_at) + HEARTBEAT_EVERY

    def can_answer(self) -> bool:
        """Whether a roll call may lack our answer, and every ticket is back."""
        tracker = self.tracker
        is_reviewed = not self.tickets or (self._changes == tracker.changes and not self.changed)
        is_called = tracker.owes_answer or tracker.is_called_again
        return is_called and tracker.epoch.id > 0 and is_reviewed and not self._behind
