"""What the core and a backend say to each other.

The core sends *requests*. Each has an *intent* for each of its tickets, which says how the store
should have that ticket. The backend gives an *outcome* for each request: a reply with verdicts, or
an error that says whether the request may have taken effect. A backend may also pass *messages* to
its observer.

Most messages only speed things up, as the keeper's requests find out the same things. Those of a
roll call are different. A process takes their absence as proof that nobody was granted its lock
(the subscription rule, in `core/epoch.py`). So a backend must close a `Subscription` as soon as a
message may have been missed.

Times are by the clock in `utils/clock.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from ..exceptions import LockUnavailable
from ..utils.text import to_bytes
from .info import HolderInfo

EXCLUSIVE = "exclusive"
SHARED = "shared"  # any other mode is a semaphore's limit, as text

TIMEOUT = 2.0  # for one request
GRACE = 2.75  # a store that may have forgotten a holder grants nothing for this long
OFFER_LEASE = 3.0  # a lock that is offered to a waiter is kept this long at most
LONGEST_DELAY = 120.0  # of a request in the network, and so how long a tombstone lasts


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
    skips: bool = False  # if it is turned away, it needs to know whether the holder is alive
    finishing: bool = False  # the holder's work has committed, and only its commit hooks still run
    worked_for: float | None = None  # of a lock in transit: how long its sender had held it


@dataclass(slots=True)
class Intent:
    """A ticket as its process wants the store to have it."""

    id: str
    name: str
    terms: Terms
    # Waiting, holding, resting or leaving. Or expiring: a holder's lease, and its ttl, shrink to
    # `lease`. No other intent shortens a holder's lease, and this one extends or puts back nothing.
    state: str
    lease: float = 0  # seconds from now
    fence: int = 0
    age: float = 0  # seconds since its grant
    restore: bool = False  # nobody can have had the lock since its last epoch
    tombstone: bool = False  # an earlier request may still arrive, and must then do nothing
    proof: str = ""  # whoever shows this may take a resting ticket over
    # Of a ticket that leaves. A store that has gone back to when it waited may have granted it
    # anew, with another holder in between. So the fence must be compared too.
    has_waited: bool = False


class Subscription:
    """One unbroken subscription. While it is open, no message has been missed."""

    def __init__(self) -> None:
        self.open = True
        self.deadline = math.inf  # after this, no roll call waits for a process that is silent
        self.longest_roll_call = 0.0  # nor does one wait for longer than this


@dataclass(eq=False)
class Epoch:
    """A stretch in which a shard has forgotten nothing. Later ones have higher ids."""

    id: int = 0  # 0 until it is known
    server: str = ""  # the server's process, if it can be told from others
    address: str = ""
    began: float = math.inf  # by then at the latest
    previous: int = 0  # the epoch whose records it took over from another server
    server_started: float = math.inf  # by then at the latest
    may_have_lagged: bool = False  # its server was a replica that no grant had to wait for
    announced: bool = True  # false where this process can't hear of roll calls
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
    sent_at: float = 0.0
    tickets: list[Any] = field(default_factory=list)  # the core's, one for each intent
    seen_fence: int = 0  # the highest that this process was given in this epoch
    by_keeper: bool = False  # then it must not queue behind callers' requests
    # Of an ask. With several intents, it is granted only if all are free.
    may_queue: bool = False
    adopts: tuple[str, str] | None = None  # the id and the proof of a ticket to take over
    # Of an unlock. With this, its verdict is all that shows that the lock was never lost.
    proves: bool = False
    # Of a heartbeat, which is a renewal with no intents.
    witnesses: Sequence[tuple[str, int]] = ()  # ids and fences that the store must still have
    answers: bool = False  # all the tickets that this process still wants are in this epoch


Verdict = Literal[
    # An ask has one verdict for all its intents.
    # The caller holds the lock, with the reply's fence.
    "granted",
    # The ticket stands in line. It must be renewed to keep its place.
    "queued",
    # A roll call is open, so nobody knows yet whether the lock is free. The ticket stands in line
    # meanwhile, even if the caller only tries.
    "recovering",
    # The server may have just lost its data, so the backend did not send the request.
    "paused",
    # The request overtook its process's subscription, so it did nothing, and must be sent again.
    "early",
    # The store had more ended tickets to remove than one request may, so it must be sent again.
    # An intent in a renewal can get this verdict too.
    "again",
    # Someone else has the lock, and the caller may not queue. The store keeps no ticket.
    "busy",
    # Not all of several locks are free, and none was taken. The caller asks for each in turn.
    "apart",
    # The ticket that the caller wants to take over is still held by its sender.
    "unsent",
    # A renewal or an unlock has a verdict for each intent.
    # The store has the ticket as the intent describes it.
    "stands",
    # The ticket has gone as its process wanted: this request or an earlier one removed it, or
    # someone took it over with its proof.
    "freed",
    # Someone released the lock by force, or deleted it.
    "revoked",
    # The store has no such ticket, and can't say why. To an ask: there is nothing to take over,
    # or the request came late and its caller has left.
    "gone",
]


PAUSED: tuple[Verdict] = ("paused",)
EARLY: tuple[Verdict] = ("early",)


@dataclass(slots=True)
class Reply:
    subscription: Subscription | None  # the subscription on that server when the request was sent
    verdicts: Sequence[Verdict] = ()
    fence: int = 0
    holder: HolderInfo | None = None  # with "busy", unless another program has the lock
    awaited: str = ""  # with "recovering": who has yet to answer the roll call, if that is known
    missing: Sequence[str] = ()  # the witnesses that it lacks. Only a store that forgets need look.
    epoch: Epoch | None = None  # the request did nothing, because this is the epoch now


class Unreachable(LockUnavailable):
    """A failure that may pass, so that another try makes sense."""


class NoReply(Unreachable):
    """The request was sent, and may have taken effect."""


class Slow(Unreachable):
    """The server may be there, but does not answer in time. A caller can wait that out."""


class TimedOut(NoReply, Slow):
    """The request was sent, and its reply did not come in time."""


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
        "open",  # its roll call has ended
        "offer",  # a waiter has been granted the fence `number`, after its request `sequence`
        "ask",  # a waiter should ask again
        "lost",  # the grant with the fence `number` was revoked
        "adopted",  # a resting ticket was taken over
        "gap",  # the subscription has opened or closed
    ]
    subscription: Subscription
    shard: Shard | None = None
    ticket: str = ""
    number: int = 0
    sequence: int = 0


class Observer(Protocol):
    @property
    def process(self) -> str:
        """What the ids of its tickets start with."""

    def draw_new_process_id(self) -> None:
        """The process may be one of several copies of a snapshot. With tickets, it keeps its id."""

    def hear(self, message: Message) -> None:
        """Called on the backend's threads. It never blocks for long."""

    def is_idle(self) -> bool:
        """Whether the process has no ticket, and nothing to ask the store or to tell it."""

    def runner_of(self, ticket_id: str) -> Callable[[], object] | None:
        """A weak reference to the thread, task or greenlet that has this ticket, if any has."""
