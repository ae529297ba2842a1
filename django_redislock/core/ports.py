"""What differs between sync and async callers.

The protocol is written once, as coroutines over a port. The blocking port never
suspends, so `run_blocking` drives them with no event loop.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import os
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Protocol, TypeVar

from asgiref.sync import sync_to_async

from ..backends.base import BaseBackend
from ..contract.messages import TIMEOUT, Outcome, Request
from ..utils import threads
from ..utils.coroutines import call_on_loop, in_thread, run_blocking, settle
from . import pipeline

__all__ = ["ASYNC", "BLOCKING", "Driver", "Port", "ThreadDriver", "run_blocking"]

T = TypeVar("T")
Job = Callable[["Port"], Coroutine[Any, Any, None]]


class Alarm(Protocol):
    def ring(self) -> None:
        """From any thread. It never blocks, and is kept if nobody waits yet."""

    async def wait(self, seconds: float) -> None: ...


class Port(Protocol):
    def exchange(
        self, backend: BaseBackend, requests: Sequence[Request], timeout: float = TIMEOUT
    ) -> Awaitable[list[Outcome]]: ...

    def alarm(self) -> Alarm: ...

    def call(self, function: Callable[..., T], *args: Any) -> Awaitable[T]:
        """Run a short blocking call. It runs to its end even if the caller is cancelled."""

    async def call_in_orm_thread(self, function: Callable[..., T], *args: Any) -> T:
        """Run a call where the caller's database connections live."""


class Driver(Protocol):
    """What runs a keeper."""

    longest_sleep: float

    def alarm(self) -> Alarm: ...

    def once(self, run: Callable[[], Coroutine[Any, Any, None]]) -> Callable[[], None]:
        """Returns a function whose first call starts `run` in the background.

        That raises `LockUnavailable`, unless both `run` and `spawn` have what they need.
        """

    def spawn(self, job: Job) -> None: ...

    def draw_id(self) -> str:
        """One that no other process draws, even if it is a copy of this one."""


class _BlockingAlarm:
    def __init__(self) -> None:
        self._alarm = threads.ThreadAlarm()
        self.ring = self._alarm.ring

    async def wait(self, seconds: float) -> None:
        self._alarm.wait(seconds)


class BlockingPort:
    def exchange(
        self, backend: BaseBackend, requests: Sequence[Request], timeout: float = TIMEOUT
    ) -> Awaitable[list[Outcome]]:
        return backend.exchange(requests, timeout)

    def alarm(self) -> Alarm:
        return _BlockingAlarm()

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    call_in_orm_thread = call


class ThreadDriver:
    # While the keeper wakes this often anyway, a lock that is soon freed never has to wake it.
    longest_sleep = 0.2

    def alarm(self) -> Alarm:
        return _BlockingAlarm()

    def once(self, run: Callable[[], Coroutine[Any, Any, None]]) -> Callable[[], None]:
        keeper = threads.Daemon("keeper", lambda: run_blocking(run()))

        def start() -> None:
            if not keeper.is_started:
                threads.secure_renewals()
                keeper.start()

        return start

    def spawn(self, job: Job) -> None:
        threads.renew_soon(lambda: run_blocking(job(BLOCKING)))

    def draw_id(self) -> str:
        # From the system each time: a snapshot of this process would copy a counter or a seed.
        return os.urandom(8).hex()


class _LoopAlarm:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._rung: asyncio.Future[None] = self._loop.create_future()
        # Weak, or the keeper would keep a closed loop's task alive, and in line for ever.
        self.ring = functools.partial(self._ring, weakref.ref(self._rung))

    @staticmethod
    def _ring(find_future: Callable[[], asyncio.Future[None] | None]) -> None:
        if rung := find_future():
            call_on_loop(rung.get_loop(), settle, rung)

    async def wait(self, seconds: float) -> None:
        timer = self._loop.call_later(seconds, settle, self._rung)
        try:
            await self._rung
        finally:
            timer.cancel()


class AsyncPort:
    def exchange(
        self, backend: BaseBackend, requests: Sequence[Request], timeout: float = TIMEOUT
    ) -> Awaitable[list[Outcome]]:
        return pipeline.exchange(backend, requests, timeout)

    def alarm(self) -> Alarm:
        return _LoopAlarm()

    def call(self, function: Callable[..., T], *args: Any) -> Awaitable[T]:
        return in_thread(threads.call_soon, contextvars.copy_context().run, function, *args)

    async def call_in_orm_thread(self, function: Callable[..., T], *args: Any) -> T:
        return await sync_to_async(function)(*args)


BLOCKING: Port = BlockingPort()
ASYNC: Port = AsyncPort()
