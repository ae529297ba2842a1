"""The SQL. It is written by hand, as the ORM would cost more than the statements do."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote_to_bytes

from ...contract.messages import Intent, NoReply
from ...utils.text import from_bytes, to_bytes
from .rules import SECOND, Lock, Row, first_ticket, lease_of

T = TypeVar("T")

TABLE = "django_redislock_lockrow"
EVENTS = "django_redislock_eventrow"
TALLIES = "django_redislock_tallyrow"

_COLUMNS = "id, name, version, tickets, fence, expires, holder"
_BATCH = 500  # rows in one statement
# An idle row has the name's last fence, so fences rise even if the clock steps back this far.
_IDLE_ROWS_LAST = 600 * SECOND


class Result(NamedTuple):
    rows: Sequence[Sequence[Any]]
    changed: int  # how many rows


class Conflict(NoReply):
    """The database turned a statement down in favour of another's. It had no effect."""


Execute = Callable[[str, Sequence[object]], Result]


class Table:
    """One job's access to the table, in SQL that every database has."""

    now: str  # the time, in microseconds since 1970
    # Clauses for the end of a write, where a statement can choose whether it waits for the disk.
    durably = lazily = ""
    on_conflict, new_value, greatest = "ON CONFLICT (id) DO UPDATE SET", "excluded.{}", "GREATEST"

    def __init__(self, execute: Execute, prefix: str) -> None:
        self.execute = execute
        self._prefix = prefix
        self._versions: dict[str, int] = {}  # of the rows that were read, and 0 for no row

    def read(self, names: Collection[str]) -> Iterator[Lock]:
        for batch in map(dict, batches([(self._id(name), name) for name in names])):
            rows = self.execute(
                f"SELECT clock.now, id, version, tickets, fence, expires "
                f"FROM (SELECT {self.now} AS now) AS clock "
                f"LEFT JOIN {TABLE} ON id IN ({placeholders(batch)})",
                list(batch),
            ).rows
            found = {id_: fields for _, id_, *fields in rows}
            for id_, name in batch.items():
                self._versions[name], *fields = found.get(id_, [0])
                yield Lock(name, rows[0][0], Row(*fields))

    def write(self, locks: Sequence[Lock]) -> list[Lock]:
        """Returns those that nobody else had written since they were read."""
        written = []
        for lock in locks:
            identity, row = _identity(self._prefix + lock.name), lock.as_row()
            if version := self._versions[lock.name]:
                sql = (
                    f"UPDATE {TABLE} SET version = %s, tickets = %s, fence = %s, "
                    "expires = %s, holder = %s WHERE id = %s AND version = %s"
                )
                values = [_new_version(), *row, identity[0], version]
            else:
                values = [*identity, _new_version(), *row]
                sql = f"INSERT INTO {TABLE} ({_COLUMNS}) VALUES ({placeholders(values)})"
            with contextlib.suppress(Conflict):
                if self.execute(sql, values).changed:
                    written.append(lock)
        return written

    def take_if_empty(self, intent: Intent) -> int:
        """A short cut for a free lock. Returns the fence, or 0 to leave it to the rules."""
        return 0

    def free_if_alone(self, intent: Intent) -> bool:
        """A short cut for a holder with nobody behind it."""
        sql = (
            f"UPDATE {TABLE} SET version = %s, tickets = '', holder = '', "
            f"expires = {self.now} WHERE id = %s AND holder = %s {self.lazily}"
        )
        return self.execute(sql, [_new_version(), self._id(intent.name), intent.id]).changed > 0

    def names(self) -> list[str]:
        """Those that may be taken."""
        sql = f"SELECT name FROM {TABLE} WHERE tickets <> '' AND expires >= {self.now}"
        return [name for [key] in self.execute(sql, []).rows if (name := self._name(key))]

    def sweep(self) -> list[Lock]:
        """Delete some idle rows, and return them. Those with another prefix have no name."""
        idle = f"expires < {self.now} - {_IDLE_ROWS_LAST}"
        columns = f"id, name, {self.now}, tickets, fence, expires"
        rows = self.execute(f"SELECT {columns} FROM {TABLE} WHERE {idle} LIMIT {_BATCH}", []).rows
        if ids := [row[0] for row in rows]:
            self.execute(f"DELETE FROM {TABLE} WHERE {idle} AND id IN ({placeholders(ids)})", ids)
        return [Lock(self._name(key), now, Row(*fields)) for _, key, now, *fields in rows]

    def _name(self, stored: str) -> str:
        key = from_bytes(unquote_to_bytes(stored))
        return key.removeprefix(self._prefix) if key.startswith(self._prefix) else ""

    def _id(self, name: str) -> str:
        return _identity(self._prefix + name)[0]

    def _upsert_first_ticket(self, intent: Intent) -> Result:
        identity, ticket = _identity(self._prefix + intent.name), first_ticket(intent)
        return self.execute(
            f"INSERT INTO {TABLE} AS old ({_COLUMNS}) "
            f"VALUES (%s, %s, %s, %s, {self.now}, {self.now} + %s, %s) "
            "ON CONFLICT (id) DO UPDATE SET version = excluded.version, "
            f"tickets = excluded.tickets, fence = {self.greatest}(old.fence + 1, excluded.fence), "
            "expires = excluded.expires, holder = excluded.holder "
            f"WHERE old.tickets = '' {self.durably}",
            [*identity, _new_version(), ticket, lease_of(intent), intent.id],
        )


