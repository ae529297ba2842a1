"""Who holds a lock, and who is next. Nothing here has a clock or does I/O.

The Lua scripts have the same rules, and `tests/backends/test_rules.py` compares the two.
Times are microseconds by the database's clock.
"""

from __future__ import annotations

import functools
import json
import math
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...contract.info import HolderInfo, LockInfo, WaiterInfo
from ...contract.messages import EXCLUSIVE, LONGEST_DELAY, SHARED, Intent, Terms, Verdict
from ...exceptions import LockUnavailable

SECOND = 1_000_000
FORMAT = 1

_WAITER_LEASE = 2 * SECOND
_CHECK_IN_AFTER = 0.6 * SECOND  # waiters ask more often than their lease needs a write
_TOMBSTONE_LASTS = int(LONGEST_DELAY * SECOND)

_EMPTY: dict[str, Any] = {"format": FORMAT, "tickets": [], "left": {}, "revoked": {}}
_compact_json = json.JSONEncoder(separators=(",", ":"), default=vars).encode


@dataclass(eq=False)
class Ticket:
    id: str
    state: str  # waiting, holding or resting
    mode: str
    ttl: int
    since: int
    renewed: int
    expires: int
    fence: int
    host: str
    pid: int
    label: str
    max_hold: float | None
    stuck_after: float | None
    finishing: bool = False
    offered: bool = False  # it was granted in its absence, and has not asked since
    passed_on: bool = False  # the thread or task that took it no longer has it
    proof: str = ""
    sender: Ticket | None = None  # the hand-over that it has adopted, until its first renewal

    @classmethod
    def waiter(cls, intent: Intent, now: int) -> Ticket:
        terms = intent.terms
        return cls(
            id=intent.id,
            state="waiting",
            mode=terms.mode,
            ttl=lease_of(intent),
            since=now,
            renewed=now,
            expires=now + _WAITER_LEASE,
            fence=0,
            host=socket.gethostname(),
            pid=os.getpid(),
            label=terms.label,
            max_hold=terms.max_hold,
            stuck_after=terms.stuck_after,
        )

    @classmethod
    def load(cls, fields: dict[str, Any]) -> Ticket:
        """A later release may have added fields."""
        known = {name: fields[name] for name in cls.__dataclass_fields__ if name in fields}
        known["sender"] = known["sender"] and cls.load(known["sender"])
        return cls(**known)

    @property
    def mode_name(self) -> str:
        return self.mode if self.mode in (EXCLUSIVE, SHARED) else "semaphore"

    def as_holder(self, now: int, heard_at: float | None = None) -> HolderInfo:
        return HolderInfo(
            id=self.id,
            host=self.host,
            pid=self.pid,
            label=self.label,
            held_for=(now - self.since) / SECOND,
            expires_in=(self.expires - now) / SECOND,
            fence=self.fence,
            renewed_ago=(now - self.renewed) / SECOND,
            ttl=self.ttl / SECOND,
            max_hold=self.max_hold,
            resting=self.state == "resting" and not self.proof,
            stuck_after=self.stuck_after,
            in_transit=bool(self.proof),
            finishing=self.finishing,
            heard_at=heard_at,
        )

    def as_waiter(self, now: int) -> WaiterInfo:
        waited = (now - self.since) / SECOND
        return WaiterInfo(self.id, self.host, self.pid, self.label, self.mode_name, waited)


class Row(NamedTuple):
    """A lock as it is stored."""

    tickets: str = ""  # empty if the lock is free, and has no tombstone
    fence: int = 0  # the last one given
    expires: int = 0  # after this, nothing in it matters but the fence
    holder: str = ""  # the id of a plain holder that is alone in the row


class Answer(NamedTuple):
    verdict: Verdict
    fence: int = 0
    holder: HolderInfo | None = None


