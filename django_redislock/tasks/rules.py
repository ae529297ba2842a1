"""What `@unique` has said about a function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..decorators.call import Key, LockedFunction
from ..leases.options import Options

# Decorators between ours and the task's pass it on with `functools.wraps`.
ATTRIBUTE = "redislock_unique"


class Rules(LockedFunction):
    def __init__(
        self,
        function: Callable[..., Any],
        key: Key,
        options: Options,
        delay: float,
        max_delay: float | None,
        expires: float,
    ) -> None:
        super().__init__(function, key, options)
        self.has_callable_key = callable(key)
        self.delay, self.max_delay, self.expires = delay, max_delay, expires


def rules_of(function: Callable[..., object]) -> Rules | None:
    return getattr(function, ATTRIBUTE, None)
