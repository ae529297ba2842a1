"""A streaming response does its work after the view returns, so it takes the lease along."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.core.signals import request_finished, request_started
from django.dispatch import receiver
from django.http import StreamingHttpResponse

from ..leases.outcome import ending_of, has_succeeded
from ..leases.steps import Steps
from ..orm.transaction import FAILED

_this_thread = threading.local()


class Requests:
    """The requests that a server's thread is running: one, except in async tests and the like.

    They end the streams that Django doesn't close, such as one that middleware replaced.
    """

    def __init__(self) -> None:
        self.running = 0
        self.streams: weakref.WeakSet[_Stream] = weakref.WeakSet()
        # Django doesn't report the end of an ASGI request that fails, but its thread ends.
        weakref.finalize(self, _abandon, self.streams).atexit = False


def requests_of_this_thread() -> Requests | None:
    return getattr(_this_thread, "requests", None)


@receiver(request_started)
def _begin_request(sender: Any, **kwargs: Any) -> None:
    if _is_server(sender):
        requests = requests_of_this_thread() or Requests()
        requests.running += 1
        _this_thread.requests = requests


@receiver(request_finished)
def _end_request(sender: Any, **kwargs: Any) -> None:
    if _is_server(sender) and (requests := requests_of_this_thread()):
        requests.running -= 1
        if not requests.running:
            del _this_thread.requests
            for stream in list(requests.streams):
                stream.close()


def _is_server(handler: Any) -> bool:
    # The test client is left out: a response that a test never reads never finishes.
    return isinstance(handler, type) and issubclass(handler, WSGIHandler | ASGIHandler)


def keep_until_closed(
    response: StreamingHttpResponse, steps: Steps, requests: Requests | None
) -> None:
    stream_class = _AsyncStream if response.is_async else _SyncStream
    stream = stream_class(response, steps)
    response.streaming_content = stream  # the response will call its close()
    if requests:
        requests.streams.add(stream)


def _abandon(streams: Iterable[_Stream]) -> None:
    for stream in streams:
        stream.steps.abandon()


class _Stream:
    def __init__(self, response: Any, steps: Steps) -> None:
        self.steps = steps
        self._chunks: Any = response.streaming_content
        self._ending_if_complete = ending_of(result=response)
        self._is_complete = False
        # A generator's `finally` blocks are its last step. Django has no public way to its close().
        self._closers: list[Callable[[], None]] = response._resource_closers[:]
        response._resource_closers.clear()

    def close(self) -> None:
        try:
            while self._closers:
                with contextlib.suppress(Exception):  # as Django does
                    self.steps.run(self._closers.pop(0))
        finally:
            self.steps.end(self._ending_if_complete if self._is_complete else FAILED)

    def _note_end(self, error: BaseException) -> bool:
        """Returns whether the work is complete, so that a loss is worth raising."""
        is_read = isinstance(error, StopIteration | StopAsyncIteration)
        self._is_complete = is_read or has_succeeded(error)
        return self._is_complete


class _SyncStream(_Stream, Iterator[bytes]):
    def __next__(self) -> bytes:
        self.steps.check()
        try:
            chunk: bytes = self.steps.run(next, self._chunks)
        except BaseException as error:
            if self._note_end(error):
                self.steps.check()
            raise
        return chunk


class _AsyncStream(_Stream, AsyncIterator[bytes]):
    async def __anext__(self) -> bytes:
        await self.steps.acheck()
        try:
            chunk: bytes = await self.steps.arun(anext(self._chunks))
        except BaseException as error:
            if self._note_end(error):
                await self.steps.acheck()
            raise
        return chunk
