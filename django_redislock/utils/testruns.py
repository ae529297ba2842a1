"""A hook before and after each of a project's tests, so that none finds the locks of another.

Under pytest, our plugin calls it. Django's runner has no such hook, so two public methods of
`SimpleTestCase` are wrapped. That happens only in a process that has locks for tests.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

_callbacks: list[Callable[[], None]] = []


def between_tests(callback: Callable[[], None]) -> None:
    """Callbacks run in the order in which they were first given."""
    _wrap_django_tests()
    if callback not in _callbacks:
        _callbacks.append(callback)


def cancel(callback: Callable[[], None]) -> None:
    _callbacks.remove(callback)


def run_callbacks() -> None:
    for callback in list(_callbacks):
        callback()


@functools.cache
def _wrap_django_tests() -> None:
    from django.test import SimpleTestCase  # a server has no use for django.test

    def run(test: SimpleTestCase, *args: Any, **kwargs: Any) -> Any:
        run_callbacks()  # setUpTestData() may have taken locks
        return original_run(test, *args, **kwargs)

    # The first test to take a lock is inside run() already, so that can't tell of its end.
    def do_cleanups(test: SimpleTestCase) -> Any:
        try:
            return original_cleanups(test)
        finally:
            run_callbacks()

    original_run = SimpleTestCase.run
    original_cleanups = SimpleTestCase.doCleanups
    SimpleTestCase.run = run  # type: ignore[method-assign, assignment]
    SimpleTestCase.doCleanups = do_cleanups  # type: ignore[method-assign, assignment]
