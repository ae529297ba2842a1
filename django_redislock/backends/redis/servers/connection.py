"""One connection to Redis, for a thread or an event loop, with its failures in our terms.

This is the only module that reads a redis-py connection's private `_sock`. redis-py opens
the connection, with all its options. We then use the socket itself, as an event loop must,
and there is no public way to it.
"""

from __future__ import annotations

import re
import socket
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import redis
from redis import exceptions as redis_errors

from ....exceptions import LockUnavailable
from ....utils.coroutines import run_blocking
from ....utils.text import printable
from ...messages import TIMEOUT, Down, Moving, NoReply, Unreachable
from . import resp
from .script import Command, by_sha
from .stream import Stream

if TYPE_CHECKING:
    from .identity import Identity

_DEMOTION = re.compile("-READONLY |^UNBLOCKED ")
_ONE_SLOT = (
    ". This server spreads keys over slots, and a lock's keys must share one. "
    'Put braces into the prefix, as in REDISLOCK = {"default": {"KEY_PREFIX": "{lock}:"}}. '
    "If it is a Cluster whose nodes have addresses of their own, set CONNECTION_FACTORY in OPTIONS "
    "to 'django_redislock.cluster.ClusterConnectionFactory' instead."
)


class Demoted(Unreachable):
    """The server is a replica, so the primary is somewhere else."""


class Asked(Moving):
    """The keys have reached the node at this address, before their slot has."""

    address = ""


class Wire(Protocol):
    identity: Identity | None  # of the server at the other end, once it has been asked

    async def call(self, commands: Sequence[Command], timeout: float) -> list[Any]:
        """Each command's result, or the `LockUnavailable` that says why it was refused."""


class Asking:
    """A wire to a Cluster node that is importing the slot."""

    def __init__(self, wire: Wire) -> None:
        self.identity = wire.identity
        self._wire = wire

    async def call(self, commands: Sequence[Command], timeout: float) -> list[Any]:
        asking = [one for command in commands for one in ((b"ASKING",), command)]
        return (await self._wire.call(asking, timeout))[1::2]


