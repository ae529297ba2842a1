"""An event loop's exchanges with a backend, which its tasks share."""

from __future__ import annotations

import asyncio
import functools
import weakref
from collections.abc import Awaitable, Hashable, Sequence

from ..backends.base import BaseBackend
from ..contract.messages import TIMEOUT, NoReply, Outcome, Request
from ..utils import threads
from ..utils.coroutines import in_thread, run_blocking, settle

_Waiting = tuple[Sequence[Request], "asyncio.Future[list[Outcome]]"]


async def exchange(
    backend: BaseBackend, requests: Sequence[Request], timeout: float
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
        if on_loop := backend.exchange_on_loop(requests, timeout):
            return on_loop
        return self._send_from_a_thread(requests, timeout)

    async def _send_from_a_thread(
        self, requests: Sequence[Request], timeout: float
    ) -> list[Outcome]:
        def exchange() -> list[Outcome]:
            return run_blocking(self._backend.exchange(requests, timeout))

        try:
            outcomes: list[Outcome] = await in_thread(threads.exchange_soon, exchange)
        except threads.NoThread as error:
            outcomes = [error] * len(requests)
        return outcomes

    def send_soon(
        self, requests: Sequence[Request], loop: asyncio.AbstractEventLoop
    ) -> Awaitable[list[Outcome]]:
        future = loop.create_future()
        self._waiting.append((requests, future))
        all_have_a_full_batch = len(self._waiting) >= self._senders * self.LONGEST
        if all_have_a_full_batch and self._senders < self.MOST_SENDERS:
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
        sender.add_done_callback(
            lambda task: self.sender_has_ended(loop, goes_on=not task.cancelled())
        )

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
        waiting = self._waiting
        count = 0
        size = 0
        while count < len(waiting) and size < self.LONGEST:
            for request in waiting[count][0]:
                size += len(request.intents)
            count += 1
        batch = waiting[:count]
        del waiting[:count]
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
