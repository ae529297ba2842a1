"""Reading the registry for operators, in steps that never hold the server for long."""

from __future__ import annotations

import json
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...conf import Config
from ...exceptions import LockUnavailable
from ...info import HolderInfo, LockInfo, WaiterInfo
from ...text import from_bytes, to_bytes
from ..ticket import EXCLUSIVE, SHARED
from . import scripts
from .server import Server, Unreachable, evaluate
from .topology import Shard, Topology

_SCAN_STEP = 2000
_BATCH = 100
_LOCK_FIELD = b"lock "


@dataclass
class _Record:
    """A ticket as records.lua stores it, with times in seconds from now."""

    id: str
    state: str
    mode: str
    expires_in: float
    ttl: float
    age: float
    renewed_ago: float
    fence: int
    host: str
    pid: int
    label: str
    max_hold: float | None
    listening: bool

    @classmethod
    def parse(cls, line: str, now: int) -> _Record:
        id_, state, mode, expires, ttl, since, renewed, fence, *_, about = line.split(" ", 11)
        times = (int(expires) - now, int(ttl), now - int(since), now - int(renewed))
        expires_in, lease, age, renewed_ago = (ms / 1000 for ms in times)
        return cls(
            id_,
            state,
            mode,
            expires_in,
            lease,
            age,
            renewed_ago,
            int(fence),
            *json.loads(about)[:5],
        )

    @property
    def process(self) -> str:
        return self.id.partition("-")[0]

    @property
    def mode_name(self) -> str:
        return self.mode if self.mode in (EXCLUSIVE, SHARED) else "semaphore"

    def as_holder(self, alive: bool | None = None, expires: bool = True) -> HolderInfo:
        return HolderInfo(
            id=self.id,
            host=self.host,
            pid=self.pid,
            label=self.label,
            held_for=self.age,
            expires_in=self.expires_in if expires else None,
            fence=self.fence,
            renewed_ago=self.renewed_ago,
            ttl=self.ttl,
            max_hold=self.max_hold,
            alive=alive,
            resting=self.state == "resting",
        )

    def as_waiter(self) -> WaiterInfo:
        return WaiterInfo(self.id, self.host, self.pid, self.label, self.mode_name, self.age)


def parse_holder(detail: bytes) -> HolderInfo:
    """The holder in a 'busy' verdict of acquire.lua."""
    now, _, line = detail.decode().partition(" ")
    return _Record.parse(line, int(now)).as_holder()


class Listing:
    def __init__(
        self, config: Config, topology: Topology, channels: Callable[[Server], bytes]
    ) -> None:
        self._alias = config.alias
        self._topology = topology
        self._channels = channels

    def find_names(self, wanted: Callable[[str], bool]) -> list[str]:
        names: set[str] = set()
        self._topology.refresh()
        for server, shards in self._topology.by_server().items():
            # The keyspace has other programs' keys, and the registries have evicted locks.
            pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", self._topology.common_prefix) + b"*"
            keys = set(_scan(server, ("SCAN",), pattern))
            for shard in shards:
                if shard.prefix in keys or self._call_roll(server, shard):
                    fields = list(_scan(server, ("HSCAN", shard.prefix), _LOCK_FIELD + b"*"))
                    keys.update(field.removeprefix(_LOCK_FIELD) for field in fields[::2])
            names.update(from_bytes(self._topology.name_in(key)) for key in keys)
        return [name for name in names if name and wanted(name)]

    def _call_roll(self, server: Server, shard: Shard) -> bool:
        """After a flush, holders are unknown until somebody asks them. True if we did."""
        if len(self._topology.shards) > 1 or server.command("EXISTS", shard.prefix):
            return False
        try:
            if not server.command(
                "PUBLISH", self._channels(server) + b"all", b"roll 0 " + shard.prefix
            ):
                return False
        except LockUnavailable:  # no right to publish
            return False
        for _ in range(50):
            exists, calling = server.command("HMGET", shard.prefix, "format", "roll")
            if exists and not calling:
                break
            time.sleep(0.01)
        return True

    def inspect(self, names: Sequence[str]) -> list[LockInfo]:
        by_shard: dict[Shard, list[str]] = defaultdict(list)
        for name in names:
            by_shard[self._topology.shard_for(name)].append(name)
        locks = []
        for shard, pending in by_shard.items():
            listeners: dict[str, bool | None] = {}
            done = 0
            while done < len(pending):
                batch = pending[done : done + _BATCH]
                now, *texts = self._run(shard, scripts.INSPECT, batch)
                for name, text in zip(batch, texts, strict=False):
                    if lock := self._describe(shard, name, text.decode(), now, listeners):
                        locks.append(lock)
                done += len(texts)
        return locks

    def force_release(self, name: str, holder_id: str) -> bool:
        shard = self._topology.shard_for(name)
        return bool(self._run(shard, scripts.FORCE_UNLOCK, [name], to_bytes(holder_id)))

    def _describe(
        self, shard: Shard, name: str, text: str, now: int, listeners: dict[str, bool | None]
    ) -> LockInfo | None:
        head, *lines = text.split("\n")
        key_ttl, waiters, foreign_id = head.split()
        expires = int(key_ttl) >= 0
        records = [_Record.parse(line, now) for line in lines]
        held = [record for record in records if record.state != "waiting"]
        waiting = [record for record in records if record.state == "waiting"]
        queue = tuple(record.as_waiter() for record in waiting if record.expires_in >= 0)
        count = int(waiters) - (len(waiting) - len(queue))
        if foreign_id != "-":
            holder = HolderInfo(foreign_id, expires_in=int(key_ttl) / 1000 if expires else None)
            return LockInfo(name, self._alias, "foreign", None, (holder,), count, queue)
        if not held:
            return None
        for record in held:
            if record.listening and record.process not in listeners:
                listeners[record.process] = self._is_listening(shard, record.process)
        holders = tuple(
            record.as_holder(listeners[record.process] if record.listening else None, expires)
            for record in held
        )
        limit = int(held[0].mode) if held[0].mode.isdecimal() else None
        return LockInfo(name, self._alias, held[0].mode_name, limit, holders, count, queue)

    def _is_listening(self, shard: Shard, process: str) -> bool | None:
        server = self._topology.server_for(shard)
        try:
            reply = server.command("PUBSUB", "NUMSUB", self._channels(server) + process.encode())
        except LockUnavailable:
            return None
        return bool(reply[1])

    def _run(self, shard: Shard, script: scripts.Script, names: Sequence[str], *args: bytes) -> Any:
        keys = [shard.prefix, *map(shard.key, names)]

        def request(server: Server) -> Any:
            all_args = (self._channels(server), *args)
            return server.use(lambda connection: evaluate(connection, script, keys, all_args))

        try:
            return self._topology.route(shard, request)
        except Unreachable:
            return self._topology.route(shard, request)


def _scan(server: Server, command: tuple[Any, ...], pattern: bytes) -> Iterator[bytes]:
    cursor = b"0"
    while True:
        cursor, page = server.command(*command, cursor, "MATCH", pattern, "COUNT", _SCAN_STEP)
        yield from page
        if int(cursor) == 0:
            return
