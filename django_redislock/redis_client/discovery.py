"""Primaries that change over time."""

from __future__ import annotations

import functools
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from ..contract.messages import TIMEOUT, Shard, Slow, Unreachable
from ..contract.tries import try_twice
from ..exceptions import LockUnavailable
from ..utils.coroutines import run_blocking
from ..utils.text import printable
from ..utils.threads import Daemon, ThreadAlarm
from .errors import unless_refused
from .script import Command
from .server import Server
from .topology import Topology

S = TypeVar("S", bound=Server)

ANSWER_WITHIN = TIMEOUT / 2  # so that there is time to ask another
_SHORTEST_PAUSE = 0.05


class DiscoveredServers(Topology, ABC):
    """A thread of its own searches for them, so that a hung node delays no renewal or message."""

    search_every: float

    def __init__(self, prefix: str, shards: list[Shard]) -> None:
        super().__init__(prefix, shards)
        self._thread = Daemon("discovery", self._run)
        self._requests: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        self._alarm = ThreadAlarm()
        self._failure = "the search has not ended"
        self._closed = False

    @abstractmethod
    def discover(self, known: dict[str, Server]) -> dict[Shard, Server]:
        """Find each shard's primary, reusing the servers known by their address."""

    def close_replaced_servers(self) -> None:
        """Close those whose address has passed to another, where no failure would show that."""

    def server_for(self, shard: Shard) -> Server:
        if not self.servers:
            self.refresh()
        try:
            return self.servers[shard]
        except KeyError:
            raise Unreachable(f"No Redis primary was found: {self._failure}") from None

    def refresh(self, wait: bool = True) -> None:
        self._requests.put(done := threading.Event())
        self._alarm.ring()
        self._thread.start()
        if wait:
            done.wait(TIMEOUT)

    def close(self) -> None:
        self._closed = True
        super().close()

    def _run(self) -> None:
        while not self._closed:
            if not self._alarm.wait(self.search_every) and not self._closed:
                self.close_replaced_servers()
            requests = [self._requests.get() for _ in range(self._requests.qsize())]
            if not self._closed:
                self._update(requests)
            time.sleep(_SHORTEST_PAUSE)

    def _update(self, requests: list[threading.Event]) -> None:
        known = {server.address: server for server in self.servers.values() if not server.closed}
        try:
            self.servers = self.discover(known)
        except Exception as error:  # whatever it is, callers get it as their reason
            self._failure = printable(str(error))
        for server in set(known.values()) - set(self.servers.values()):
            server.close()
        for done in requests:
            done.set()
        self.on_discovery()


def ask_in_turn(servers: Iterable[S], *commands: Command) -> Iterator[tuple[S, Any]]:
    """Each server with its error, or its results, of which those that it refuses are None.

    Servers that have failed lately come last, so that a hung one delays only one round.
    """
    for server in sorted(servers, key=attrgetter("pool.failed_at")):
        answer: list[Any] | LockUnavailable
        try:
            answer = try_twice(functools.partial(_ask, server, commands), unless=(Slow,))
        except LockUnavailable as error:
            answer = error
        yield server, answer


def _ask(server: Server, commands: Sequence[Command]) -> list[Any]:
    with server.borrow(ANSWER_WITHIN, urgent=True) as connection:
        results = run_blocking(connection.call(commands, ANSWER_WITHIN))
    return list(map(unless_refused, results))
