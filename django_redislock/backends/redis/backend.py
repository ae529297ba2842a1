"""Locks on Redis: this brings connections and threads to each server's link."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from ...conf import Config
from ...exceptions import LockUnavailable
from ...utils.clock import monotonic
from ...utils.coroutines import run_blocking
from ...utils.text import printable
from ..base import BaseBackend
from ..info import FoundNames, LockInfo
from ..messages import GRACE, TIMEOUT, Outcome, Reply, Request, Shard, Unreachable
from ..report import ServerReport
from .health import examine
from .link import Link
from .listener import Listener
from .listing import Listing
from .servers.caches import topology_of_cache
from .servers.connection import Asked, Asking, Connection
from .servers.server import Server
from .servers.topology import Topology

_LONGEST_ON_LOOP = 30_000  # bytes of names, which a socket's buffer takes without blocking


@dataclass(slots=True)
class _Station:
    link: Link
    listener: Listener


class RedisBackend(BaseBackend):
    grace = GRACE  # how long a new server may have holders that we know nothing of

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.topology = self.make_topology()
        self.topology.on_discovery = self._listen_everywhere
        self._stations: dict[Server, _Station] = {}
        self._off_loop_until = 0.0
        self._listing = Listing(config, self.topology, self.history.record_expiry)

    def make_topology(self) -> Topology:
        return topology_of_cache(self.config)

    def shard_of(self, name: str) -> Shard:
        return self.topology.shard_for(name)

    def server_of(self, shard: Shard) -> Hashable:
        return self.topology.known_server(shard)

    def neighbours(self, shard: Shard) -> Sequence[Shard]:
        return self.topology.neighbours(shard)

    def exchange(
        self, requests: Sequence[Request], timeout: float = TIMEOUT, importer: Server | None = None
    ) -> list[Outcome]:
        """With the requests' own server, or with a Cluster node that is importing their slot."""
        urgent = requests[0].by_keeper
        try:
            server = importer or self.topology.server_for(requests[0].shard)
            station = self._stations.get(server) or self._new_station(server)
            link = station.link
            with (turn := server.turn(urgent)):
                connection = server.take(timeout, urgent)
                try:
                    if connection.identity is None:
                        run_blocking(link.greet(connection))
                        if not link.subscription:
                            station.listener.catch_up()
                    wire = Asking(connection) if importer else connection
                    outcomes = run_blocking(link.exchange(wire, requests, timeout))
                except BaseException as error:
                    server.discard(connection, error, urgent)
                    raise
                server.give_back(connection)
                turn.thread = 0
        except LockUnavailable as error:
            outcomes = [error] * len(requests)
        else:
            if link.handed_over:
                # Redis writes our reply before the waiter's message. If it shares our core,
                # the lock lies idle until we pause. Under contention, that is a tenth more grants.
                link.handed_over = False
                time.sleep(0.0001)
        for outcome in outcomes:
            if type(outcome) is not Reply and not importer:
                return self._find_the_way(requests, outcomes, timeout)
        return outcomes

    def _find_the_way(
        self, requests: Sequence[Request], outcomes: list[Outcome], timeout: float
    ) -> list[Outcome]:
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, Asked) and (target := self.topology.server_at(outcome.address)):
                [outcomes[index]] = self.exchange([requests[index]], timeout, target)
        if any(isinstance(outcome, Unreachable) for outcome in outcomes):
            self.topology.refresh(wait=not requests[0].by_keeper)
        return outcomes

    def exchange_on_loop(
        self, requests: Sequence[Request], timeout: float
    ) -> Awaitable[list[Outcome]] | None:
        size = 0
        for request in requests:
            for intent in request.intents:
                size += len(intent.name)
        if size < _LONGEST_ON_LOOP and (idle := self._idle_connection(requests[0])):
            server, link, connection = idle
            if connection.suits_a_loop:
                return self._exchange_on_loop(server, link, connection, requests, timeout)
            server.give_back(connection)
        return None

    async def _exchange_on_loop(
        self,
        server: Server,
        link: Link,
        connection: Connection,
        requests: Sequence[Request],
        timeout: float,
    ) -> list[Outcome]:
        connection.on_loop = True
        try:
            outcomes = await link.exchange(connection, requests, timeout)
        except BaseException as error:
            server.discard(connection, error)
            if not isinstance(error, LockUnavailable):
                raise
            outcomes = [error] * len(requests)
        else:
            server.give_back(connection)
        for outcome in outcomes:
            if isinstance(outcome, Unreachable):  # the way on needs a thread
                self._off_loop_until = monotonic() + TIMEOUT
                self.topology.refresh(wait=False)
                break
        return outcomes

    def post(self, request: Request) -> None:
        if idle := self._idle_connection(request):
            server, link, connection = idle
            try:
                if identity := connection.identity:
                    connection.post(*link.commands([request], identity))
            except LockUnavailable as error:
                server.discard(connection, error)
            else:
                server.give_back(connection)

    def _idle_connection(self, request: Request) -> tuple[Server, Link, Connection] | None:
        server = self.topology.known_server(request.shard)
        if not server or monotonic() < self._off_loop_until:
            return None
        if (station := self._stations.get(server)) and (connection := server.borrow()):
            if connection.identity:
                return server, station.link, connection
            server.give_back(connection)
        return None

    def _new_station(self, server: Server) -> _Station:
        assert self.observer
        link = Link(
            self.config,
            server.address,
            server.channels(self.config.key_prefix),
            self.observer,
            functools.partial(self.topology.shard_at, server),
            monotonic,
            self.grace,
            self.history.record_expiry,
        )
        look_again = functools.partial(self.topology.refresh, wait=False)
        new = _Station(link, Listener(server, link, look_again))
        station = self._stations.setdefault(server, new)
        look_again()  # to listen on the other primaries too
        return station

    def _listen_everywhere(self) -> None:
        """A held lock can move to any primary, and a roll call there must count us."""
        if not self._stations:
            return
        for server in [server for server in list(self._stations) if server.closed]:
            self._stations.pop(server).link.forget()
        for server in self.topology.by_server():
            with contextlib.suppress(LockUnavailable, RuntimeError):
                (self._stations.get(server) or self._new_station(server)).listener.thread.start()

    def find_names(self, wanted: Callable[[str], bool], quick: bool = False) -> FoundNames:
        return self._listing.find_names(wanted, quick)

    def names_with_waiters(self) -> list[str]:
        return self._listing.names_with_waiters()

    def inspect(self, names: Sequence[str]) -> list[LockInfo]:
        return self._listing.inspect(names)

    def any_taken(self, names: Sequence[str]) -> bool:
        return self._listing.any_taken(names)

    def force_release(self, name: str, holder_id: str) -> bool:
        return self._listing.force_release(name, holder_id)

    def examine(self) -> Iterator[ServerReport]:
        for server, shards in self.topology.by_server().items():
            findings = examine(self.config, server)
            keeps = functools.partial(self._is_on, shards)
            yield ServerReport(f"Redis at {printable(server.address)}", findings, keeps)

    def _is_on(self, shards: Sequence[Shard], name: str) -> bool:
        return self.topology.shard_for(name) in shards

    def close(self) -> None:
        self.topology.close()
        for station in list(self._stations.values()):
            station.listener.hang_up()
