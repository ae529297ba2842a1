"""Context variables that a new thread does not inherit, on any build of Python.

Free-threaded builds start each thread in a copy of its starter's context. A pool's thread would
then stay inside the scope in which it happened to start, whatever job it runs. Contexts that are
passed on purpose, as by `sync_to_async` and `asyncio.to_thread`, must still count.

Python has no public way to tell the two apart, so this module reads `Thread._context`.
"""

from __future__ import annotations

import sys
import threading
from contextvars import ContextVar
from typing import Any

_probe: ContextVar[object] = ContextVar("django_redislock_probe")


def context_variable(name: str) -> ContextVar[Any] | _NotInherited:
    """Its default is None."""
    variable: ContextVar[Any] = ContextVar(name, default=None)
    return _NotInherited(variable) if getattr(sys.flags, "thread_inherit_context", 0) else variable


class _NotInherited:
    def __init__(self, variable: ContextVar[Any]) -> None:
        self._variable = variable

    def set(self, value: object) -> None:
        self._variable.set((threading.current_thread(), value))

    def get(self) -> Any:
        setter, value = self._variable.get() or (None, None)
        if value and setter is not threading.current_thread() and _in_the_threads_own_context():
            self.set(None)
            return None
        return value


def _in_the_threads_own_context() -> bool:
    if (own := getattr(threading.current_thread(), "_context", None)) is None:
        return False
    token = _probe.set(own)
    is_current = own.get(_probe) is own
    _probe.reset(token)
    return is_current
