"""A request gets a second try, since the first may meet a connection that was closed as unused."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from .messages import Unreachable

T = TypeVar("T")

TRIES = 2  # for the core, which sleeps or gives up only after so many


def try_twice(request: Callable[[], T], unless: tuple[type[Unreachable], ...] = ()) -> T:
    """The request must be safe to repeat. A failure of a kind in `unless` is final."""
    try:
        return request()
    except unless:
        raise
    except Unreachable:
        return request()
