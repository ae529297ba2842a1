"""Empty locks for each test, and the `redislock` fixture. pytest finds this by itself."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType

import pytest

from .utils import testruns


@pytest.fixture(autouse=True)
def _redislock_between_tests() -> Iterator[None]:
    testruns.run_callbacks()
    yield
    testruns.run_callbacks()


@pytest.fixture
def redislock() -> Iterator[ModuleType]:
    """Empty locks that need no server, with `held_elsewhere` and `lose_lease`."""
    from . import testing

    with testing.fake_locks():
        yield testing
