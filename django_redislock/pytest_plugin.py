"""The `redislock` fixture. pytest finds it when the package is installed."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType

import pytest


@pytest.fixture
def redislock() -> Iterator[ModuleType]:
    """Empty locks that need no server, with `held_elsewhere` and `lose_lease`."""
    from . import testing

    with testing.fake_locks():
        yield testing
