"""What differs between sync and async callers.

The protocol is written once, as coroutines over a port. The blocking port never
suspends, so `run_blocking` drives them with no event loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from typing import Any, Protocol, TypeVar

from asgiref.sync import sync_to_async

from ..backends.base import BaseBackend
from ..backends.messages import TIMEOUT, NoReply, Outcome, Request
from ..utils import threads
from ..utils.coroutines import run_blocking, settle

__all__ = ["ASYNC", "BLOCKING", "Driver", "Port", "ThreadDriver", "call_on_loop", "run_blocking"]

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

    def can_wake_all(self) -> bool:
        """False if a caller sleeps on another event loop than ours, since that may be blocked."""

    def call(self, function: Callable[..., T], *args: Any) -> Awaitable[T]:
        """Run a short blocking call. It runs to its end even if the caller is cancelled."""

    async def call_in_orm_thread(self, function: Callable[..., T], *args: Any) -> T:
        """Run a call where the caller's database connections live."""


class Driver(Protocol):
    """What runs a keeper."""

    longest_sleep: float

    def alarm(self) -> Alarm: ...

    def once(self, run: Callable[[], Coroutine[Any, Any, None]]) -> Callable[[], None]:
        """Returns a function whose first call starts `run` in the background."""

    def spawn(self, job: Job) -> None: ...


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

    def can_wake_all(self) -> bool:
        return not _sleepers

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    call_in_orm_thread = call


class ThreadDriver:
    # While the keeper wakes this often anyway, a lock that is soon freed never has to wake it.
    longest_sleep = 0.2

    def alarm(self) -> Alarm:
        return _BlockingAlarm()

    def once(self, run: Callable[[], Coroutine[Any, Any, None]]) -> Callable[[], None]:
        return threads.Daemon("keeper", lambda: run_blocking(run())).start

    def spawn(self, job: Job) -> None:
        threads.renew_soon(lambda: run_blocking(job(BLOCKING)))


_sleepers: dict[int, int] = {}  # how many callers sleep on each event loop, by its id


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
        loop, timer = id(self._loop), self._loop.call_later(seconds, settle, self._rung)
        _sleepers[loop] = _sleepers.get(loop, 0) + 1
        try:
            await self._rung
        finally:
            timer.cancel()
            _sleepers[loop] -= 1
            if not _sleepers[loop]:
                del _sleepers[loop]


_Waiting = tuple[Sequence[Request], "asyncio.Future[list[Outcome]]"]


class _Pipeline:
    """One loop's requests for one server. Those that come while others are out go together.

    A crowd's go in several short exchanges at once, so that the loop can work on the replies to one
    while the server works on the next.
    """

    LONGEST = 25  # intents in one exchange, unless a single request has more
    MOST_SENDERS = 4

    def __init__(self, key: Hashable, backend: BaseBackend) -> None:
        self._key = key
        self._backend = backend
        self._waiting: list[_Waiting] = []
        self._senders = 1  # the caller that found no pipeline, and sends its own requests
        _pipelines[key] = weakref.ref(self, functools.partial(_forget_pipeline, key))

    def send(self, requests: Sequence[Request], timeout: float) -> Awaitable[list[Outcome]]:
        backend = self._backend
        return backend.exchange_on_loop(requests, timeout) or _in_thread(
            threads.exchange_soon, lambda: run_blocking(backend.exchange(requests, timeout))
        )

    def send_soon(
        self, requests: Sequence[Request], loop: asyncio.AbstractEventLoop
    ) -> Awaitable[list[Outcome]]:
        self._waiting.append((requests, future := loop.create_future()))
        if self._senders <= min(len(self._waiting) / self.LONGEST, self.MOST_SENDERS - 1):
            self._start_sender(loop)
        return future

    def sender_has_ended(self, loop: asyncio.AbstractEventLoop, goes_on: bool = True) -> None:
        self._senders -= 1
        if self._waiting and goes_on and not loop.is_closed():
            self._start_sender(loop)
        elif not self._senders:
            if (ref := _pipelines.get(self._key)) and ref() is self:
                del _pipelines[self._key]
            if self._waiting:
                _cancel(self._waiting)

    def _start_sender(self, loop: asyncio.AbstractEventLoop) -> None:
        """A task of its own, so that no caller's cancellation stops the others' requests."""
        self._senders += 1
        sender = loop.create_task(self._send_all())
        sender.add_done_callback(lambda task: self.sender_has_ended(loop, not task.cancelled()))

    async def _send_all(self) -> None:
        while batch := self._next_batch():
            try:
                requests = [request for some, _ in batch for request in some]
                outcomes = iter(await self.send(requests, TIMEOUT))
            except BaseException:
                _cancel(batch)
                raise
            for some, future in batch:
                settle(future, [next(outcomes) for _ in some])

    def _next_batch(self) -> list[_Waiting]:
        waiting, count, size = self._waiting, 0, 0
        while count < len(waiting) and size < self.LONGEST:
            for request in waiting[count][0]:
                size += len(request.intents)
            count += 1
        batch, waiting[:count] = waiting[:count], []
        return batch


def _cancel(batch: list[_Waiting]) -> None:
    for requests, future in batch:
        if not future.get_loop().is_closed():
            settle(future, [NoReply("The request was cancelled.")] * len(requests))


# Weak, so that a loop that is closed in mid-exchange leaves nothing here.
# A WeakValueDictionary would raise and catch an error for each request.
_pipelines: dict[Hashable, weakref.ref[_Pipeline]] = {}


def _forget_pipeline(key: Hashable, ref: weakref.ref[_Pipeline]) -> None:
    if _pipelines.get(key) is ref:  # else a later one has taken its place
        del _pipelines[key]


class AsyncPort:
    async def exchange(
        self, backend: BaseBackend, requests: Sequence[Request], timeout: float = TIMEOUT
    ) -> list[Outcome]:
        loop = asyncio.get_running_loop()
        key = (id(loop), backend, backend.server_of(requests[0].shard))
        if (ref := _pipelines.get(key)) and (pipeline := ref()):
            return await pipeline.send_soon(requests, loop)
        pipeline = _Pipeline(key, backend)
        try:
            return await pipeline.send(requests, timeout)
        finally:
            pipeline.sender_has_ended(loop)

    def alarm(self) -> Alarm:
        return _LoopAlarm()

    def can_wake_all(self) -> bool:
        return set(_sleepers) <= {id(asyncio.get_running_loop())}

    def call(self, function: Callable[..., T], *args: Any) -> Awaitable[T]:
        return _in_thread(threads.call_soon, contextvars.copy_context().run, function, *args)

    async def call_in_orm_thread(self, function: Callable[..., T], *args: Any) -> T:
        return await sync_to_async(function)(*args)


BLOCKING: Port = BlockingPort()
ASYNC: Port = AsyncPort()


def call_on_loop(loop: asyncio.AbstractEventLoop, function: Callable[..., Any], *args: Any) -> None:
    if asyncio._get_running_loop() is loop and asyncio.current_task(loop):
        loop.call_soon(function, *args)  # the loop is awake, and waking it takes system calls
    else:
        with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody is waiting
            loop.call_soon_threadsafe(function, *args)


def _in_thread(
    submit: Callable[[Callable[[], None]], None], function: Callable[..., Any], *args: Any
) -> asyncio.Future[Any]:
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def run() -> None:
        try:
            outcome: tuple[Any, Any] = (function(*args), None)
        except BaseException as error:
            outcome = (None, error)
        call_on_loop(loop, settle, future, *outcome)

    submit(run)
    return future