class Connection:
    def __init__(self, raw: Any, address: str) -> None:
        """`raw` is redis-py's connection."""
        self.raw = raw
        self.identity: Identity | None = None
        self.on_loop = False  # an event loop waits for the replies, and not the thread
        self.address = address
        self._unread = 0  # replies that nobody wants
        self._posted: set[bytes] = set()  # scripts that the server is known to have
        try:
            raw.connect()
        except (redis.RedisError, OSError) as error:
            raw.disconnect()
            raise self.explain(error, sent=False) from error
        # A fake connection has no socket, and Windows' default loop can't watch one.
        self._stream = Stream(raw._sock) if isinstance(raw._sock, socket.socket) else None
        self.suits_a_loop = self._stream is not None and sys.platform != "win32"
        self._longest_wait: float = raw.socket_timeout

    def close(self) -> None:
        self.raw.disconnect()

    def command(self, *parts: bytes | str | int) -> Any:
        return self.run(
            tuple(part if type(part) is bytes else str(part).encode() for part in parts)
        )

    def run(self, command: Command) -> Any:
        [result] = run_blocking(self.call([command], TIMEOUT))
        if isinstance(result, LockUnavailable):
            raise result
        return result

    def post(self, command: Command) -> None:
        """Call a script, and leave its reply for the next call to skip."""
        if command[1] not in self._posted:  # nobody would hear that the server lacks it
            self._posted.add(command[1])
            command = _with_source(command)
        try:
            self.send([command])
        except (redis.RedisError, OSError) as error:
            raise self.explain(error, sent=True) from error
        self._unread += 1

    def send(self, commands: Sequence[Command]) -> None:
        if self._stream:
            self._stream.send(resp.pack(commands))
        else:
            self.raw.send_packed_command([resp.pack(commands)], check_health=False)

    def listen(self, seconds: float) -> Any:
        """On a subscribed connection: the next message or reply, or None after so long."""
        if self._stream:
            return self._stream.listen(seconds)
        return self.raw.read_response(push_request=True) if self.raw.can_read(seconds) else None

    async def call(self, commands: Sequence[Command], timeout: float) -> list[Any]:
        count = self._unread + len(commands)
        if timeout > self._longest_wait:
            timeout = self._longest_wait
        try:
            if self._stream:
                request = resp.pack(commands)
                results = await self._stream.call(request, count, timeout, self.on_loop)
            else:
                results = self._call_without_socket(commands, count)
            if self._unread:
                results, self._unread = results[self._unread :], 0
            for result in results:
                if isinstance(result, Exception):
                    return await self._settle_refusals(commands, results, timeout)
        except (redis.RedisError, OSError) as error:
            raise self.explain(error, sent=True) from error
        return results

    def _call_without_socket(self, commands: Sequence[Command], count: int) -> list[Any]:
        self.send(commands)
        results = []
        for _ in range(count):
            try:
                results.append(self.raw.read_response())
            except redis.ResponseError as error:
                results.append(error)
        return results

    async def _settle_refusals(
        self, commands: Sequence[Command], results: list[Any], timeout: float
    ) -> list[Any]:
        for result in results:
            if isinstance(result, redis.ConnectionError):  # such as that it is loading its data
                raise result
        unknown = [isinstance(result, redis_errors.NoScriptError) for result in results]
        if any(unknown):
            # EVAL also puts a script back in the server's cache. WAIT and ASKING go along.
            again: dict[int, Command] = {}
            loaded = set()
            self._posted.clear()
            for index, command in enumerate(commands):
                if unknown[index] and command[1] not in loaded:
                    loaded.add(command[1])
                    again[index] = _with_source(command)
                elif unknown[index] or command[0] != b"EVALSHA":
                    again[index] = command
            for index, result in zip(
                again, await self.call([*again.values()], timeout), strict=True
            ):
                results[index] = result
        return [
            self._refusal(result, command) if isinstance(result, redis.RedisError) else result
            for result, command in zip(results, commands, strict=True)
        ]

    def _refusal(self, error: Exception, command: Command) -> LockUnavailable:
        reason = printable(str(error))
        refusal: LockUnavailable
        # Redis 6.2 wraps a script's error, and a change of roles interrupts WAIT.
        if isinstance(error, redis_errors.ReadOnlyError) or _DEMOTION.search(reason):
            raise Demoted(f"Redis at {self.address} is not a working primary: {reason}") from error
        if isinstance(error, redis_errors.ClusterDownError):
            refusal = Unreachable(f"Redis at {self.address} is not a working primary: {reason}")
        elif isinstance(error, redis_errors.MovedError | redis_errors.TryAgainError):
            refusal = Moving(f"Redis at {self.address} is moving the lock's slot: {reason}")
        elif isinstance(error, redis_errors.AskError):
            refusal = Asked(f"Redis at {self.address} is moving the lock's slot: {reason}")
            refusal.address = f"{error.host}:{error.port}"
        else:
            scripts = (
                one for one in by_sha.values() if command[1:2] in [(one.sha,), (one.source,)]
            )
            what = next((script.command_behind(reason) for script in scripts), None)
            hint = _ONE_SLOT if "same slot" in reason else ""
            refusal = LockUnavailable(
                f"Redis at {self.address} refused {what or command[0].decode()}: {reason}{hint}"
            )
        refusal.__cause__ = error
        return refusal

    def explain(self, error: Exception, sent: bool) -> LockUnavailable:
        """A failure of the connection itself."""
        reason = printable(str(error))
        if isinstance(error, redis.ResponseError | redis.AuthenticationError):
            return LockUnavailable(f"Redis at {self.address} refused: {reason}")
        text = f"Redis at {self.address} can't be reached: {reason}"
        nobody_there = isinstance(error.__context__, ConnectionRefusedError | FileNotFoundError)
        if isinstance(error, redis.BusyLoadingError) or (nobody_there and not sent):
            down = Down(text)
            down.address = self.address
            return down
        return NoReply(text) if sent else Unreachable(text)


def _with_source(command: Command) -> Command:
    return (b"EVAL", by_sha[command[1]].source, *command[2:])
