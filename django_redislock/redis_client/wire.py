"""A connection as the code without sockets sees it, and which server is at its other end."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..contract.messages import TIMEOUT
from .errors import unless_refused
from .script import Command

REPLICATION = (b"INFO", b"replication")
GREETING = ((b"INFO", b"server"), REPLICATION)


@dataclass(frozen=True)
class Identity:
    """One run of a server process. Times are by our monotonic clock, and never too early."""

    run_id: str  # empty if the server won't say
    primary_since: float
    started: float = math.inf
    started_ms: int = 0  # by its own clock; 0 if it may have older records from another primary
    promoted: bool = False  # it has been a replica

    @functools.cached_property
    def name(self) -> bytes:
        return self.run_id.encode() or b"?"


class Wire(Protocol):
    identity: Identity | None  # of the server at the other end, once it has been asked

    async def call(self, commands: Sequence[Command], timeout: float) -> list[Any]:
        """Each command's result, or the `LockUnavailable` that says why it has none."""

    async def look_up(self) -> bool:
        """Search for the primary as a new process would, and say whether it is this server.

        False means that it can't be told. Raises `Demoted` if another server is found.
        """


class Asking:
    """A wire to a Cluster node that is importing the slot, where each command needs ASKING."""

    def __init__(self, wire: Wire) -> None:
        self.identity = wire.identity
        self._wire = wire

    async def call(self, commands: Sequence[Command], timeout: float) -> list[Any]:
        asking = [one for command in commands for one in ((b"ASKING",), command)]
        return (await self._wire.call(asking, timeout))[1::2]

    async def look_up(self) -> bool:
        return await self._wire.look_up()


async def identify(wire: Wire, clock: Callable[[], float]) -> Identity:
    server, replication = await wire.call(GREETING, TIMEOUT)
    return read_greeting(server, replication, clock())


def read_greeting(server_info: object, replication_info: object, now: float) -> Identity:
    server = parse_info(server_info)
    replication = parse_info(replication_info)
    if not ("run_id" in server and "uptime_in_seconds" in server):
        return Identity(run_id="", primary_since=now)
    # The uptime is a difference of two whole seconds, so this is the least that it can mean.
    server_now = int(server.get("server_time_usec", 0)) / 1e6
    age = max(int(server["uptime_in_seconds"]) - 1 + server_now % 1, 0)
    # A replica that has been promoted doesn't say when, so it may have been just now.
    promoted = (
        replication.get("second_repl_offset", "-1") != "-1" or replication.get("role") == "slave"
    )
    return Identity(
        run_id=server["run_id"],
        primary_since=now if promoted else now - age,
        started=now - age,
        started_ms=0 if promoted else max(int((server_now - age) * 1e3), 0),
        promoted=promoted,
    )


def parse_info(result: object) -> dict[str, str]:
    """Empty if the server doesn't allow INFO. An error that may pass is raised."""
    text = (unless_refused(result) or b"").decode(errors="replace")
    return dict(line.split(":", 1) for line in text.splitlines() if ":" in line)
