"""Database calls that fail at once where they would wait for someone's transaction."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from django.db import connections, transaction

# For each setting of a connection: how to read it, how to set it, and its value while beat works.
_LIMITS = {
    # Seconds. MySQL's least is 1, and in a strict mode it refuses 0.
    "mysql": [
        ("SELECT @@innodb_lock_wait_timeout", "SET innodb_lock_wait_timeout = %d", 1),
        ("SELECT @@lock_wait_timeout", "SET lock_wait_timeout = %d", 1),
    ],
    # Milliseconds. SQLite has one lock for everything, which each commit holds for a moment.
    "sqlite": [("PRAGMA busy_timeout", "PRAGMA busy_timeout = %d", 20)],
}


@contextlib.contextmanager
def without_waiting(alias: str, *, longest_pause: int = 1) -> Iterator[None]:
    """On PostgreSQL, a beat that freezes in here loses its locks after `longest_pause` seconds."""
    connection = connections[alias]
    with contextlib.ExitStack() as stack:
        if not connection.settings_dict["AUTOCOMMIT"]:
            connection.commit()
            connection.set_autocommit(True)
            stack.callback(connection.set_autocommit, False)
        if connection.vendor == "postgresql":
            # Only for a transaction, as a pooler may give this connection to the application next.
            stack.enter_context(transaction.atomic(using=alias))
            _execute(
                connection,
                "SELECT set_config('lock_timeout', '1ms', true), "
                f"set_config('idle_in_transaction_session_timeout', '{longest_pause}s', true)",
            )
        for read, write, value in _LIMITS.get(connection.vendor, ()):
            stack.callback(_execute, connection, write % _execute(connection, read))
            _execute(connection, write % value)
        yield


def update(rows: Any, **fields: Any) -> bool:
    """Change a single row, so that beat can be part of no deadlock. False if none matched."""
    rows = rows.select_for_update()  # which also picks the database that takes writes
    with without_waiting(rows.db):
        if connections[rows.db].vendor in ("mysql", "oracle"):  # they'd wait a second, or for ever
            with transaction.atomic(using=rows.db):
                list(rows.select_for_update(nowait=True).values_list("pk"))
        return bool(rows.update(**fields))


def _execute(connection: Any, sql: str) -> Any:
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone() if cursor.description else None
