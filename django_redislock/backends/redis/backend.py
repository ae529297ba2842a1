"""Locks on Redis: this brings connections and threads to each server's link.

The backend owns the topology, which says which `Server` has a name. Each server has a pool of
connections for requests, and gets a `Listener` for its subscription. The listener's `Link` knows
the protocol, and has no I/O of its own. Here a request finds its server, borrows a connection,
makes sure that a roll call would count this process, and is handed to the link.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence

from ...conf import Config
from ...contract.info import FoundNames, LockInfo
from ...contract.messages import GRACE, TIMEOUT, Outcome, Reply, Request, Shard, Unreachable
from ...contract.report import ServerReport
from ...contract.stacks import Stack
from ...exceptions import LockUnavailable
from ...history.recorder import History
from ...redis_client.caches import topology_of_cache
from ...redis_client.errors import Asked
from ...redis_client.server import Server, ServerConnection
from ...redis_client.topology import Topology
from ...redis_client.wire import Asking
from ...utils.clock import monotonic
from ...utils.text import printable
from ...utils.threads import yield_cpu
from ..base import BaseBackend
from .health import examine
from .history import RedisHistory
from .link import Link
from .listener import Listener
from .listing import Listing
from .stacks import ask_for_stack

_LONGEST_ON_LOOP = 30_000  # bytes of names, which a socket's buffer takes without blocking


class RedisBackend(BaseBackend):
    may_forget = True
    grace = GRACE  # how long a new server may have holders that we know nothing of

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.topology = self.make_topology()
        self.topology.on_discovery = self._listen_everywhere
        self.history = History(RedisHistory(self.topology, config.history), config.history)
        self._listeners: dict[Server, Listener] = {}
        self._off_loop_until = 0.0
        self._listing = Listing(config, self.topology, self.history.record_expiry)

    def make_topology(self) -> Topology:
        return topology_of_cache(self.config)

    def shard_of(self, name: str) -> Shard:
        return self.topology.shard_for(name)

    def server_of(self, shard: Shard) -> Hashable:
        return self.topology.servers.get(shard)

    def neighbours(self, shard: Shard) -> Sequence[Shard]:
        return self.topology.neighbours(shard)

    async def exchange(
        self, requests: Sequence[Request], timeout: float = TIMEOUT, importer: Server | None = None
    ) -> list[Outcome]:
        """With the requests' own server, or with a Cluster node that is importing their slot."""
        shard = requests[0].shard
        topology = self.topology
        if topology.locks_move and not requests[0].by_keeper:
            self._join_everywhere()
        try:
            server = importer or topology.servers.get(shard) or topology.server_for(shard)
            listener = self._listeners.get(server) or self._new_listener(server)
            link = listener.link
            if not link.has_listener:  # first, so that the two connections open side by side
                listener.thread.start()
            with server.borrow(timeout, requests[0].by_keeper) as connection:
                if connection.identity is None:
                    await link.greet(connection)
                    if not link.has_listener:
                        listener.catch_up()
                if monotonic() >= link.presence.good_until:
                    listener.join()
                    if not link.can_go_with_the_join(requests):
                        listener.catch_up()
                    elif link.head_start:
                        time.sleep(link.head_start)
                wire = Asking(connection) if importer else connection
                outcomes = await link.exchange(wire, requests, timeout)
        except LockUnavailable as error:
            outcomes = [error] * len(requests)
        else:
            if link.woke_a_waiter:
                # Redis writes our reply before the next waiter's message. If it shares a CPU with
                # us, the lock goes unused until we yield. Under contention, yielding adds a sixth.
                link.woke_a_waiter = False
                yield_cpu()
        for outcome in outcomes:
            if type(outcome) is not Reply and not importer:
                return await self._follow_failures(requests, outcomes, timeout)
        return outcomes

    async def _follow_failures(
        self, requests: Sequence[Request], outcomes: list[Outcome], timeout: float
    ) -> list[Outcome]:
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, Asked) and (target := self.topology.server_at(outcome.address)):
                [outcomes[index]] = await self.exchange([requests[index]], timeout, target)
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
        listener = self._ready_listener(requests[0].shard)
        if size >= _LONGEST_ON_LOOP or not listener:
            return None
        link = listener.link
        if self.topology.locks_move:
            self._join_everywhere()
        if monotonic() >= link.presence.good_until:
            listener.join()
            if not link.can_go_with_the_join(requests):
                return None
        connection = _borrow_greeted(listener.server)
        if not connection:
            return None
        if not connection.suits_a_loop:
            connection.give_back()
            return None
        return self._exchange_on_loop(link, connection, requests, timeout)

    async def _exchange_on_loop(
        self, link: Link, connection: ServerConnection, requests: Sequence[Request], timeout: float
    ) -> list[Outcome]:
        try:
            with connection:
                connection.on_loop = True
                if link.head_start and link.can_go_with_the_join(requests):
                    await asyncio.sleep(link.head_start)
                outcomes = await link.exchange(connection, requests, timeout)
        except LockUnavailable as error:
            outcomes = [error] * len(requests)
        for outcome in outcomes:
            if isinstance(outcome, Unreachable):  # connecting and searching need a thread
                self._off_loop_until = monotonic() + TIMEOUT
                self.topology.refresh(wait=False)
                break
        return outcomes

    def post(self, shard: Shard, make_requests: Callable[[], Sequence[Request]]) -> None:
        listener = self._ready_listener(shard)
        if not listener or monotonic() >= listener.link.presence.good_until:
            return
        link = listener.link
        if connection := _borrow_greeted(listener.server):
            with contextlib.suppress(LockUnavailable), connection:
                assert connection.identity
                listening = link.subscription is not None
                for command in link.commands(make_requests(), connection.identity, listening):
                    connection.post(command)

    def note_no_tickets(self) -> None:
        for listener in list(self._listeners.values()):
            if not listener.link.presence.lingers:
                listener.leave()

    def _ready_listener(self, shard: Shard) -> Listener | None:
        """That of the shard's server, unless that is unknown or has just failed."""
        server = self.topology.servers.get(shard)
        if not server or monotonic() < self._off_loop_until:
            return None
        return self._listeners.get(server)

    def _new_listener(self, server: Server) -> Listener:
        assert self.observer
        link = Link(
            config=self.config,
            address=server.address,
            channels=server.channels(self.config.key_prefix),
            observer=self.observer,
            shard_of=functools.partial(self.topology.shard_at, server),
            clock=monotonic,
            grace=self.grace,
            on_expiry=self.history.record_expiry,
        )
        refresh = functools.partial(self.topology.refresh, wait=False)
        listener = self._listeners.setdefault(server, Listener(server, link, refresh))
        refresh()  # to listen on the other primaries too
        return listener

    def _listen_everywhere(self) -> None:
        """A held lock can move to any primary, and a roll call there must count us."""
        if not self._listeners:
            return
        for server in [server for server in list(self._listeners) if server.closed]:
            self._listeners.pop(server).link.forget()
        for server in self.topology.by_server():
            with contextlib.suppress(LockUnavailable):
                (self._listeners.get(server) or self._new_listener(server)).thread.start()

    def _join_everywhere(self) -> None:
        """Before the request, since its caller may stall as soon as it has the lock."""
        for listener in list(self._listeners.values()):
            if listener.link.presence.has_left:
                listener.join()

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

    def report_expiries(self) -> None:
        self._listing.report_expiries()

    def ask_for_stack(self, name: str, holder_id: str, timeout: float) -> Stack:
        prefix = self.config.key_prefix
        shard = self.shard_of(name)
        return self.topology.route(
            shard, lambda server: ask_for_stack(server, prefix, holder_id, timeout)
        )

    def examine(self) -> Iterator[ServerReport]:
        for server, shards in self.topology.by_server().items():
            findings = examine(
                self.config, server, functools.partial(self._listing.awaited, shards)
            )
            keeps = functools.partial(self._is_on, shards)
            yield ServerReport(f"Redis at {printable(server.address)}", findings, keeps)

    def _is_on(self, shards: Sequence[Shard], name: str) -> bool:
        return self.topology.shard_for(name) in shards

    def close(self) -> None:
        self.topology.close()
        for listener in list(self._listeners.values()):
            listener.hang_up()


def _borrow_greeted(server: Server) -> ServerConnection | None:
    """One that is open and greeted, if that takes no waiting."""
    connection = server.pool.borrow_spare()
    if connection and not connection.identity:
        connection.give_back()
        return None
    return connection
