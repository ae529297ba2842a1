"""Locks on the primary that Sentinel names."""

from __future__ import annotations

from collections.abc import Iterator

import redis
from redis.sentinel import SentinelConnectionPool

from ..contract.messages import Shard, Unreachable
from ..exceptions import LockUnavailable
from ..utils.text import from_bytes, to_bytes
from .discovery import ANSWER_WITHIN, DiscoveredServers, ask_in_turn
from .server import Server, bounded_timeouts

State = dict[str, str]  # what a Sentinel says of a primary, or of another Sentinel


class SentinelPrimary(DiscoveredServers):
    # A replaced primary goes on accepting writes until the Sentinels reach it.
    search_every = 1.0

    def __init__(self, prefix: str, pool: SentinelConnectionPool) -> None:
        super().__init__(prefix, [Shard(to_bytes(prefix))])
        self._service: str = pool.service_name
        secure = issubclass(pool.connection_class, redis.SSLConnection)
        self._connection_class = redis.SSLConnection if secure else redis.Connection
        self._options = {k: v for k, v in pool.connection_kwargs.items() if k != "connection_pool"}
        self._min_other_sentinels: int = pool.sentinel_manager.min_other_sentinels
        # Connections of our own, because the cache's may wait for a hung Sentinel for ever.
        pools = [client.connection_pool for client in pool.sentinel_manager.sentinels]
        self._listed = list(map(_sentinel, pools))
        self._unlisted: dict[str, Server] = {}  # by address

    def discover(self, known: dict[str, Server]) -> dict[Shard, Server]:
        failures = []
        for _, answer in ask_in_turn(self._listed, (b"SENTINEL", b"MASTERS")):
            if isinstance(answer, LockUnavailable):
                failures.append(f" {answer}")
            elif state := self._working_primary(answer[0]):
                options = {**self._options, "host": state["ip"], "port": int(state["port"])}
                server = known.get(_address(state))
                if server is None:
                    server = Server(self._connection_class, options, self._is_elected)
                return {self.shards[0]: server}
        raise Unreachable(f"No Sentinel names one for {self._service!r}.{''.join(failures)}")

    def close(self) -> None:
        super().close()
        for sentinel in [*self._listed, *self._unlisted.values()]:
            sentinel.close()

    def _is_elected(self, server: Server) -> bool:
        """Whether most Sentinels name this server. A failover needs a majority too."""
        voters = len(self._listed)
        votes: set[str] = set()
        for voter, state in self._poll():
            if not state or "failover" in state["flags"]:
                continue
            if _address(state) == server.address:
                voters = max(voters, int(state["num-other-sentinels"]) + 1)
                votes.add(voter)
                if len(votes) > voters / 2:
                    return True
        return False

    def _poll(self) -> Iterator[tuple[str, State | None]]:
        """Each Sentinel's id and primary. The settings may list only some, which name the rest."""
        answered: set[str] = set()
        peers: dict[str, State] = {}
        for id_, state, others in self._ask(self._listed):
            answered.add(id_)
            peers |= {other["runid"]: other for other in others}
            yield id_, state
        rest = [self._peer(peer) for id_, peer in peers.items() if id_ not in answered]
        for id_, state, _ in self._ask(rest):
            yield id_, state

    def _ask(self, sentinels: list[Server]) -> Iterator[tuple[str, State | None, list[State]]]:
        questions = [(b"MYID",), (b"MASTERS",), (b"SENTINELS", to_bytes(self._service))]
        for sentinel, answer in ask_in_turn(sentinels, *((b"SENTINEL", *q) for q in questions)):
            if isinstance(answer, list):
                id_, primaries, others = answer
                state = self._working_primary(primaries)
                if id_:
                    yield id_.decode(), state, list(map(_state, others or ()))
                else:  # without ids, a peer that is also listed would be counted twice
                    yield sentinel.address, state, []

    def _peer(self, state: State) -> Server:
        if (address := _address(state)) not in self._unlisted:
            self._unlisted[address] = self._listed[0].sibling(address)
        return self._unlisted[address]

    def _working_primary(self, primaries: list[list[bytes]] | None) -> State | None:
        for state in map(_state, primaries or ()):
            if state["name"] == self._service and "_down" not in state["flags"]:
                has_peers = int(state["num-other-sentinels"]) >= self._min_other_sentinels
                return state if has_peers else None
        return None


def _sentinel(pool: redis.ConnectionPool) -> Server:
    options = pool.connection_kwargs
    return Server(pool.connection_class, options | bounded_timeouts(options, ANSWER_WITHIN))


def _state(reply: list[bytes]) -> State:
    texts = list(map(from_bytes, reply))
    return dict(zip(texts[::2], texts[1::2], strict=True))


def _address(state: State) -> str:
    return f"{state['ip']}:{state['port']}"
