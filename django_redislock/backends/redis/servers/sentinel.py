"""Locks on the primary that Sentinel names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import redis
from redis.sentinel import SentinelConnectionPool

from ....exceptions import LockUnavailable
from ....utils.text import from_bytes, to_bytes
from ...messages import Shard, Unreachable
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
                return {
                    self.shards[0]: server
                    or Server(self._connection_class, options, self._is_elected)
                }
        raise Unreachable(f"No Sentinel names one for {self._service!r}.{''.join(failures)}")

    def close(self) -> None:
        super().close()
        for sentinel in [*self._listed, *self._unlisted.values()]:
            sentinel.close()

    def _is_elected(self, server: Server) -> bool:
        """Whether most Sentinels name this server. A failover needs a majority too."""
        voters: set[str] = set()
        votes: set[str] = set()
        for id_, state, others in self._poll():
            voters |= {id_, *(other["runid"] for other in others)}
            if state and _address(state) == server.address and "failover" not in state["flags"]:
                votes.add(id_)
            if len(votes) > len(voters) / 2:
                return True
        return False

    def _poll(self) -> Iterator[tuple[str, State | None, list[State]]]:
        """Each Sentinel's id, primary and peers. SENTINELS in the settings may list only some."""
        asked: set[str] = set()
        peers: dict[str, State] = {}
        for id_, state, others in self._ask(self._listed):
            asked.add(id_)
            peers |= {other["runid"]: other for other in others}
            yield id_, state, others
        yield from self._ask(self._peer(peer) for id_, peer in peers.items() if id_ not in asked)

    def _ask(self, sentinels: Iterable[Server]) -> Iterator[tuple[str, State | None, list[State]]]:
        questions = [(b"MYID",), (b"MASTERS",), (b"SENTINELS", to_bytes(self._service))]
        for _, answer in ask_in_turn(sentinels, *((b"SENTINEL", *one) for one in questions)):
            if not isinstance(answer, LockUnavailable):
                id_, primaries, others = answer
                yield id_.decode(), self._working_primary(primaries), list(map(_state, others))

    def _peer(self, state: State) -> Server:
        if (address := _address(state)) not in self._unlisted:
            self._unlisted[address] = self._listed[0].sibling(address)
        return self._unlisted[address]

    def _working_primary(self, primaries: list[list[bytes]]) -> State | None:
        for state in map(_state, primaries):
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