class Lock:
    """One name's tickets, as they are at `now`. Those that have expired are left out."""

    def __init__(self, name: str, now: int, row: Row) -> None:
        stored = json.loads(row.tickets) if row.tickets else _EMPTY
        if stored["format"] != FORMAT:
            raise LockUnavailable(
                f"Lock {name!r} has format {stored['format']}, and this release knows {FORMAT}."
            )
        self.name, self.now, self.fence = name, now, row.fence
        self.written_at = row.expires  # of a row that is empty
        self.holders: dict[str, Ticket] = {}
        self.waiters: dict[str, Ticket] = {}  # in order of arrival
        self.expired: list[Ticket] = []  # holders that were left out
        # Tombstones, by id, with their ends: of tickets that must not come back, and of holders
        # whose lock was taken from them.
        self.left: dict[str, int] = {id_: end for id_, end in stored["left"].items() if end > now}
        self.revoked = {id_: end for id_, end in stored["revoked"].items() if end > now}
        self.changed = False
        self.promised = False  # someone will rely on the change, so it must survive a crash
        for ticket in map(Ticket.load, stored["tickets"]):
            if ticket.state == "holding" and not ticket.fence:  # see `first_ticket`
                ticket.fence, ticket.expires = row.fence, row.expires
                ticket.since = ticket.renewed = row.expires - ticket.ttl
            if ticket.expires >= now:
                (self.waiters if ticket.state == "waiting" else self.holders)[ticket.id] = ticket
            elif ticket.state != "waiting" and not ticket.offered:
                self.expired.append(ticket)

    # Requests.

    def ask(self, intent: Intent, may_queue: bool) -> Answer:
        if intent.id in self.left:
            return Answer("gone")
        is_new = intent.id not in self.holders and intent.id not in self.waiters
        if is_new:
            self.waiters[intent.id] = Ticket.waiter(intent, self.now)
        self._admit_waiters()
        if ticket := self.holders.get(intent.id):
            return self._grant(ticket)
        if may_queue:
            self.changed |= is_new
            self._check_in(self.waiters[intent.id])
            return Answer("queued")
        self.changed |= not is_new
        del self.waiters[intent.id]
        return Answer("busy", holder=self.tickets[0].as_holder(self.now))

    def adopt(self, intent: Intent, sender_id: str, proof: str) -> Answer:
        """Take over a lock that is in transit.

        The reply can be lost, and the token must then work again. So the adopter keeps the
        sender's ticket until it first renews its own.
        """
        if intent.id in self.left:
            return Answer("gone")
        if ticket := self.holders.get(intent.id):
            return self._grant(ticket)
        with_proof = (t for t in self.holders.values() if (t.sender or t).proof == proof)
        if not (holder := self.holders.get(sender_id) or next(with_proof, None)):
            return Answer("gone")
        sender = holder.sender or holder
        is_silent_adopter = holder.sender and holder.renewed + holder.ttl < self.now
        if holder.state == "holding" and not is_silent_adopter:
            return Answer("unsent")
        if sender.expires < self.now or sender.proof != proof:
            return Answer("gone")
        del self.holders[holder.id]
        self._add_tombstone(self.left, holder.id)
        ticket = replace(Ticket.waiter(intent, self.now), sender=sender, expires=sender.expires)
        self._make_holder(ticket)
        return self._grant(ticket)

    def renew(self, intent: Intent) -> Answer:
        ticket = (self.waiters if intent.state == "waiting" else self.holders).get(intent.id)
        if ticket and ticket.fence > intent.fence:  # a delayed request was granted anew
            ticket = None
        elif ticket and intent.state == "waiting":
            self._check_in(ticket)
        elif ticket and intent.state in ("resting", ticket.state):
            self._extend(ticket, intent)
        self._admit_waiters()
        if ticket and intent.state == ticket.state:
            return Answer("stands")
        if intent.id in self.revoked:
            return Answer("revoked")
        return Answer("freed" if intent.id in self.left else "gone")

    def unlock(self, intent: Intent) -> Answer:
        held = self.holders.pop(intent.id, None)
        self.changed |= bool(held or self.waiters.pop(intent.id, None))
        if held and held.sender and not intent.fence and held.sender.expires >= self.now:
            self.holders[held.sender.id] = held.sender  # the adopter's work never began
            held = None
        elif held and 0 < intent.fence < held.fence:
            # A delayed request was granted anew, so the caller's own grant had ended before.
            self._add_tombstone(self.revoked, intent.id)
            held = None
        if intent.tombstone:
            self._add_tombstone(self.left, intent.id)
        self._admit_waiters()
        return Answer("freed" if held else "revoked" if intent.id in self.revoked else "gone")

    def revoke(self, holder_id: str) -> bool:
        if ticket := self.holders.pop(holder_id, None):
            # A holder that is at work may ask after its lock until its lease ends.
            until = ticket.expires if ticket.state == "holding" else self.now
            self._add_tombstone(self.revoked, ticket.id, until)
            self.promised = True
        self._admit_waiters()
        return ticket is not None

    # The steps that they share.

    def _admit_waiters(self) -> None:
        """A waiter may be dead, so it has only the rest of its waiter's lease until it asks."""
        while (ticket := next(iter(self.waiters.values()), None)) and self._has_room(ticket):
            self._make_holder(self.waiters.pop(ticket.id))
            ticket.offered, ticket.expires = True, min(ticket.expires, self.now + ticket.ttl)

    def _has_room(self, ticket: Ticket) -> bool:
        if not self.holders:
            return True
        if ticket.mode == EXCLUSIVE or ticket.mode != next(iter(self.holders.values())).mode:
            return False
        return ticket.mode == SHARED or len(self.holders) < int(ticket.mode)

    def _make_holder(self, ticket: Ticket) -> None:
        # The clock keeps fences rising after the row has been swept.
        self.fence = ticket.fence = max(self.fence + 1, self.now)
        ticket.state, ticket.since, ticket.renewed = "holding", self.now, self.now
        self.holders[ticket.id] = ticket
        self.changed = True

    def _grant(self, ticket: Ticket) -> Answer:
        ticket.renewed, ticket.expires = self.now, max(ticket.expires, self.now + ticket.ttl)
        ticket.offered = False
        self.changed = self.promised = True
        return Answer("granted", ticket.fence)

    def _check_in(self, ticket: Ticket) -> None:
        if self.now - ticket.renewed > _CHECK_IN_AFTER:
            ticket.renewed, ticket.expires = self.now, self.now + _WAITER_LEASE
            self.changed = True

    def _extend(self, ticket: Ticket, intent: Intent) -> None:
        if intent.state != ticket.state or ticket.sender:  # its earlier expiry no longer counts
            ticket.state, ticket.expires = intent.state, self.now
        if intent.fence > ticket.fence:  # names that are taken together share the highest
            ticket.fence, ticket.since = intent.fence, self.now - int(intent.age * SECOND)
            self.fence = max(self.fence, intent.fence)
        ticket.renewed, ticket.expires = self.now, max(ticket.expires, self.now + lease_of(intent))
        ticket.proof, ticket.finishing, ticket.sender = intent.proof, intent.terms.finishing, None
        self.changed = self.promised = True

    def _add_tombstone(self, tombstones: dict[str, int], id_: str, start: int = 0) -> None:
        tombstones[id_] = max(start, self.now) + _TOMBSTONE_LASTS
        self.changed = True

    # What is stored, and what operators see.

    @property
    def tickets(self) -> list[Ticket]:
        return [*self.holders.values(), *self.waiters.values()]

    def as_row(self) -> Row:
        tickets = self.tickets
        ends = [*(t.expires for t in tickets), *self.left.values(), *self.revoked.values()]
        if not ends:
            return Row("", self.fence, self.now)
        alone = len(ends) == len(self.holders) == 1 and tickets[0].state == "holding"
        text = _compact_json(
            _EMPTY | {"tickets": tickets, "left": self.left, "revoked": self.revoked}
        )
        return Row(text, self.fence, max(ends), tickets[0].id if alone else "")

    def describe(self, alias: str, heard_at: Callable[[str], float]) -> LockInfo:
        """Of a lock that is taken. `heard_at` gives the last sign of life for a holder's id."""
        holders = tuple(t.as_holder(self.now, heard_at(t.id)) for t in self.holders.values())
        queue = tuple(ticket.as_waiter(self.now) for ticket in self.waiters.values())
        first = self.tickets[0]
        limit = int(first.mode) if first.mode.isdecimal() else None
        return LockInfo(self.name, alias, first.mode_name, limit, holders, len(queue), queue)


def first_ticket(intent: Intent) -> str:
    """The tickets of a free lock that is taken, for a writer that doesn't know the time.

    The holder has no fence, which says that its fence and its expiry are the row's.
    """
    text = _first_ticket_without_id(intent.terms, intent.lease, os.getpid())
    return text.replace('"id":""', f'"id":"{intent.id}"', 1)


@functools.lru_cache(maxsize=512)
def _first_ticket_without_id(terms: Terms, lease: float, pid: int) -> str:
    ticket = Ticket.waiter(Intent("", "", terms, "waiting", lease), 0)
    return _compact_json(_EMPTY | {"tickets": [replace(ticket, state="holding")]})


def lease_of(intent: Intent) -> int:
    return max(math.ceil(intent.lease * SECOND), 1)
