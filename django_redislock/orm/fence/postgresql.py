"""Our table on PostgreSQL, where three things about the caller's session can get in the way.

- Under SERIALIZABLE, a search takes a predicate lock on a whole page or table, so holders of
  different locks would fail each other's transactions. `ON CONFLICT` finds a row without one.
  Statements that must search run at READ COMMITTED, in a transaction of their own.
- In a read-only transaction, a refused write would end the transaction. So we ask first.
- A holder may change `search_path`. So the table is named with its schema.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ...utils.batches import batches
from .table import BATCH, NO_HOLDER, TABLE, Entry, FenceTable, Key, NoTable, ReadOnly

_IDLE = 0  # libpq's status for a session that is in no transaction

# The table on the search path. If there is none, the oldest: that of the shared schema.
_LOCATE = """
    SELECT current_setting('transaction_read_only'), (pg_identify_object(
        'pg_class'::regclass,
        COALESCE(
            to_regclass(%s)::oid,
            (SELECT min(oid) FROM pg_class WHERE relname = %s AND relkind = 'r')
        ),
        0
    )).identity
"""


class PostgresTable(FenceTable):
    def __init__(self, cursor: Any, name: str = TABLE) -> None:
        super().__init__(cursor, name)
        # Each knows only half: the driver puts BEGIN off, and a program may send its own.
        idle = cursor.db.connection.info.transaction_status == _IDLE
        self._alone = idle and cursor.db.redislock_guard.between_transactions
        self._settings: dict[str, str] = {}

    def locate(self) -> None:
        self.execute(_LOCATE, [TABLE, TABLE])
        read_only, name = self.cursor.fetchone()
        self._settings["transaction_read_only"] = read_only
        if not name:
            raise NoTable
        self.name = name.replace("%", "%%")

    def check_writable(self) -> None:
        if self._setting("transaction_read_only") == "on":
            raise ReadOnly("The transaction is read-only.")

    @contextlib.contextmanager
    def harmless_errors(self) -> Iterator[None]:
        if self._alone:
            yield
            return
        self.cursor.execute("SAVEPOINT redislock")
        try:
            yield
        except Exception:
            self.cursor.execute("ROLLBACK TO redislock")
            self.cursor.execute("RELEASE redislock")
            raise
        self.cursor.execute("RELEASE redislock")

    def lock(self, keys: Sequence[Key]) -> dict[str, Entry]:
        """A row that was missing comes into being as a `min_hold` that is long over."""
        found = {}
        for batch in batches(keys, BATCH):
            into, values = self._into(batch, Entry(NO_HOLDER, 0))
            self.execute(
                f"INSERT {into} ON CONFLICT (id) DO UPDATE SET fence = {TABLE}.fence "
                "RETURNING id, holder, fence",
                values,
            )
            found.update({id_: Entry(*entry) for id_, *entry in self.cursor.fetchall()})
        return found

    def lock_if_held(self, keys: Sequence[Key], holder: str) -> bool:
        return all(entry.holder == holder for entry in self.lock(keys).values())

    def delete(self, keys: Sequence[Key], holder: str) -> None:
        """Where that could fail the caller's transaction, the rows are left for the sweep."""
        could_fail_it = not self._alone and (
            self._setting("transaction_read_only") == "on"
            or self._setting("transaction_isolation") == "serializable"
        )
        if not could_fail_it:
            super().delete(keys, holder)

    def execute(self, sql: str, params: Sequence[object]) -> int:
        if not self._alone:
            return super().execute(sql, params)
        # The server's default level may be SERIALIZABLE. Statements that are sent together
        # share a transaction and a round trip, but can have no parameters.
        statement = self.cursor.db.ops.compose_sql(sql, params)
        with _unprepared(self.cursor.db.connection):
            self.cursor.execute(f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {statement}")
        if self.cursor.statusmessage == "SET":  # psycopg 3 starts at the first result
            self.cursor.nextset()
        return int(self.cursor.rowcount)

    def _put(self, keys: Sequence[Key], entry: Entry, replace_if: str, params: list[Any]) -> bool:
        written = 0
        for batch in batches(keys, BATCH):
            into, values = self._into(batch, entry)
            written += self.execute(
                f"INSERT {into} ON CONFLICT (id) DO UPDATE "
                f"SET holder = excluded.holder, fence = excluded.fence WHERE {replace_if}",
                [*values, *params],
            )
        return written == len(keys)

    def _setting(self, name: str) -> str:
        if name not in self._settings:
            self.execute(f"SHOW {name}", [])
            (self._settings[name],) = self.cursor.fetchone()
        return self._settings[name]


@contextlib.contextmanager
def _unprepared(driver_connection: Any) -> Iterator[None]:
    """A project may have psycopg 3 prepare its statements, which it can't do for two at once."""
    threshold = getattr(driver_connection, "prepare_threshold", None)
    if threshold is None:
        yield
        return
    driver_connection.prepare_threshold = None
    try:
        yield
    finally:
        driver_connection.prepare_threshold = threshold
