"""A streaming response does its work after the view returns, so it takes the lease along."""

from __future__ import annotations

import threading
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.core.signals import request_finished, request_started
from django.dispatch import receiver
from django.http import StreamingHttpResponse

from ..leases.async_scope import AsyncScope
from ..leases.endings import abandon, end_here
from ..leases.lease import Lease, state_of
from ..leases.scope import Scope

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
        _this_thread.requests = requests = requests_of_this_thread() or Requests()
        requests.running += 1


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
    response: StreamingHttpResponse, scope: Scope, requests: Requests | None
) -> None:
    """Give the lease to the response, and let the view's own scope re-enter it."""
    lease, state = scope.lease, scope.state
    if not (lease and state and state.running):  # released, so as to stream without it
        return
    stream_class = _AsyncStream if response.is_async else _SyncStream
    stream = stream_class(response.streaming_content, lease)
    scope.state = state.reenter()
    response.streaming_content = stream  # the response will call its close()
    if requests:
        requests.streams.add(stream)


def _abandon(streams: Iterable[_Stream]) -> None:
    for stream in streams:
        stream.abandon()


class _Stream:
    def __init__(self, chunks: Any, lease: Lease) -> None:
        self._chunks = chunks
        self._lease = lease
        self._state = state_of(lease)
        self._stops_on_loss = self._state.options.on_lost == "raise"
        self._complete = False
        self.abandon = weakref.finalize(self, abandon, self._state)  # runs at most once
        self.abandon.atexit = False

    def close(self) -> None:
        if self.abandon.detach():
            end_here(self._state, self._complete)


class _SyncStream(_Stream, Iterator[bytes]):
    def __next__(self) -> bytes:
        self._check()
        scope = Scope()
        scope.state = self._state
        try:
            scope.open(self._lease)
            return next(self._chunks)  # type: ignore[no-any-return]
        except StopIteration:
            self._check()
            self._complete = True
            raise
        finally:
            scope.state = None
            scope.close()

    def _check(self) -> None:
        if self._stops_on_loss:
            self._lease.check()


class _AsyncStream(_Stream, AsyncIterator[bytes]):
    _interrupted: AsyncScope | None = None

    async def __anext__(self) -> bytes:
        await self._check()
        scope = AsyncScope()
        scope.state = self._state
        scope.open(self._lease)
        try:
            chunk: bytes = await anext(self._chunks)
        except BaseException as error:
            cancelled_by_us = scope.stop_watching(error)
            scope.step_out()  # ORM work may go on, until close() runs on its thread
            self._interrupted = scope
            if cancelled_by_us or isinstance(error, StopAsyncIteration):
                await self._check()
                self._complete = True
            raise
        scope.stop_watching(None)
        scope.state = None
        scope.close()
        return chunk

    def close(self) -> None:
        if scope := self._interrupted:
            scope.state = None
            scope.close()
        super().close()

    async def _check(self) -> None:
        if self._stops_on_loss:
            await self._lease.acheck()