class MySQLTable(Table):
    now = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
    on_conflict, new_value = "ON DUPLICATE KEY UPDATE", "VALUES({})"


class SQLiteTable(Table):
    now = "(CAST(ROUND((julianday('now') - 2440587.5) * 86400000) AS INTEGER) * 1000)"
    greatest = "MAX"

    def take_if_empty(self, intent: Intent) -> int:
        # With RETURNING, the file would stay locked until this thread had the GIL again.
        if not self._upsert_first_ticket(intent).changed:
            return 0
        sql = f"SELECT fence FROM {TABLE} WHERE id = %s AND holder = %s"
        rows = self.execute(sql, [self._id(intent.name), intent.id]).rows
        return rows[0][0] if rows else 0


class PostgreSQLTable(Table):
    now = "(EXTRACT(EPOCH FROM statement_timestamp()) * 1000000)::bigint"
    # Each sets this for its own commit only, so that nothing stays behind in a pooler's session.
    lazily = "RETURNING id, fence, set_config('synchronous_commit', 'off', true)"
    durably = (
        "RETURNING id, fence, set_config('synchronous_commit', "
        "COALESCE(NULLIF(current_setting('synchronous_commit'), 'off'), 'on'), true)"
    )

    def take_if_empty(self, intent: Intent) -> int:
        rows = self._upsert_first_ticket(intent).rows
        return rows[0][1] if rows else 0

    def write(self, locks: Sequence[Lock]) -> list[Lock]:
        """All in one commit, and in one order, so that two writers don't deadlock."""
        # Each row carries the version that was read, plus one: if that row has been swept, the
        # new one must not have its version.
        rows = sorted(
            (
                *_identity(self._prefix + lock.name),
                (self._versions[lock.name] or _new_version()) + 1,
                *lock.as_row(),
            )
            for lock in locks
        )
        commit = self.durably if any(lock.promised for lock in locks) else self.lazily
        try:
            result = self.execute(
                f"INSERT INTO {TABLE} AS old ({_COLUMNS}) "
                f"VALUES {', '.join(f'({placeholders(row)})' for row in rows)} "
                "ON CONFLICT (id) DO UPDATE SET version = %s, "
                "tickets = excluded.tickets, fence = excluded.fence, expires = excluded.expires, "
                f"holder = excluded.holder WHERE old.version = excluded.version - 1 {commit}",
                [*(value for row in rows for value in row), _new_version()],
            )
        except Conflict:
            return []
        written = {row[0] for row in result.rows}
        return [lock for lock in locks if self._id(lock.name) in written]


@functools.lru_cache(maxsize=512)
def _identity(key: str) -> tuple[str, str]:
    """A row's id and name. Databases limit the length of a key, and may ignore its case."""
    raw = to_bytes(key)
    return hashlib.sha256(raw).hexdigest(), quote(raw, safe=":/")


def _new_version() -> int:
    """Random, as a counter would repeat itself after a sweep, or a crash that undoes a write."""
    return int.from_bytes(os.urandom(7), "big") + 1


def batches(rows: Sequence[T]) -> Iterator[Sequence[T]]:
    return (rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH))


def placeholders(values: Collection[object]) -> str:
    return ", ".join(["%s"] * len(values))
