"""The SQL for our table, which has a row for each fenced holder and each remembered `min_hold`.

A fence is also the lock server's time in microseconds. So a `min_hold` is a row with no holder
and a fence in the future, and the hosts' clocks play no part.

The SQL is written out: that keeps it from model signals and query caches, and lets it run
in the middle of a commit.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from django.db import DatabaseError

from ...conf import Config
from ...utils.batches import batches

TABLE = "django_redislock_fence"
NO_HOLDER = ""
BATCH = 150  # rows in a statement, within the 999 parameters of any SQLite

_MYSQL_NO_TABLE = 1146
_MYSQL_READ_ONLY = 1792
_OLD = "(holder = '' AND fence < %s OR fence < %s)"


class Key(NamedTuple):
    """The columns that say which lock a row is for."""

    id: str  # short enough for any index, and distinct under any collation
    name: str  # in ASCII, as not every database can store every text
    alias: str

    @classmethod
    def of(cls, name: str, config: Config) -> Key:
        digest = hashlib.sha256(_as_ascii(config.key_prefix + name).encode()).hexdigest()
        return cls(digest, _as_ascii(name), config.alias)

    @property
    def lock_name(self) -> str:
        return unquote(self.name, errors="surrogatepass")


class Entry(NamedTuple):
    holder: str
    fence: int

    def outranks(self, ours: Entry) -> bool:
        """Whether it is a later holder's, or a `min_hold` that is not over."""
        return self != ours and self.fence >= ours.fence


class NoTable(DatabaseError):
    def __init__(self) -> None:
        super().__init__(f"There is no table {TABLE}. Run `manage.py migrate`.")


class ReadOnly(DatabaseError):
    """The transaction can't write. Nothing was changed, and it can go on."""


