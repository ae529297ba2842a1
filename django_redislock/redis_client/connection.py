"""One connection to Redis, for a thread or an event loop, with its failures in our terms.

This is the only module that reads a redis-py connection's private `_sock`. redis-py opens
the connection, with all its options. We then use the socket itself, as an event loop must,
and there is no public way to it.
"""

from __future__ import annotations

import socket
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import redis
from redis.exceptions import NoScriptError

from ..contract.messages import TIMEOUT
from ..exceptions import LockUnavailable
from ..utils.coroutines import run_blocking
from . import errors, resp
from .script import Command, by_sha
from .stream import Stream
from .wire import Identity

_FAILURES = (redis.RedisError, OSError)


class Connection:
    def __init__(self, raw: Any, address: str) -> None:
        """`raw` is redis-py's connection, not yet open."""
        self.address = address
        self.identity: Identity | None = None
        self.timeout: float = raw.socket_timeout  # no reply is awaited for longer
        self.is_open = False
        self.suits_a_loop = False
        self.on_loop = False  # an event loop waits for the replies, and not the thread
        self._raw = raw
        self._stream: Stream | None = None
        self._unread = 0  # replies that nobody wants
        self._awaits_replies = False  # it stays so if a call is cancelled or interrupted
        self._posted: set[bytes] = set()  # scripts that the server is known to have

    def open(self) -> None:
        try:
            self._raw.connect()
            if isinstance(self._raw._sock, socket.socket):  # fakeredis has none
                self._stream = Stream(self._raw._sock)
        except Exception as error:  # a credential provider may raise anything
            self._raw.disconnect()
            raise errors.sort(error, self.address) from error
        self.is_open = True
        if self._stream:
            self.suits_a_loop = sys.platform != "win32"  # whose default loop can't watch a socket
            # Left to itself, a socket that is collected closes its number, whoever has that now.
            weakref.finalize(self, _disconnect, self._raw, self._stream).atexit = False

    def close(self) -> None:
        self.is_open = False
        _disconnect(self._raw, self._stream)

    @property
    def survives_interruption(self) -> bool:
        """Whether the next call can find its own replies, after whatever was cut short."""
        return self.is_open and self._stream is not None and not self._stream.is_sending

    def run(self, command: Command, timeout: float = TIMEOUT) -> Any:
        [result] = run_blocking(self.call([command], timeout))
        if isinstance(result, LockUnavailable):
            raise result
        return result

    def post(self, command: Command) -> None:
        """Call a script, and leave its reply for the next call to skip."""
        if command[1] not in self._posted:  # nobody would hear that the server lacks it
            self._posted.add(command[1])
            command = _with_source(command)
        was_interrupted = self._awaits_replies
        self._awaits_replies = True  # until its reply is counted
        try:
            self.send([command])
        except _FAILURES as error:
            raise errors.sort(error, self.address, command) from error
        self._unread += 1
        self._awaits_replies = was_interrupted

    def send(self, commands: Sequence[Command]) -> None:
        if self._stream:
            self._stream.send(resp.pack(commands))
        else:
            self._raw.send_packed_command([resp.pack(commands)], check_health=False)

    def listen(self, seconds: float) -> Any:
        """On a subscribed connection: the next message or reply, or None after so long."""
        if self._stream:
            return self._stream.listen(seconds)
        return self._raw.read_response() if self._raw.can_read(seconds) else None

    async def call(self, commands: Sequence[Command], timeout: float) -> list[Any]:
        was_interrupted = self._awaits_replies
        self._awaits_replies = True
        unread = 0 if was_interrupted else self._unread
        count = unread + len(commands)
        if timeout > self.timeout:
            timeout = self.timeout
        try:
            if self._stream:
                results = await self._stream.call(
                    resp.pack(commands), count, timeout, self.on_loop, was_interrupted
                )
            else:
                results = self._call_without_socket(commands, count)
        except _FAILURES as error:
            raise errors.sort(error, self.address, commands[0]) from error
        if self._unread:
            del results[:unread]
            self._unread = 0
        self._awaits_replies = False
        for result in results:
            if isinstance(result, Exception):
                results = await self._resend_unknown_scripts(commands, results, timeout)
                return list(map(self._in_our_terms, commands, results))
        return results

    def _call_without_socket(self, commands: Sequence[Command], count: int) -> list[Any]:
        self.send(commands)
        results = []
        for _ in range(count):
            try:
                results.append(self._raw.read_response())
            except redis.ResponseError as error:
                results.append(error)
        return results

    async def _resend_unknown_scripts(
        self, commands: Sequence[Command], results: list[Any], timeout: float
    ) -> list[Any]:
        """EVAL runs a script and puts it in the server's cache. WAIT and ASKING are sent again."""
        unknown = [isinstance(result, NoScriptError) for result in results]
        if not any(unknown):
            return results
        self._posted.clear()
        again: dict[int, Command] = {}
        loaded = set()
        for index, command in enumerate(commands):
            if unknown[index] and command[1] not in loaded:
                loaded.add(command[1])
                again[index] = _with_source(command)
            elif unknown[index] or command[0] != b"EVALSHA":
                again[index] = command
        later = dict(zip(again, await self.call([*again.values()], timeout), strict=True))
        return [later.get(index, result) for index, result in enumerate(results)]

    def _in_our_terms(self, command: Command, result: Any) -> Any:
        """An error is returned if it is about one command, and raised if about the connection."""
        if not isinstance(result, redis.RedisError):
            return result
        error = errors.sort(result, self.address, command)
        if isinstance(error, errors.Demoted) or isinstance(result, redis.ConnectionError):
            raise error
        return error


def _with_source(command: Command) -> Command:
    return (b"EVAL", by_sha[command[1]].source, *command[2:])


def _disconnect(raw: Any, stream: Stream | None) -> None:
    if stream:
        stream.detach_if_closed()
    raw.disconnect()
