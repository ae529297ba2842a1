"""SQLite can't commit while the rows of an `INSERT ... RETURNING` are unread."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any


def read_ahead(context: dict[str, Any], result: Any) -> Any:
    """Fetch the rows of the statement that has just run, and leave them for its caller."""
    wrapper = context["cursor"]
    if context["connection"].vendor != "sqlite" or not wrapper.description:
        return result
    wrapper.cursor = _ReadAhead(wrapper, wrapper.cursor)
    return wrapper.cursor


class _ReadAhead:
    """Stands in for a cursor until its next statement."""

    def __init__(self, wrapper: Any, cursor: Any) -> None:
        self._wrapper = wrapper
        self._cursor = cursor
        self._rows: Iterator[Any] = iter(cursor.fetchall())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("execute"):
            self._wrapper.cursor = self._cursor
        return getattr(self._cursor, name)

    def __iter__(self) -> Iterator[Any]:
        return self._rows

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        return list(itertools.islice(self._rows, size or self._cursor.arraysize))

    def fetchall(self) -> list[Any]:
        return list(self._rows)
