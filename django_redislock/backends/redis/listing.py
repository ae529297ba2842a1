"""Reading the registry for operators, in steps that never hold the server for long.

Names are found by scanning, and locks are read in batches by `inspect.lua`. A lock with more
tickets than one call takes is read in pages. So a listing is not a snapshot of one moment.
"""

from __future__ import annotations

import itertools
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...conf import Config
from ...contract.info import FoundNames, LockInfo
from ...contract.messages import TIMEOUT, NoReply, Shard, Unreachable
from ...contract.tries import try_twice
from ...exceptions import LockUnavailable
from ...redis_client.script import Script
from ...redis_client.server import Server
from ...redis_client.topology import Topology
from ...redis_client.wire import identify
from ...utils.batches import batches
from ...utils.clock import monotonic
from ...utils.coroutines import run_blocking
from ...utils.text import from_bytes, to_bytes
from . import protocol, scripts
from .history import HISTORY_NAMES
from .records import Reading, count_waiters

_SCAN_STEP = 1000
# A quick search of a server ends after this many steps, or once it has this many foreign keys.
_QUICK_STEPS = 50
_QUICK_FINDS = 1000
_BATCH = 100
_LOCK_FIELD = b"lock "


class _Look(NamedTuple):
    """What `inspect.lua` returns."""

    now: int  # by the server's clock, in milliseconds
    awaited: bytes | None  # None unless holders are being put back after a loss of data
    texts: list[bytes]  # for as many of the names as fitted in the call


