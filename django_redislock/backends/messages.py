"""What the core and a backend say to each other. Times are by the process's monotonic clock."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from ..exceptions import LockUnavailable
from ..utils.text import to_bytes
from .info import HolderInfo

EXCLUSIVE = "exclusive"
SHARED = "shared"  # any other mode is a semaphore's limit, as text

TIMEOUT = 2.0  # for one request
GRACE = 2.75  # a store that may have forgotten a holder grants nothing for this long
OFFER_LEASE = 3.0  # a lock that is offered to a waiter is kept this long at most


@dataclass(frozen=True, slots=True, eq=False)
class Shard:
    """Names that a store forgets together, and that can share a request."""

    prefix: bytes  # of their keys

    def key(self, name: str) -> bytes:
        return self.prefix + to_bytes(name)


class Terms(NamedTuple):
    """What a caller asks for, the same for each of its names."""

    mode: str
    ttl: float
    label: str
    max_hold: float | None = None
    stuck_after: float | None = None  # None: as the alias says
    key: str = ""  # for metrics: one of a bounded number of texts, such as the template
    finishing: bool = False  # the holder's work has committed, and only its commit hooks still run


@dataclass(slots=True)
class Intent:
    """A ticket as its process wants the store to have it."""

    id: str
    name: str
    terms: Terms
    state: str  # waiting, holding, resting or leaving
    lease: float = 0
    fence: int = 0
    age: float = 0
    restore: bool = False  # nobody can have had the lock since its last epoch
    tombstone: bool = False  # an earlier request may still arrive, and must then do nothing
    proof: str = ""  # whoever shows this may take a resting ticket over


class Subscription:
    """One unbroken subscription. While it is open, no message has been missed."""

    def __init__(self) -> None:
        self.open = True


@dataclass(eq=False)
class Epoch:
    """A stretch in which a place has forgotten nothing. Later ones have higher ids."""

    id: int = 0  # 0 until it is known
    server: str = ""  # the server's process, if it can be told from others
    address: str = ""
    began: float = math.inf  # by then at the latest
    previous: int = 0  # the epoch whose records it took over from another server
    server_started: float = math.inf  # by then at the latest
    traceable: bool = True  # false if it follows grants that belong to no epoch
    announced: bool = True  # false where no process can hear of a new epoch
    calling: bool = False  # its roll call was still open
    new: bool = False  # this very request began it


Kind = Literal["ask", "renew", "unlock"]


@dataclass(slots=True, eq=False)
class Request:
    """It takes effect only in the epoch that it names, and can safely be sent twice."""

    kind: Kind
    shard: Shard
    epoch: Epoch
    intents: list[Intent]
    sequence: int  # rises with each request of a process
    by_keeper: bool = False  # then it must not queue behind callers' requests
    # Of an ask. With several intents, it is granted only if all are free.
    may_queue: bool = False
    adopts: tuple[str, str] | None = None  # the id and the proof of a ticket to take over
    # Of an unlock. With this, its verdict is all that shows that the lock was never lost.
    proves: bool = False
    # Of a renewal.
    seen_fence: int = 0  # the highest that this process was given in this epoch
    answers: bool = False  # all the tickets that this process still wants are in this epoch


Verdict = Literal[
    # Of an ask.
    "granted",
    "queued",
    "recovering",  # queued, and it is not yet known whether the lock is free
    "paused",  # as that, but not queued
    "again",  # also of a intent in a renewal
    "busy",
    "limit",  # others use the lock with another limit
    "apart",  # not all of several are free
    "unsent",  # the ticket to take over is still held
    # Of each intent in a renewal or an unlock.
    "stands",
    "freed",
    "revoked",
    "gone",
]


PAUSED: tuple[Verdict] = ("paused",)


@dataclass(slots=True)
class Reply:
    subscription: Subscription | None  # the subscription on that server when the request was sent
    verdicts: Sequence[Verdict] = ()
    fence: int = 0
    holder: HolderInfo | None = None  # with "busy", unless another program has the lock
    limit: str = ""
    epoch: Epoch | None = None  # the request did nothing, because this is the epoch now


class Unreachable(LockUnavailable):
    """A failure that may pass, so that another try makes sense."""


class NoReply(Unreachable):
    """The request was sent, and may have taken effect."""


class Down(Unreachable):
    """No server was at work at this address."""

    address = ""


class Moving(Unreachable):
    """These names are on another server, or on their way there. Others may be in reach."""


class Unacknowledged(LockUnavailable):
    """Too few replicas confirmed a write. The primary has it all the same."""


Outcome = Reply | LockUnavailable


class Message(NamedTuple):
    kind: Literal[
        "roll",  # an epoch has begun, or may have if `number` is 0
        "open",  # its roll call has ended. Without a place, it may be any on that subscription.
        "offer",  # a waiter has been granted the fence `number`, after its request `sequence`
        "ask",  # a waiter should ask again
        "lost",  # the grant with the fence `number` was revoked
        "adopted",
        "gap",  # the subscription has opened or closed
    ]
    subscription: Subscription
    shard: Shard | None = None
    ticket: str = ""
    number: int = 0
    sequence: int = 0


class Observer(Protocol):
    process: str  # what the ids of its tickets start with

    def hear(self, message: Message) -> None:
        """Called on the backend's threads. It never blocks for long."""
