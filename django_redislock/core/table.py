"""A process's tickets: it makes their requests, and applies replies and messages to them.

Callers and the keeper both work through this table, so a reply means the same whoever sent the
request. For each shard it has a tracker of the epoch and a schedule.

This module has no clock, no I/O and no mutex. The keeper brings those.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

from ..contract.messages import (
    EARLY,
    PAUSED,
    Down,
    Intent,
    Kind,
    Message,
    Moving,
    NoReply,
    Outcome,
    Reply,
    Request,
    Shard,
    Terms,
    Unreachable,
)
from ..exceptions import LockUnavailable
from .epoch import EpochTracker, Session
from .schedule import Schedule
from .ticket import LEAVING_IN_DOUBT, LOST, NEEDS_NO_REQUEST, TO_REMOVE, FindOwner, Ticket

BATCH = 100  # tickets in one request, so that none keeps the server long
_WITHOUT_EFFECT = (PAUSED, EARLY)
_MOVE_TAKES = 5.0
_PAUSE_WHILE_MOVING = 0.1


class TicketTable:
    def __init__(self, process: str, draw_id: Callable[[], str]) -> None:
        self.process = process  # what the ids of new tickets start with
        self.schedules: dict[Shard, Schedule] = {}
        self.tickets: dict[str, Ticket] = {}  # those that need the keeper or a message
        # Counts all that changes a holder's fence or makes it less sure, but time. It is read
        # without the mutex, so it moves on only after the change.
        self.revision = 0
        self._draw_id = draw_id
        self._sequences = itertools.count(1)

    def schedule_of(self, shard: Shard) -> Schedule:
        """Needs no mutex."""
        known = self.schedules.get(shard)
        return known or self.schedules.setdefault(shard, Schedule(EpochTracker(shard)))

    def new_ticket(
        self, name: str, terms: Terms, shard: Shard, owner: FindOwner, runner: int = 0
    ) -> Ticket:
        """Needs no mutex. `runner` is the thread or task that asks, for operators to see."""
        id_ = f"{self.process}-{self._draw_id()}-{runner:x}"
        ttl = min(terms.ttl, terms.max_hold) if terms.max_hold else terms.ttl
        tracker = (self.schedules.get(shard) or self.schedule_of(shard)).tracker
        return Ticket(id_, name, terms, ttl, tracker, tracker.session, owner)

    def file(self, ticket: Ticket) -> None:
        """Call it after each event on a ticket. It schedules the ticket, or drops it if it is over.

        This is also where a loss is made known: `revision` rises, and the ticket's owner is told.
        """
        id_ = ticket.id
        schedule = self.schedules[ticket.tracker.shard]
        if ticket.lost:
            self.revision += 1
        if ticket.state not in NEEDS_NO_REQUEST:
            self.tickets[id_] = schedule.tickets[id_] = schedule.changed[id_] = ticket
        elif schedule.remove(ticket):
            del self.tickets[id_]
            if ticket.state == LOST and (owner := ticket.owner()):
                owner.report_loss_soon()

    def review(self, now: float, schedule: Schedule) -> None:
        """Bring a schedule up to date, and end the tickets whose time is up."""
        for ticket in schedule.review(now):
            ticket.time_passed(now)
            self.file(ticket)

    # Requests.

    def ask(self, now: float, tickets: Sequence[Ticket]) -> Request:
        """For tickets of one shard, as are those of `requests_for`."""
        request = self._new_request(now, "ask", tickets[0].tracker)
        schedule = self.schedules[request.shard]
        if not schedule.tickets:
            schedule.heartbeat_sent_at = now  # this request does for the first
        for ticket in tickets:
            self.tickets[ticket.id] = schedule.tickets[ticket.id] = ticket
            request.tickets.append(ticket)
            request.intents.append(ticket.ask())
        return request

    def requests_for(self, now: float, tickets: Iterable[Ticket]) -> list[Request]:
        """Renewals and unlocks. Tickets that can't yet be vouched for are left out."""
        requests: list[Request] = []
        filling: dict[Kind, Request] = {}
        for ticket in tickets:
            restore = not ticket.session.open and ticket.is_behind()
            if restore:
                vouched = ticket.can_be_put_back(now)
                if vouched is None:
                    continue
                if not vouched:
                    restore = False
                    ticket.lose()
                    self.file(ticket)
            if ticket.state in NEEDS_NO_REQUEST:
                continue
            kind: Kind = "unlock" if ticket.state in TO_REMOVE else "renew"
            request = filling.get(kind)
            if not request:
                request = filling[kind] = self._new_request(now, kind, ticket.tracker)
                requests.append(request)
            request.tickets.append(ticket)
            request.intents.append(ticket.intent(now, restore))
            request.proves |= ticket.state == LEAVING_IN_DOUBT
            # While a shard moves, a request is refused unless all its keys are on one server.
            if len(request.tickets) == BATCH or now < self.schedules[request.shard].moving_until:
                del filling[kind]
        return requests

    def expiry(self, now: float, tickets: Sequence[Ticket], lease: float) -> Request:
        """For the store to end them soon. They are lost whatever it says, so ignore its reply."""
        request = self._new_request(now, "renew", tickets[0].tracker)
        request.intents = [
            Intent(ticket.id, ticket.name, ticket.terms, "expiring", lease, ticket.reported_fence)
            for ticket in tickets
        ]
        return request

    def heartbeat(self, now: float, schedule: Schedule) -> Request:
        """A renewal of nothing. It checks the epoch and the holders, and answers a roll call."""
        tracker = schedule.tracker
        schedule.heartbeat_sent_at = now
        request = self._new_request(now, "renew", tracker)
        request.answers = schedule.can_answer()
        if tracker.session.open:
            holders = filter(None, map(self.tickets.get, tracker.session.witnesses()))
            request.witnesses = [(one.id, one.reported_fence) for one in holders]
        return request

    def _new_request(self, now: float, kind: Kind, tracker: EpochTracker) -> Request:
        sequence = next(self._sequences)
        return Request(
            kind, tracker.shard, tracker.epoch, [], sequence, now, [], tracker.seen_fence
        )

    # Replies.

    def apply(self, now: float, request: Request, outcome: Outcome) -> None:
        schedule = self.schedules[request.shard]
        tracker = schedule.tracker
        changes = tracker.changes
        if not isinstance(outcome, Reply):
            self._apply_failure(now, schedule, request, outcome)
        elif outcome.epoch or outcome.verdicts in _WITHOUT_EFFECT:
            for ticket, intent in _pairs(request):
                ticket.answered(intent, asked=request.kind == "ask", took_effect=False)
                ticket.ending_returned(intent, may_have_ended=False)
            if outcome.epoch:
                tracker.learn(request.epoch, outcome.epoch, outcome.subscription)
        elif request.kind == "unlock":
            # It extends no session, since no replica need have confirmed it.
            for index, ticket in enumerate(request.tickets):
                ticket.unlocked(request.intents[index], outcome.verdicts[index])
        else:
            session = tracker.confirmed(
                now, request.epoch, outcome.subscription, request.sent_at, outcome.fence
            )
            if request.kind == "ask":
                self._apply_ask(now, request, outcome, session)
            else:
                if request.intents:
                    self._apply_renewal(now, request, outcome, session)
                elif session:
                    self._apply_heartbeat(tracker, request, outcome, session)
                tracker.recovered()
        for ticket in request.tickets:
            self.file(ticket)
        if tracker.changes != changes:
            self.revision += 1

    def _apply_ask(
        self, now: float, request: Request, reply: Reply, session: Session | None
    ) -> None:
        verdict = reply.verdicts[0]
        for index, ticket in enumerate(request.tickets):
            ticket.answered(request.intents[index], asked=True, took_effect=True)
            fence = reply.fence
            if fence and session and ticket.granted(now, fence, session, request.sent_at):
                continue
            if verdict == "queued":
                ticket.kept_out()
            if verdict in ("busy", "gone"):
                ticket.turned_away(now)
            elif verdict not in ("apart", "unsent"):
                ticket.stands_in_line(session, request.sequence, request.sent_at)

    def _apply_renewal(
        self, now: float, request: Request, reply: Reply, session: Session | None
    ) -> None:
        for (ticket, intent), verdict in zip(_pairs(request), reply.verdicts, strict=True):
            ticket.answered(intent, asked=False, took_effect=True)
            ticket.ending_returned(intent, may_have_ended=verdict in ("stands", "freed"))
            if intent.state == "waiting" and verdict == "stands":
                ticket.stands_in_line(session, request.sequence, request.sent_at)
            elif verdict != "again":
                fence = ticket.fence
                ticket.renewed(now, intent, verdict, session, request.sent_at)
                if ticket.fence != fence:
                    self.revision += 1

    def _apply_heartbeat(
        self, tracker: EpochTracker, request: Request, reply: Reply, session: Session
    ) -> None:
        if request.answers:
            tracker.owes_answer = tracker.is_called_again = False
        witnesses = [id_ for id_, _ in request.witnesses]
        if not session.check(witnesses, reply.missing, request.sent_at):
            tracker.end_session()

    def _apply_failure(
        self, now: float, schedule: Schedule, request: Request, error: LockUnavailable
    ) -> None:
        tracker = schedule.tracker
        tracker.failing = True
        took_effect = not isinstance(error, Unreachable)
        may_arrive = isinstance(error, NoReply)
        for ticket, intent in _pairs(request):
            if not may_arrive:
                ticket.answered(intent, asked=request.kind == "ask", took_effect=took_effect)
            ticket.ending_returned(intent, may_have_ended=took_effect or may_arrive)
        if isinstance(error, Down):
            tracker.found_down(now, error.address, request.sent_at)
        if isinstance(error, Moving):
            schedule.moving_until = now + _MOVE_TAKES
            if request.by_keeper:
                schedule.paused_until = now + _PAUSE_WHILE_MOVING
        elif isinstance(error, Unreachable):
            tracker.end_session()

    # Messages.

    def hear(self, message: Message) -> None:
        kind = message.kind
        subscription = message.subscription
        if ticket := self.tickets.get(message.ticket):
            if kind == "offer":
                ticket.offered(message.number, message.sequence)
            elif kind == "ask":
                ticket.should_ask()
            elif kind == "lost":
                ticket.revoked(message.number)
            elif kind == "adopted":
                ticket.finish()
            self.file(ticket)
        elif kind == "roll" and message.shard:
            self.schedule_of(message.shard).tracker.heard_roll_call(subscription, message.number)
            self.revision += 1
        elif kind == "open" and message.shard:
            self.schedule_of(message.shard).tracker.heard_roll_call_end(subscription)
        elif kind == "gap":
            for schedule in list(self.schedules.values()):
                schedule.tracker.subscription_changed(subscription)
            self.revision += 1


def _pairs(request: Request) -> Iterable[tuple[Ticket, Intent]]:
    return zip(request.tickets, request.intents, strict=True)
