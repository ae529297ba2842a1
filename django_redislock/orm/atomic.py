"""Running code of ours around the end of each `atomic` block.

A lock that a transaction keeps must outlast all that follows the commit: Django's `on_commit`
hooks, and what other apps do after `Atomic.__exit__`, which they wrap on the class. That is when
django-cachalot invalidates its cache. Django has no signal for it, so we wrap that method too,
and do so last.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from django.apps import apps
from django.db.transaction import Atomic

# It gets the block, the method that it stands for, and that method's arguments.
AroundExit = Callable[[Any, Callable[..., None], tuple[Any, ...]], None]

_around: AroundExit | None = None
_outermost: object = None


def wrap_exit(around: AroundExit) -> None:
    global _around
    _around = around
    _wrap()
    if apps.apps_ready and not apps.ready:
        wrap_again_once_all_apps_are_ready()


def wrap_again_once_all_apps_are_ready() -> None:
    *_, last = apps.get_app_configs()
    ready = last.ready

    def ready_and_wrap() -> None:
        ready()
        _wrap()

    last.ready = ready_and_wrap  # type: ignore[method-assign]
    _wrap()  # in case that app's ready() is running now


def _wrap() -> None:
    global _outermost
    if (inner := Atomic.__exit__) is _outermost:
        return

    @functools.wraps(inner)
    def __exit__(block: Atomic, *error: Any) -> None:
        if _around and __exit__ is _outermost:
            _around(block, inner, error)
        else:
            inner(block, *error)

    _outermost = Atomic.__exit__ = __exit__  # type: ignore[method-assign]