class Listing:
    def __init__(self, config: Config, topology: Topology, on_expiry: protocol.OnExpiry) -> None:
        self._on_expiry = on_expiry
        self._alias = config.alias
        self._topology = topology
        self._prefix = config.key_prefix

    def find_names(self, wanted: Callable[[str], bool], quick: bool = False) -> FoundNames:
        self._topology.refresh()
        self._await_recovery(self._topology.shards)
        # The registries have all our locks, even those whose key was evicted. Only a walk
        # through the whole keyspace finds other programs' keys.
        ours = {key for shard in self._topology.shards for key in self._records(shard)}
        keys = set(ours)
        complete = True
        for server in self._topology.by_server():
            foreign, reached_end = self._foreign_keys(server, ours, quick)
            keys |= foreign
            complete &= reached_end
        names = {from_bytes(self._topology.name_in(key)) for key in keys}
        locks = (name for name in names if name and not name.startswith(HISTORY_NAMES))
        return FoundNames(list(filter(wanted, locks)), complete)

    def names_with_waiters(self) -> list[str]:
        return [
            from_bytes(key.removeprefix(shard.prefix))
            for shard in self._topology.shards
            for key, record in self._records(shard).items()
            if count_waiters(record)
        ]

    def report_expiries(self) -> None:
        """Reading a lock drops its expired holders, and reports them."""
        for shard in self._topology.shards:
            records = self._records(shard)
            if not records:
                continue
            now = self._look(shard).now
            overdue = [key for key, record in records.items() if _has_expiry(record, now)]
            self.inspect([from_bytes(key.removeprefix(shard.prefix)) for key in overdue])

    def inspect(self, names: Sequence[str]) -> list[LockInfo]:
        readings = [self._read_on(start) for start in self._read(names)]
        processes = {r.process for one in readings for r in one.records if r.listening}
        shards = {self._topology.shard_for(name) for name in names}
        alive = self._find_listeners(processes, shards)
        return [lock for one in readings if (lock := one.as_lock(self._alias, alive))]

    def any_taken(self, names: Sequence[str]) -> bool:
        if len(names) == 1:
            shard = self._topology.shard_for(names[0])
            taken = try_twice(lambda: self._run(shard, scripts.TAKEN, names))
            if taken is not None:  # else a glance can't tell
                return bool(taken)
        return any(start.is_taken or self._read_on(start).is_taken for start in self._read(names))

    def force_release(self, name: str, holder_id: str) -> bool:
        shard = self._topology.shard_for(name)

        def revoke() -> bool:
            return bool(self._run(shard, scripts.FORCE_UNLOCK, [name], to_bytes(holder_id)))

        try:
            return revoke()
        except Unreachable as error:
            # If only the reply was lost, the second try finds the work done.
            return revoke() or isinstance(error, NoReply)

    def awaited(self, shards: Iterable[Shard]) -> str:
        """Who a roll call in one of these shards waits for. Empty if nobody, or if unknown."""
        texts = (self._look(shard).awaited for shard in shards)
        return protocol.awaited(next(filter(None, texts), b""))

    def _await_recovery(self, shards: Iterable[Shard]) -> None:
        """After a flush, a held lock looks free until its holder has put it back."""
        give_up_at = monotonic() + TIMEOUT
        while shards := [shard for shard in shards if self._look(shard).awaited is not None]:
            if monotonic() > give_up_at:
                return
            time.sleep(0.02)

    def _records(self, shard: Shard) -> dict[bytes, bytes]:
        """The registry's record of each lock, by the lock's key."""

        def request(server: Server) -> dict[bytes, bytes]:
            return {
                field.removeprefix(_LOCK_FIELD): record
                for page, _ in _scan(server, ("HSCAN", shard.prefix), _LOCK_FIELD + b"*")
                for field, record in zip(page[::2], page[1::2], strict=True)
            }

        return self._topology.route(shard, request)

    def _foreign_keys(
        self, server: Server, ours: set[bytes], quick: bool
    ) -> tuple[set[bytes], bool]:
        """The other keys under our prefix, and whether the search reached the end."""
        pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", self._topology.common_prefix) + b"*"
        found: set[bytes] = set()
        for steps, (page, more) in enumerate(_scan(server, ("SCAN",), pattern), 1):
            found.update(key for key in page if key not in ours)
            is_enough = steps >= _QUICK_STEPS or len(found) >= _QUICK_FINDS
            if quick and is_enough and more:
                return found, False
        return found, True

    def _read(self, names: Sequence[str]) -> Iterator[Reading]:
        """The start of each lock, once its holders have been put back."""
        by_shard: dict[Shard, list[str]] = defaultdict(list)
        for name in names:
            by_shard[self._topology.shard_for(name)].append(name)
        may_wait = True
        for shard, some in by_shard.items():
            done = 0
            while done < len(some):
                batch = some[done : done + _BATCH]
                look = self._look(shard, batch)
                if look.awaited is not None and may_wait:
                    self._await_recovery(by_shard)
                    may_wait = False
                    continue
                for name, text in zip(batch, look.texts, strict=False):
                    yield Reading.parse(name, text, look.now)
                done += len(look.texts)

    def _read_on(self, start: Reading) -> Reading:
        """With the rest of a lock that has more tickets than one call takes."""
        if start.complete:
            return start
        shard = self._topology.shard_for(start.name)
        records = {record.id: record for record in start.records}
        page = start
        allowance = 2 * start.size  # a busy queue could be followed for ever
        while not page.complete and allowance > 0:
            seen = [record.id.encode() for record in reversed(page.records)]
            look = self._look(shard, [start.name], seen=seen)
            page = Reading.parse(start.name, look.texts[0], look.now)
            records.update((record.id, record) for record in page.records)
            allowance -= len(page.records)
        return replace(start, records=list(records.values()))

    def _find_listeners(self, processes: set[str], shards: Iterable[Shard]) -> dict[str, bool]:
        """Whether each process has a subscription. Those that can't be told are left out."""
        found: dict[str, bool] = {}
        # A holder learns only at its next renewal that its lock has moved to another server.
        nearest = [self._topology.server_for(shard) for shard in shards]
        for server in dict.fromkeys([*nearest, *self._topology.by_server()]):
            missing = [process for process in processes if process not in found]
            try:
                for batch in batches(missing, _BATCH):
                    channels = [server.channels(self._prefix) + one.encode() for one in batch]
                    counts = server.command("PUBSUB", "NUMSUB", *channels)[1::2]
                    found.update(dict.fromkeys(itertools.compress(batch, counts), True))
            except LockUnavailable:
                return found
        return dict.fromkeys(processes, False) | found

    def _look(self, shard: Shard, names: Sequence[str] = (), seen: Sequence[bytes] = ()) -> _Look:
        now, awaited, *texts = try_twice(lambda: self._run(shard, scripts.INSPECT, names, *seen))
        return _Look(now, awaited, texts)

    def _run(self, shard: Shard, script: Script, names: Sequence[str], *args: bytes) -> Any:
        keys = [shard.prefix, *map(shard.key, names)]

        def request(server: Server) -> Any:
            channels = server.channels(self._prefix)
            with server.borrow() as connection:
                # Records that another server wrote must not be acted on before their roll call.
                identity = connection.identity or run_blocking(identify(connection, monotonic))
                preamble = (b"0 " + identity.name, protocol.context(0, identity, 0, "-", channels))
                return connection.run(script.call(keys, (*preamble, *args)))

        result = self._topology.route(shard, request)
        return protocol.report_expiries(result, shard, self._on_expiry)


def _has_expiry(lock_record: bytes, now: int) -> bool:
    """Whether a holder's lease may have run out. The record is `encode_lock`'s, in records.lua."""
    earliest = int(lock_record.split()[5])
    return earliest < now


def _scan(
    server: Server, command: tuple[Any, ...], pattern: bytes
) -> Iterator[tuple[list[bytes], bool]]:
    """Each page, and whether more follow."""
    cursor = b"0"
    more = True
    while more:
        cursor, page = server.command(*command, cursor, "MATCH", pattern, "COUNT", _SCAN_STEP)
        more = int(cursor) != 0
        yield page, more
