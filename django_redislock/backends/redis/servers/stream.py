"""Sending on a connected socket, and waiting for what comes back, in a thread or an event loop."""

from __future__ import annotations

import asyncio
import socket
import ssl
from typing import Any

import redis

from ....utils.coroutines import settle
from . import resp

_CHUNK = 65536
_NOTHING_YET = (BlockingIOError, ssl.SSLWantReadError)

# Having an event loop watch a socket costs more than the rest of a request. A near server
# answers within a few of the loop's turns, and so does any if the loop is busy.
_LOOKS = 4
_WATCHES_AFTER_A_MISS = 10


class Stream:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._timeout = sock.gettimeout()
        self._watches_due = 0
        self._pushed = b""  # to a subscription, and not yet handed on

    def send(self, data: bytes) -> None:
        self._socket.sendall(data)

    async def call(self, request: bytes, count: int, timeout: float, on_loop: bool) -> list[Any]:
        """Send, and return so many replies. Unless `on_loop`, this blocks and never suspends."""
        self._block_for(0 if on_loop else timeout)
        self._socket.sendall(request)
        data = await self._receive_on_loop(timeout) if on_loop else self._receive()
        while True:
            try:
                return resp.parse(data, count)[0]
            except resp.Incomplete:
                # On a loop too it tries first, since TLS may have decrypted the rest already.
                data += self._receive() or await self._receive_on_loop(timeout)

    def listen(self, seconds: float) -> Any:
        """A subscription's next message or reply, or None after so long."""
        self._block_for(seconds)
        while True:
            if self._pushed:
                try:
                    reply, self._pushed = resp.parse_pushed(self._pushed)
                    return reply
                except resp.Incomplete:
                    pass
            try:
                if not (more := self._receive()):
                    return None
            except TimeoutError:
                return None
            self._pushed += more

    def _block_for(self, seconds: float) -> None:
        if seconds != self._timeout:
            self._socket.settimeout(seconds)
            self._timeout = seconds

    def _receive(self) -> bytes:
        """Empty if the socket may not block, and has nothing yet."""
        try:
            if data := self._socket.recv(_CHUNK):
                return data
        except _NOTHING_YET:
            return b""
        raise redis.ConnectionError("Connection closed by server.")

    async def _receive_on_loop(self, seconds: float) -> bytes:
        for _ in range(0 if self._watches_due else _LOOKS):
            await asyncio.sleep(0)
            if data := self._receive():
                return data
        self._watches_due = (self._watches_due or _WATCHES_AFTER_A_MISS) - 1
        while True:
            await _readable(self._socket.fileno(), seconds)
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
