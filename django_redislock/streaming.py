"""A streaming response does its work after the view returns, so it takes the lease along."""

from __future__ import annotations

import threading
import weakref
from collections.abc import AsyncIterator, Iterator
from typing import Any

from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.core.signals import request_finished
from django.dispatch import receiver
from django.http import StreamingHttpResponse

from . import workers
from .lease import Lease
from .scopes import AsyncScope, Scope

_request_thread = threading.local()


def keep_until_closed(response: StreamingHttpResponse, lease: Lease) -> Lease:
    """Give the lease to the response. Returns a twin, for the view's own scope to end."""
    twin = Lease(0, lease._until_commit, lease._to_end)
    stream_class = _AsyncStream if response.is_async else _SyncStream
    stream = stream_class(response.streaming_content, lease)
    response.streaming_content = stream  # the response will call its close()
    vars(_request_thread).setdefault("streams", weakref.WeakSet()).add(stream)
    return twin


@receiver(request_finished)
def _close_abandoned(sender: Any, **kwargs: Any) -> None:
    """Django never closes a response that middleware replaced, or whose client left."""
    # The test client is left out: it has several responses open on one thread.
    if isinstance(sender, type) and issubclass(sender, WSGIHandler | ASGIHandler):
        for stream in list(vars(_request_thread).pop("streams", ())):
            stream.close()


class _Stream:
    def __init__(self, chunks: Any, lease: Lease) -> None:
        self._chunks = chunks
        self._lease = lease
        self._complete = False
        self._if_dropped = weakref.finalize(self, _end_on_worker, lease)
        self._if_dropped.atexit = False

    def close(self) -> None:
        if self._if_dropped.detach():
            self._lease._end(self._complete)


def _end_on_worker(lease: Lease) -> None:
    # The collector may run on any thread, the event loop's included.
    workers.calls.submit(lease._end, False, False)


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
