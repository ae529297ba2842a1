"""A streaming response does its work after the view returns, so it takes the lease along."""

from __future__ import annotations

import threading
import weakref
from collections.abc import AsyncIterator, Iterator
from typing import Any

from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.core.signals import request_finished, request_started
from django.dispatch import receiver
from django.http import StreamingHttpResponse

from . import workers
from .lease import Lease
from .scopes import AsyncScope, Scope

_this_thread = threading.local()


class Request:
    """Lives as long as a server's request, to end the streams that Django doesn't close.

    Django never closes a response that middleware replaced. Under ASGI it doesn't even
    report the end of a request whose sending failed, but the request's thread then ends.
    """

    def __init__(self) -> None:
        self.streams: list[_Stream] = []


def current_request() -> Request | None:
    """Call it on the thread that runs the request's sync code."""
    return getattr(_this_thread, "request", None)


@receiver(request_started)
def _begin_request(sender: Any, **kwargs: Any) -> None:
    if _is_server(sender):
        _this_thread.request = Request()


@receiver(request_finished)
def _end_request(sender: Any, **kwargs: Any) -> None:
    if _is_server(sender) and (request := vars(_this_thread).pop("request", None)):
        for stream in request.streams:
            stream.close()


def _is_server(handler: Any) -> bool:
    # The test client is left out: it has several responses open on one thread.
    return isinstance(handler, type) and issubclass(handler, WSGIHandler | ASGIHandler)


def keep_until_closed(
    response: StreamingHttpResponse, lease: Lease, request: Request | None
) -> Lease:
    """Give the lease to the response. Returns a twin, for the view's own scope to end."""
    if not lease._to_end:  # the view has released it, so as to stream without it
        return lease
    twin = Lease(0, lease._until_commit, lease._to_end)
    stream_class = _AsyncStream if response.is_async else _SyncStream
    stream = stream_class(response.streaming_content, lease)
    response.streaming_content = stream  # the response will call its close()
    if request:
        request.streams.append(stream)
    weakref.finalize(request or stream, _end_on_worker, lease).atexit = False
    return twin


def _end_on_worker(lease: Lease) -> None:
    # The collector may run on any thread, the event loop's included.
    if lease._to_end:
        workers.calls.submit(lease._end, False, False)


class _Stream:
    def __init__(self, chunks: Any, lease: Lease) -> None:
        self._chunks = chunks
        self._lease = lease
        self._complete = False

    def close(self) -> None:
        self._lease._end(self._complete)


class _SyncStream(_Stream, Iterator[bytes]):
    def __next__(self) -> bytes:
        self._lease.check()
        scope = Scope(self._lease)
        try:
            return next(self._chunks)  # type: ignore[no-any-return]
        except StopIteration:
            self._lease.check()
            self._complete = True
            raise
        finally:
            scope.close()


class _AsyncStream(_Stream, AsyncIterator[bytes]):
    async def __anext__(self) -> bytes:
        self._lease.check()
        scope = AsyncScope(self._lease)
        try:
            chunk: bytes = await anext(self._chunks)
        except BaseException as error:
            if scope.stop_watching(error) or isinstance(error, StopAsyncIteration):
                self._lease.check()
                self._complete = True
            raise
        scope.stop_watching(None)
        return chunk
