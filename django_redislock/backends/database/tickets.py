"""What is stored of a lock. Times are microseconds by the database's clock."""

from __future__ import annotations

import functools
import json
import math
import os
import socket
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...contract.info import HolderInfo, WaiterInfo
from ...contract.messages import EXCLUSIVE, SHARED, Intent, Terms

SECOND = 1_000_000
FORMAT = 1
WAITER_LEASE = 2 * SECOND

EMPTY: dict[str, Any] = {"format": FORMAT, "tickets": [], "left": {}, "revoked": {}}
to_json = json.JSONEncoder(separators=(",", ":"), default=vars).encode


class Row(NamedTuple):
    """A lock's row."""

    tickets: str = ""  # empty if the lock is free, and has no tombstone
    fence: int = 0  # the last one given
    expires: int = 0  # after this, nothing in it matters but the fence
    holder: str = ""  # the id of a plain holder that is alone in the row


class StoredEpoch(NamedTuple):
    """A stretch in which one server has had the data. A store without epochs has the id 0."""

    id: int = 0  # the time when it began
    previous: int = 0  # the epoch whose rows it took over
    opens: int = 0  # nothing is granted before this, and holders put their tickets back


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
    offered: bool = False  # nobody works under it, so its expiry is no news
    passed_on: bool = False  # the thread or task that took it no longer has it
    proof: str = ""
    sender: Ticket | None = None  # the hand-over that it has adopted, until its first renewal
    epoch: int = 0  # in which its process last confirmed it. Release 0.3 knows none.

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
            expires=now + WAITER_LEASE,
            fence=0,
            host=socket.gethostname(),
            pid=os.getpid(),
            label=terms.label,
            max_hold=terms.max_hold,
            stuck_after=terms.stuck_after,
        )

    @classmethod
    def load(cls, fields: dict[str, Any]) -> Ticket:
        known = cls.__dataclass_fields__.keys()
        if not fields.keys() <= known:  # a later release has added some
            fields = {name: value for name, value in fields.items() if name in known}
        ticket = cls(**fields)
        if sender := fields["sender"]:
            ticket.sender = cls.load(sender)
        return ticket

    @classmethod
    def in_line(cls, text: str, since: int, expires: int) -> Ticket:
        """From a waiter's row, whose columns have its times."""
        ticket = cls(*_values_of_waiter(text))
        ticket.since = since
        ticket.renewed = expires - WAITER_LEASE
        ticket.expires = expires
        return ticket

    @property
    def mode_name(self) -> str:
        return self.mode if self.mode in (EXCLUSIVE, SHARED) else "semaphore"

    def can_share_with(self, other: Ticket) -> bool:
        return self.mode == other.mode != EXCLUSIVE

    def as_holder(self, now: int, heard_at: int | None = None) -> HolderInfo:
        """`heard_at` is its process's last sign of life."""
        holder = HolderInfo(
            id=self.id,
            host=self.host,
            pid=self.pid,
            label=self.label,
            held_for=(now - self.since) / SECOND,
            expires_in=(self.expires - now) / SECOND,
            fence=self.fence or None,
            renewed_ago=(now - self.renewed) / SECOND,
            ttl=self.ttl / SECOND,
            max_hold=self.max_hold,
            resting=self.state == "resting" and not self.proof,
            stuck_after=self.stuck_after,
            in_transit=bool(self.proof),
            finishing=self.finishing,
        )
        if heard_at is not None:
            holder.heard_at = heard_at / SECOND
            holder.silent_for = (now - max(heard_at, self.renewed)) / SECOND
        return holder

    def as_waiter(self, now: int) -> WaiterInfo:
        waited = (now - self.since) / SECOND
        return WaiterInfo(self.id, self.host, self.pid, self.label, self.mode_name, waited)


@functools.lru_cache(maxsize=512)
def _values_of_waiter(text: str) -> tuple[Any, ...]:
    """Cached, as each poll reads the same waiters again."""
    return tuple(vars(Ticket.load(json.loads(text))).values())


def first_ticket(intent: Intent, epoch_id: int) -> str:
    """The tickets of a free lock that is taken, for a writer that doesn't know the time.

    The holder has no fence, which says that its fence and its expiry are the row's.
    """
    text = _first_ticket_without_id(intent.terms, intent.lease, epoch_id, os.getpid())
    return text.replace('"id":""', f'"id":"{intent.id}"', 1)


@functools.lru_cache(maxsize=512)
def _first_ticket_without_id(terms: Terms, lease: float, epoch_id: int, pid: int) -> str:
    ticket = Ticket.waiter(Intent("", "", terms, "waiting", lease), now=0)
    ticket.state = "holding"
    ticket.epoch = epoch_id
    return to_json(EMPTY | {"tickets": [ticket]})


def lease_of(intent: Intent) -> int:
    return max(math.ceil(intent.lease * SECOND), 1)
