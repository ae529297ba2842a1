"""Telling whether work that began in an async scope may still be running.

Such work, be it a task or a `sync_to_async` call, has a copy of the scope's context. Python can't
list those copies. So a tracer puts an object into the context that nothing else refers to. Once
the scope has taken it out again, that object lives only if a copy does.
"""

from __future__ import annotations

import weakref
from contextvars import ContextVar

_innermost: ContextVar[_Dye | None] = ContextVar("django_redislock_tracer", default=None)


class _Dye:
    __slots__ = ("__weakref__", "outer")
    outer: _Dye | None


class Tracer:
    __slots__ = ("_dye",)

    def __init__(self) -> None:
        self._dye: _Dye | None = _Dye()

    def put_in(self) -> None:
        if dye := self._dye:
            dye.outer = _innermost.get()
            _innermost.set(dye)

    def take_out(self) -> None:
        dye = self._dye
        if dye and dye is _innermost.get():
            _innermost.set(dye.outer)
            dye.outer = None  # or tasks that start each other would make an endless chain

    def finds_work(self) -> bool:
        """Ask once, after the last `take_out()`."""
        if not self._dye:
            return True
        dye = weakref.ref(self._dye)
        self._dye = None
        return dye() is not None
