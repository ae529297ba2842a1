"""Following whether a fenced transaction can still write, without asking the database.

Passing the fence is a write. A read-only transaction needs no fence, but PostgreSQL lets one
become read-only after it has written. Then it must pass the fence just before.
"""

from __future__ import annotations

import re

from .statements import may_write

_SWITCH = re.compile(r"\bREAD\s+ONLY\b|transaction_read_only", re.IGNORECASE)
_NO_QUERY = re.compile(r"\s*(SET|SHOW|SAVEPOINT|RELEASE)\b[^;]*;?\s*$", re.IGNORECASE)


class ReadOnlyWatch:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._has_queried = False
        self._has_written = False
        self._has_switched = False  # to read-only

    @property
    def is_possible(self) -> bool:
        """If so, the database has to be asked."""
        return self._has_switched or not self._has_written

    def is_last_chance(self, sql: object) -> bool:
        """Whether the fence must be passed before this statement. Any query may have written."""
        return self._has_queried and bool(_SWITCH.search(str(sql)))

    def note(self, sql: object) -> None:
        text = str(sql)
        self._has_switched = self._has_switched or bool(_SWITCH.search(text))
        self._has_queried = self._has_queried or not _NO_QUERY.match(text)
        self._has_written = self._has_written or may_write(sql)
