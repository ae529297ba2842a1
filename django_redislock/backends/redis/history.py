"""The history in Redis: one hash for each kind of event, and two for contention.

Their keys are under the locks' prefix, so an ACL that allows locks allows them too.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...contract.tries import try_twice
from ...history.store import CountedBy, HistoryStore, Tally
from ...redis_client.script import Command, Script
from ...redis_client.server import Server
from ...redis_client.topology import Topology
from ...utils.batches import batches
from ...utils.durations import LONGEST

HISTORY_NAMES = "django_redislock:history:"  # what its keys have in place of a lock's name

_ADD_EVENTS = Script("history/add_events")
_ADD_TALLIES = Script("history/add_tallies")
_TALLIES = {"key": "contention", "name": "contention-by-name"}
_FIELDS_AT_ONCE = 500


class RedisHistory(HistoryStore):
    def __init__(self, topology: Topology, keep_for: float) -> None:
        self._topology = topology
        self._shard = topology.shard_for(HISTORY_NAMES)
        self._keep_ms = b"%d" % math.ceil(min(keep_for, LONGEST) * 1e3)

    def add_events(self, kind: str, events: Mapping[str, str]) -> int:
        return try_twice(lambda: self._add(_ADD_EVENTS, kind, events))

    def events(self, kind: str) -> dict[str, str]:
        return self._read(kind)

    def remove_events(self, kind: str, ids: Sequence[str]) -> None:
        self._remove(kind, ids)

    def add_tallies(self, by: CountedBy, tallies: Sequence[Tally]) -> int:
        # This can't be sent twice, so a read first finds a connection that was closed while idle.
        self._repeatable(b"HLEN", self._key(_TALLIES[by]))
        return self._add(_ADD_TALLIES, _TALLIES[by], {one.id: _encode(one) for one in tallies})

    def tallies(self, by: CountedBy) -> list[Tally]:
        return [_decode(text) for text in self._read(_TALLIES[by]).values()]

    def remove_tallies(self, by: CountedBy, ids: Sequence[str]) -> None:
        self._remove(_TALLIES[by], ids)

    def _key(self, part: str) -> bytes:
        return self._shard.key(HISTORY_NAMES + part)

    def _add(self, script: Script, part: str, rows: Mapping[str, str]) -> int:
        args = [text.encode() for row in rows.items() for text in row]
        return int(self._send(script.call([self._key(part)], [self._keep_ms, *args])))

    def _read(self, part: str) -> dict[str, str]:
        rows: dict[str, str] = {}
        key = self._key(part)
        cursor = b"0"
        while True:
            cursor, page = self._repeatable(
                b"HSCAN", key, cursor, b"COUNT", b"%d" % _FIELDS_AT_ONCE
            )
            texts = [text.decode() for text in page]
            rows.update(zip(texts[::2], texts[1::2], strict=True))
            if not int(cursor):
                return rows

    def _remove(self, part: str, ids: Sequence[str]) -> None:
        for some in batches([id_.encode() for id_ in ids], _FIELDS_AT_ONCE):
            self._repeatable(b"HDEL", self._key(part), *some)

    def _repeatable(self, *command: bytes) -> Any:
        return try_twice(lambda: self._send(command))

    def _send(self, command: Command) -> Any:
        """As an urgent request, which takes none of the callers' turns."""

        def request(server: Server) -> Any:
            with server.borrow(urgent=True) as connection:
                return connection.run(command)

        return self._topology.route(self._shard, request)


def _encode(tally: Tally) -> str:
    waits = f"{tally.total_wait:.6f} {tally.longest_wait:.6f}"
    return f"{tally.waited} {tally.turned_away} {waits} {tally.hour} {tally.subject}"


def _decode(text: str) -> Tally:
    waited, turned_away, total, longest, hour, subject = text.split(" ", 5)
    return Tally.from_stored(
        hour=int(hour),
        subject=subject,
        waited=int(waited),
        turned_away=int(turned_away),
        total_wait=float(total),
        longest_wait=float(longest),
    )
