"""The contract of a backend: it stores tickets, and reports on them.

A ticket is one caller's place in one lock's line. The core decides when to ask, renew and unlock,
and what a holder may believe. The backend decides who holds. `contract/messages.py` explains each
request and verdict, and `tests/backends/` checks the following on every backend.

Safety

1. Each intent takes effect atomically. Holders share a lock only if their modes are equal: any
   number of readers, up to the limit of a semaphore, and one exclusive holder.
2. A lease runs by the store's clock, from no earlier than when its request was sent. Until it
   ends, only its own process, an adopter or `force_release` removes the ticket.
3. Each grant on a name has a higher fence than the last. A fence is also at least the store's
   time in microseconds, which `orm/fence/` relies on.
4. A grant, a renewal or a forced release that was answered survives a crash, or else the store
   answers with a new epoch once it may have forgotten. One that forgets on an ordinary day, as a
   cache does, also sets `may_forget`.
5. A request can be repeated, as it finds its ticket by id. An unlock with `tombstone` stops any
   request for that ticket that arrives later. "freed" means that the ticket was held until then.

Progress

6. Waiters are served in order of arrival, and no newcomer passes them. One that stops renewing
   leaves the line within seconds, even if its turn has come.
7. `exchange` returns within about its timeout, from any thread, and gives errors as outcomes.
   `NoReply` says that a request may have taken effect, any other `Unreachable` that it has not,
   and `Slow` that waiting may help. It never takes part in the caller's transaction.
8. What has expired is removed in time, even if nobody asks for that name again.

Messages are optional. If replies carry no subscription, the core renews twice a second to find
out by itself. A backend belongs to one process: in a forked child, only `close` is called, and
that must leave the parent's connections working.
"""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence

from ..conf import Config
from ..contract.info import FoundNames, LockInfo
from ..contract.messages import TIMEOUT, Observer, Outcome, Request, Shard
from ..contract.report import ServerReport
from ..contract.stacks import TIME_TO_ANSWER, Stack, runner_of
from ..history.recorder import History
from ..utils.threads import Mutex


class BaseBackend(ABC):
    may_forget = False  # whether the store can lose a lock that no process renews
    most_names_in_an_ask = 100  # those of one ask share a fence, and others need a renewal for that

    def __init__(self, config: Config) -> None:
        """Check the configuration. Open no connection and start no thread."""
        self.config = config
        self.pid = os.getpid()
        self.observer: Observer | None = None
        self._attached = Mutex(threading.Lock())
        self._only_shard = Shard(b"")
        self.history = History()  # it keeps nothing, until a backend gives it a store
        self.retired = False  # the settings have changed, so close it after its last ticket

    def attach(self, observer: Observer) -> bool:
        """Say who hears our messages, before the first exchange. The first to ask is taken."""
        with self._attached:
            self.observer = self.observer or observer
        return self.observer is observer

    @abstractmethod
    async def exchange(
        self, requests: Sequence[Request], timeout: float = TIMEOUT
    ) -> list[Outcome]:
        """Carry out requests for one server, each atomically. It blocks, and never suspends."""

    @abstractmethod
    def find_names(self, wanted: Callable[[str], bool], quick: bool = False) -> FoundNames:
        """The names that may be taken.

        A quick search has all of our own, but may miss other programs' keys: its time does
        not depend on what else the server stores.
        """

    @abstractmethod
    def inspect(self, names: Sequence[str]) -> list[LockInfo]:
        """Describe those of the names that are taken."""

    @abstractmethod
    def force_release(self, name: str, holder_id: str) -> bool:
        """Free the lock, if that holder still has it."""

    @abstractmethod
    def close(self) -> None:
        """Stop threads and close connections."""

    # A backend with one server and nothing clever needs none of the rest.

    def any_taken(self, names: Sequence[str]) -> bool:
        return bool(self.inspect(names))

    def names_with_waiters(self) -> list[str]:
        """At least those of the names that someone is waiting for."""
        return self.find_names(lambda name: True, quick=True).names

    def shard_of(self, name: str) -> Shard:
        return self._only_shard

    def server_of(self, shard: Shard) -> Hashable:
        """Equal for shards whose requests can be exchanged together. Never blocks."""
        return None

    def neighbours(self, shard: Shard) -> Sequence[Shard]:
        """The shards that a server would forget together with this one."""
        return ()

    def exchange_on_loop(
        self, requests: Sequence[Request], timeout: float
    ) -> Awaitable[list[Outcome]] | None:
        """Like `exchange`, but None unless it can be done now without blocking."""
        return None

    def post(self, shard: Shard, make_requests: Callable[[], Sequence[Request]]) -> None:  # noqa: B027
        """If requests can be sent without waiting, make and send them, and ignore the replies."""

    def note_no_tickets(self) -> None:  # noqa: B027
        """A reply has left the process without tickets, and it may be frozen next. Never blocks."""

    def report_expiries(self) -> None:  # noqa: B027
        """Tell the history of each lease that has run out, and that nobody has noticed yet."""

    def examine(self) -> Iterator[ServerReport]:
        """Whether each server is fit for locks."""
        return iter(())

    def ask_for_stack(self, name: str, holder_id: str, timeout: float) -> Stack:
        """Ask a holder's process where its work is."""
        return Stack("unsupported")

    def may_be_passed_on(self, name: str, holder_id: str) -> bool:
        """Whether there is reason to think that the runner which took a lease no longer has it.

        A process that stays silent may only be slow. If it is frozen, its tickets will expire.
        """
        stack = self.ask_for_stack(name, holder_id, TIME_TO_ANSWER)
        if stack.status == "running":
            return (holder_id.partition("-")[0], stack.runner_id) != runner_of(holder_id)
        return stack.status in ("ended", "released", "silent")
