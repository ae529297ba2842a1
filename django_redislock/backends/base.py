"""What the rest of the app asks of a backend: to store tickets, and to report on them."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from typing import Any

from ..conf import Config
from ..exceptions import LockMisconfigured
from ..utils.threads import Mutex
from .history.recorder import History
from .info import FoundNames, LockInfo
from .messages import TIMEOUT, Observer, Outcome, Request, Shard
from .report import ServerReport
from .stacks import Stack


class BaseBackend(ABC):
    may_forget = False  # whether the store can lose a lock that no process renews

    def __init__(self, config: Config) -> None:
        """Check the configuration. Open no connection and start no thread."""
        self.config = config
        self.pid = os.getpid()
        self.observer: Observer | None = None
        self._attached = Mutex(threading.Lock())
        self._only_shard = Shard(b"")
        self.history = History()  # it keeps nothing, until a backend gives it a store
        self.retired = False  # the settings have changed, so close it when it is idle

    def attach(self, observer: Observer) -> bool:
        """Say who hears our messages, before the first exchange. The first to ask is taken."""
        with self._attached:
            self.observer = self.observer or observer
        return self.observer is observer

    @abstractmethod
    def exchange(self, requests: Sequence[Request], timeout: float = TIMEOUT) -> list[Outcome]:
        """Carry out requests for one server, each of them atomically."""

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

    def post(self, request: Request) -> None:  # noqa: B027
        """Send a request if that can be done without waiting, and ignore its reply."""

    def examine(self) -> Iterator[ServerReport]:
        """Whether each server is fit for locks."""
        return iter(())

    def ask_for_stack(self, name: str, holder_id: str, timeout: float) -> Stack:
        """Ask a holder's process where its work is."""
        return Stack("unsupported")

    def redis_servers(self) -> Any:
        """The Redis servers behind this alias, on which beat keeps its state."""
        raise LockMisconfigured(
            f"Beat keeps its state in Redis, and REDISLOCK[{self.config.alias!r}] keeps its locks "
            f"elsewhere, with the BACKEND {self.config.backend!r}. Add an alias with the default "
            "backend, and name it in CELERY_REDISLOCK_USING."
        )
