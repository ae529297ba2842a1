"""A process's tickets: which requests they need, and what replies and messages mean for them.

Like a ticket, it has no clock, no I/O and no mutex. The keeper brings those.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from ..backends.messages import (
    PAUSED,
    Down,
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
from .contact import Contact, View
from .ticket import HOLDING, LEAVING, LOST, OVER, WAITING, FindOwner, Ticket

BATCH = 100  # tickets in one request, so that none keeps the server long
_MOVE_TAKES = 5.0


class Errand(Request):
    """A request, with what it takes to apply the reply."""

    __slots__ = ("contact", "sent_at", "tickets")

    def __init__(self, kind: Kind, contact: Contact, sequence: int, now: float) -> None:
        self.kind = kind
        self.contact = contact
        self.shard = contact.shard
        self.epoch = contact.epoch
        self.seen_fence = contact.seen_fence
        self.tickets: list[Ticket] = []
        self.intents = []
        self.by_keeper = self.may_queue = self.proves = self.answers = False
        self.adopts = None
        self.sequence = sequence
        self.sent_at = now


class TicketTable:
    def __init__(self, process: str) -> None:
        self.contacts: dict[Shard, Contact] = {}
        self.tickets: dict[str, Ticket] = {}  # those that need the keeper or a message
        # Counts all that changes a holder's fence or makes it less sure, but time. It is read
        # without the mutex, so it moves on only after the change.
        self.revision = 0
        self._process = process
        self._serials = itertools.count(1)
        self._sequences = itertools.count(1)

    def contact(self, shard: Shard) -> Contact:
        if known := self.contacts.get(shard):
            return known
        return self.contacts.setdefault(shard, Contact(shard, next(self._sequences)))

    def new_ticket(
        self, name: str, terms: Terms, shard: Shard, owner: FindOwner, runner: int = 0
    ) -> Ticket:
        """Needs no mutex. `runner` is the thread or task that asks, for operators to see."""
        id_ = f"{self._process}-{next(self._serials)}-{runner:x}"
        ttl = min(terms.ttl, terms.max_hold) if terms.max_hold else terms.ttl
        return Ticket(id_, name, terms, ttl, self.contact(shard), owner)

    def file(self, ticket: Ticket) -> None:
        """Call it after each event on a ticket."""
        contact = ticket.contact
        if ticket.lost:
            self.revision += 1
        if ticket.state in OVER:
            self.tickets.pop(ticket.id, None)
            just_now = contact.tickets.pop(ticket.id, None)
            if just_now and ticket.state == LOST and (owner := ticket.owner()):
                owner.report_loss_soon()
            if contact.owes_answer:
                contact.due_at = 0
        else:
            self.tickets[ticket.id] = contact.tickets[ticket.id] = ticket
            if (due_at := ticket.due_at()) < contact.due_at:
                contact.due_at = due_at
            if ticket.state != LEAVING and (over_at := ticket.over_at()) < contact.due_at:
                contact.due_at = over_at

    # Requests.

    def ask(self, now: float, tickets: Sequence[Ticket]) -> Errand:
        contact = tickets[0].contact
        if not contact.tickets:
            contact.touched_at = now
        errand = Errand("ask", contact, next(self._sequences), now)
        for ticket in tickets:
            self.tickets[ticket.id] = contact.tickets[ticket.id] = ticket
            errand.tickets.append(ticket)
            errand.intents.append(ticket.ask())
        return errand

    def errands_for(self, now: float, contact: Contact, tickets: Iterable[Ticket]) -> list[Errand]:
        """Renewals and unlocks. Those for tickets whose fate is not yet known are left out."""
        errands: list[Errand] = []
        filling: dict[str, Errand] = {}
        size = 1 if now < contact.one_by_one_until else BATCH
        for ticket in tickets:
            if restore := ticket.is_behind:
                if (vouched := contact.can_vouch_for(ticket)) is None:
                    continue
                if not vouched:
                    restore = False
                    ticket.lose()
                    self.file(ticket)
            if ticket.state in OVER:
                continue
            kind: Kind = "unlock" if ticket.state == LEAVING else "renew"
            errand = filling.get(kind)
            if errand is None or len(errand.intents) == size:
                errands.append(errand := Errand(kind, contact, next(self._sequences), now))
                filling[kind] = errand
            errand.tickets.append(ticket)
            errand.intents.append(ticket.intent(now, restore))
            if kind == "unlock" and ticket.is_unproven:
                errand.proves = True
        return errands

    def touch(self, now: float, contact: Contact) -> Errand:
        """A renewal of nothing. It answers the roll call, once no ticket is behind."""
        errand = Errand("renew", contact, next(self._sequences), now)
        errand.answers = self._can_answer(contact)
        contact.touched_at = now
        return errand

    # What is due.

    def review(self, now: float, contact: Contact) -> list[Ticket]:
        """End the tickets whose time is up, and return those that need a request."""
        due, ripe, contact.due_at = False, [], math.inf
        for ticket in list(contact.tickets.values()):
            if now >= (over_at := ticket.over_at()):
                ticket.time_passed(now)
                self.file(ticket)
                continue
            due_at = ticket.due_at()
            contact.due_at = min(contact.due_at, over_at, due_at if due_at > now else math.inf)
            due = due or due_at <= now
            # Tickets that are nearly due go along, which gathers them into few batches.
            if due_at <= now or (
                ticket.state in (WAITING, HOLDING) and due_at - ticket.interval() / 2 <= now
            ):
                ripe.append(ticket)
        return ripe if due else []

    def needs_touch(self, now: float, contact: Contact) -> bool:
        return now >= contact.touch_at() or self._can_answer(contact)

    def _can_answer(self, contact: Contact) -> bool:
        return (
            contact.owes_answer
            and contact.epoch.id > 0
            and not any(ticket.is_behind for ticket in contact.tickets.values())
        )

    # Replies.

    def apply(self, now: float, errand: Errand, outcome: Outcome) -> None:
        if not isinstance(outcome, Reply):
            self._apply_failure(now, errand, outcome)
            self.revision += 1
        elif outcome.epoch or outcome.verdicts == PAUSED:
            self._apply_no_effect(errand, outcome)
        elif errand.kind == "unlock":  # replicas are seldom asked about it, so it makes nobody sure
            for index, ticket in enumerate(errand.tickets):
                ticket.unlocked(errand.intents[index], outcome.verdicts[index])
        elif errand.kind == "ask":
            self._apply_ask(now, errand, outcome, self._confirm(now, errand, outcome))
        else:
            self._apply_renewal(now, errand, outcome, self._confirm(now, errand, outcome))
        for ticket in errand.tickets:
            self.file(ticket)

    def _apply_no_effect(self, errand: Errand, reply: Reply) -> None:
        for ticket, intent in zip(errand.tickets, errand.intents, strict=True):
            ticket.answered(intent, errand.kind == "ask", took_effect=False)
        if reply.epoch:
            errand.contact.learn(errand.epoch, reply.epoch, reply.subscription)
            self.revision += 1

    def _confirm(self, now: float, errand: Errand, reply: Reply) -> View | None:
        contact = errand.contact
        earlier = contact.view
        if view := contact.confirmed(now, errand.epoch, reply.subscription, errand.sent_at):
            if view is not earlier:
                self.revision += 1
            contact.wants_touch = False
            if reply.fence > contact.seen_fence:
                contact.seen_fence = reply.fence
            if errand.answers:
                contact.owes_answer = False
        return view

    def _apply_ask(self, now: float, errand: Errand, reply: Reply, view: View | None) -> None:
        for ticket in errand.tickets:
            ticket.arrived(True)
            if reply.fence and view and ticket.granted(now, reply.fence, view, errand.sent_at):
                continue
            if reply.verdicts[0] in ("busy", "limit", "gone"):
                ticket.turned_away(now)
            elif reply.verdicts[0] not in ("apart", "unsent"):
                ticket.stands_in_line(view, errand.sequence, errand.sent_at)

    def _apply_renewal(self, now: float, errand: Errand, reply: Reply, view: View | None) -> None:
        contact = errand.contact
        for ticket, intent, verdict in zip(
            errand.tickets, errand.intents, reply.verdicts, strict=True
        ):
            ticket.answered(intent, asked=False, took_effect=True)
            if intent.state == WAITING and verdict == "stands":
                ticket.stands_in_line(view, errand.sequence, errand.sent_at)
            elif verdict != "again":
                fence = ticket.fence
                ticket.renewed(now, intent, verdict, view, errand.sent_at)
                self.revision += fence != ticket.fence
            if intent.restore and contact.owes_answer:
                contact.due_at = 0
        if contact.failed:
            contact.failed = False
            contact.ring()  # waiters sit an outage out

    def _apply_failure(self, now: float, errand: Errand, error: LockUnavailable) -> None:
        contact = errand.contact
        contact.failed = True
        for ticket, intent in zip(errand.tickets, errand.intents, strict=True):
            ticket.request_failed()
            if not isinstance(error, NoReply):
                ticket.answered(intent, errand.kind == "ask", not isinstance(error, Unreachable))
        if isinstance(error, Down):
            contact.found_down(now, error.address, errand.sent_at)
        if isinstance(error, Moving):
            contact.one_by_one_until = now + _MOVE_TAKES
        elif isinstance(error, Unreachable):
            contact.doubt()

    # Messages.

    def hear(self, message: Message) -> None:
        kind, subscription = message.kind, message.subscription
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
            self.contact(message.shard).heard_roll(subscription, message.number)
            self.revision += 1
        elif kind == "open":
            for contact in list(self.contacts.values()):
                if message.shard in (None, contact.shard):
                    contact.heard_open(subscription)
        elif kind == "gap":
            for contact in list(self.contacts.values()):
                contact.subscription_changed(subscription)
            self.revision += 1