class FenceTable:
    """On SQLite and MySQL. Callers give keys in sorted order, so that they don't deadlock."""

    def __init__(self, cursor: Any, name: str = TABLE) -> None:
        self.cursor = cursor
        self.name = name

    def locate(self) -> None:
        """Set `name` to one that stays valid, whatever is done to the session."""

    def check_writable(self) -> None:
        """Raise `ReadOnly`, on a database where a refused write would end the transaction."""

    @contextlib.contextmanager
    def harmless_errors(self) -> Iterator[None]:
        """An error in this block leaves the caller's transaction as it was."""
        yield

    def read(self, keys: Sequence[Key], suffix: str = "") -> dict[str, Entry]:
        """Returns the rows that exist, by id."""
        found = {}
        for batch in batches(keys, BATCH):
            self.execute(
                f"SELECT id, holder, fence FROM {self.name} WHERE {_among(batch)}{suffix}",
                _ids(batch),
            )
            found.update({id_: Entry(*entry) for id_, *entry in self.cursor.fetchall()})
        return found

    def lock(self, keys: Sequence[Key]) -> dict[str, Entry]:
        """Like `read`, but it sees the latest rows under any isolation level."""
        has_row_locks = self.cursor.db.features.has_select_for_update
        return self.read(keys, suffix=" FOR UPDATE" if has_row_locks else "")

    def lock_if_held(self, keys: Sequence[Key], holder: str) -> bool:
        """If it has them all, no later holder can have any before this transaction ends."""
        return self._change(f"UPDATE {self.name} SET fence = fence", keys, holder) == len(keys)

    def take(self, keys: Sequence[Key], ours: Entry, own_rest: int) -> dict[str, Entry]:
        """Replace the rows of earlier holders, and a `min_hold` that this grant has stored.

        Returns the rows, if one of them could not be had.
        """
        replace_if = f"({TABLE}.fence < %s OR {TABLE}.holder = '' AND {TABLE}.fence = %s)"
        while not self._put(keys, ours, replace_if, [ours.fence, own_rest]):
            found = self.lock(keys)
            if any(entry.outranks(ours) for entry in found.values()):
                return found
            keys = [key for key in keys if found.get(key.id) != ours]
            if not keys:
                break
        return {}

    def rest(self, keys: Sequence[Key], ours: Entry, until: int) -> None:
        """Store a `min_hold`, but not over a longer one or over a holder who is not earlier."""
        self._put(
            keys,
            Entry(NO_HOLDER, until),
            f"({TABLE}.holder = %s OR {TABLE}.fence < %s "
            f"OR {TABLE}.holder = '' AND {TABLE}.fence < %s)",
            [*ours, until],
        )

    def delete(self, keys: Sequence[Key], holder: str) -> None:
        self._change(f"DELETE FROM {self.name}", keys, holder)

    def delete_rest(self, key: Key) -> None:
        self._change(f"DELETE FROM {self.name}", [key], NO_HOLDER)

    def find_old(self, alias: str, now: int, held_since: int) -> list[tuple[Key, str]]:
        """The rows, with their holders, of a `min_hold` that is over or a lock held very long."""
        query = f"SELECT id, name, holder FROM {self.name} WHERE alias = %s AND {_OLD}"
        if self.cursor.db.features.has_select_for_update_skip_locked:
            query += " FOR UPDATE SKIP LOCKED"
        self.execute(query, [alias, now, held_since])
        return [(Key(id_, name, alias), holder) for id_, name, holder in self.cursor.fetchall()]

    def delete_old(self, keys: Sequence[Key], now: int, held_since: int) -> None:
        for batch in batches(keys, BATCH):
            self.execute(
                f"DELETE FROM {self.name} WHERE {_OLD} AND {_among(batch)}",
                [now, held_since, *_ids(batch)],
            )

    def execute(self, sql: str, params: Sequence[object]) -> int:
        """Returns the number of rows that it matched."""
        try:
            self.cursor.execute(sql, params)
        except DatabaseError as error:
            if _MYSQL_NO_TABLE in error.args or "no such table" in str(error):
                raise NoTable from error
            if _MYSQL_READ_ONLY in error.args:
                raise ReadOnly(*error.args) from error
            raise
        return int(self.cursor.rowcount)

    def _put(self, keys: Sequence[Key], entry: Entry, replace_if: str, params: list[Any]) -> bool:
        """Insert rows, or replace those that meet a condition. True only if all are written."""
        inserted = 0
        for batch in batches(keys, BATCH):
            into, values = self._into(batch, entry)
            if self.cursor.db.vendor == "mysql":
                inserted += self.execute(f"INSERT IGNORE {into}", values)
            else:
                inserted += self.execute(f"INSERT {into} ON CONFLICT DO NOTHING", values)
        if inserted == len(keys):
            return True
        for batch in batches(keys, BATCH):
            self.execute(
                f"UPDATE {self.name} SET holder = %s, fence = %s "
                f"WHERE {replace_if} AND {_among(batch)}",
                [*entry, *params, *_ids(batch)],
            )
        return False

    def _into(self, keys: Sequence[Key], entry: Entry) -> tuple[str, list[object]]:
        rows = ", ".join(["(%s, %s, %s, %s, %s)"] * len(keys))
        values: list[object] = [value for key in keys for value in (*key, *entry)]
        return f"INTO {self.name} (id, name, alias, holder, fence) VALUES {rows}", values

    def _change(self, statement: str, keys: Sequence[Key], holder: str) -> int:
        return sum(
            self.execute(
                f"{statement} WHERE holder = %s AND {_among(batch)}", [holder, *_ids(batch)]
            )
            for batch in batches(keys, BATCH)
        )


def _among(keys: Sequence[Key]) -> str:
    return f"id IN ({', '.join(['%s'] * len(keys))})"


def _ids(keys: Sequence[Key]) -> list[str]:
    return [key.id for key in keys]


def _as_ascii(name: str) -> str:
    return quote(name, safe=":/", errors="surrogatepass")
