"""Sending on a connected socket, and waiting for what comes back, in a thread or an event loop.

Other code can close a socket's descriptor behind its back. Celery's embedded beat, like many a
daemon, closes all that it inherits, and the objects that owned them close the same numbers again
when they are collected. By then a number may be ours, and it next goes to another connection,
perhaps to another database of the same Redis. So a stream checks that the descriptor is still its
socket's before it writes to it, before it believes what it read, and before it closes it.

It knows its socket by a mark: a send timeout of many days, different for each. That option does
nothing else here, since Python keeps its own timeouts. Reading it takes half the time of `fstat`,
and gives no other thread the interpreter.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import os
import socket
import ssl
import struct
import threading
from typing import Any

import redis

from ..utils.coroutines import settle
from ..utils.threads import Mutex
from . import resp

_CHUNK = 65536
_NOTHING_YET = (BlockingIOError, ssl.SSLWantReadError)
_CLOSED_BY_OTHERS = "Other code in this process has closed the socket's descriptor."

# Having an event loop watch a socket costs more than the rest of a request. A near server
# answers within a few of the loop's turns, so the socket is first polled once in each. Where
# that finds nothing, the next few requests go straight to watching.
_POLLS = 4
_WATCHES_AFTER_A_MISS = 10

_MARK_OPTION = (socket.SOL_SOCKET, socket.SO_SNDTIMEO)
_TIMEVAL = struct.Struct("qq")
_serials = itertools.count()


class Stream:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._descriptor = sock.fileno()
        seconds = 1_000_000 + next(_serials) % 1_000_000
        with contextlib.suppress(OSError):  # a system that refuses can still lock, unchecked
            sock.setsockopt(*_MARK_OPTION, _TIMEVAL.pack(seconds, 0))
        self._read_mark = functools.partial(sock.getsockopt, *_MARK_OPTION, _TIMEVAL.size)
        self._mark = self._read_mark()
        self._timeout = sock.gettimeout()
        self._watches_due = 0
        self._pushed = b""  # to a subscription, and not yet handed on
        self.is_sending = False  # it stays so if half a request may have gone out
        # One thread may send while another listens, and TLS can't do both at once.
        self._mutex = Mutex(threading.RLock())

    def detach_if_closed(self) -> None:
        """After this, closing the socket closes nothing of anybody else's."""
        with contextlib.suppress(OSError):  # the descriptor is closed, or is no socket any more
            if self._read_mark() == self._mark:
                return
        self._socket.detach()

    def send(self, data: bytes) -> None:
        with self._mutex:
            self._prepare(self._timeout)
            self.is_sending = True
            self._socket.sendall(data)
            self.is_sending = False

    async def call(
        self, request: bytes, count: int, timeout: float, on_loop: bool, resync: bool = False
    ) -> list[Any]:
        """Send, and return so many replies. Unless `on_loop`, this blocks and never suspends.

        With `resync`, whatever is left of earlier replies is skipped, however much that is.
        """
        self._prepare(0 if on_loop else timeout)
        echo = b""
        if resync:
            nonce = os.urandom(8).hex().encode()
            request = resp.pack([(b"PING", nonce)]) + request
            echo = nonce + b"\r\n"
        self.is_sending = True
        self._socket.sendall(request)
        self.is_sending = False
        data = await self._receive_on_loop(timeout) if on_loop else self._receive()
        while True:
            try:
                return resp.parse(data.partition(echo)[2] if echo else data, count)[0]
            except resp.Incomplete:
                # A loop reads before it watches, since TLS may have decrypted the rest already.
                data += self._receive() or await self._receive_on_loop(timeout)

    def listen(self, seconds: float) -> Any:
        """A subscription's next message or reply, or None after so long."""
        self._prepare(seconds)
        while True:
            if self._pushed:
                try:
                    reply, self._pushed = resp.parse_pushed(self._pushed)
                    return reply
                except resp.Incomplete:
                    pass
            try:
                self._wait_for_bytes()
                with self._mutex:
                    more = self._receive()
                if not more:
                    return None
            except (TimeoutError, BlockingIOError):
                return None
            self._pushed += more

    def _wait_for_bytes(self) -> None:
        """It takes none, since the descriptor can pass to another during this long wait."""
        sock = self._socket
        below_tls: Any = super(ssl.SSLSocket, sock) if isinstance(sock, ssl.SSLSocket) else sock
        below_tls.recv(1, socket.MSG_PEEK)
        if self._read_mark() != self._mark:
            raise redis.ConnectionError(_CLOSED_BY_OTHERS)

    def _prepare(self, seconds: float | None) -> None:
        """For calls that block so long at most."""
        if self._read_mark() != self._mark:
            raise redis.ConnectionError(_CLOSED_BY_OTHERS)
        if seconds != self._timeout:
            self._socket.settimeout(seconds)
            self._timeout = seconds

    def _receive(self) -> bytes:
        """Empty if the socket may not block, and has nothing yet."""
        try:
            data = self._socket.recv(_CHUNK)
        except _NOTHING_YET:
            return b""
        if self._read_mark() != self._mark:
            raise redis.ConnectionError(_CLOSED_BY_OTHERS)
        if not data:
            raise redis.ConnectionError("Connection closed by server.")
        return data

    async def _receive_on_loop(self, seconds: float) -> bytes:
        for _ in range(0 if self._watches_due else _POLLS):
            await asyncio.sleep(0)
            if data := self._receive():
                return data
        self._watches_due = (self._watches_due or _WATCHES_AFTER_A_MISS) - 1
        while True:
            await _readable(self._descriptor, seconds)
            if data := self._receive():
                return data


async def _readable(descriptor: int, seconds: float) -> None:
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[bool] = loop.create_future()
    loop.add_reader(descriptor, settle, ready, True)
    timer = loop.call_later(seconds, settle, ready, False)
    try:
        if not await ready:
            raise TimeoutError(f"no reply in {seconds:.2f} s")
    finally:
        timer.cancel()
        loop.remove_reader(descriptor)
