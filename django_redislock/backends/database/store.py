"""Where an alias's table is: on a server, in a file, or for some tests in memory."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from django.core.exceptions import SynchronousOnlyOperation
from django.db import connections

from ...conf import Config
from ...contract.messages import TIMEOUT
from ...contract.tries import try_twice
from ...exceptions import LockMisconfigured
from .dialects import MySQLTable, PostgreSQLTable, SQLiteTable
from .servers import Server
from .sql import Access
from .sqlite import MEMORY, File, path_beside
from .table import Table

T = TypeVar("T")

_TABLES: dict[str, type[Table]] = {
    "postgresql": PostgreSQLTable,
    "mysql": MySQLTable,
    "sqlite": SQLiteTable,
}
_OPERATORS_TIMEOUT = 3.0


class Store:
    def __init__(
        self, config: Config, on_test_run: Callable[[], None], on_hint: Callable[[str], None]
    ) -> None:
        where = f"REDISLOCK[{config.alias!r}]"
        alias = config.database
        if config.location:
            raise LockMisconfigured(f"{where}: LOCATION is for Redis. Use DATABASE, with an alias.")
        if alias not in connections:
            raise LockMisconfigured(f"{where} uses the database {alias!r}, which DATABASES lacks.")
        # It is never connected. Its settings are the project's, which a test runner changes.
        self._database: Any = connections.create_connection(alias)
        if self._database.vendor not in _TABLES:
            raise LockMisconfigured(
                f"{where} uses the database {alias!r}, whose ENGINE is "
                f"{self._database.settings_dict['ENGINE']!r}. Locks need PostgreSQL, MySQL, "
                "MariaDB or SQLite."
            )
        self._prefix = config.key_prefix
        self._on_test_run = on_test_run
        self._on_hint = on_hint
        self._opened: dict[str, Server | File] = {}  # "real", and "test" once tests have begun

    def run(self, job: Callable[[Table], T], timeout: float = TIMEOUT, urgent: bool = False) -> T:
        opened = self.open()
        table_class = SQLiteTable if isinstance(opened, File) else _TABLES[self._database.vendor]
        in_tests = opened is self._opened.get("test")

        def run_on_table(access: Access) -> T:
            return job(table_class(access, self._prefix, in_tests))

        return opened.run(run_on_table, timeout, urgent)

    def run_with_retry(self, job: Callable[[Table], T]) -> T:
        """For operators, whose jobs can be large."""
        return try_twice(lambda: self.run(job, _OPERATORS_TIMEOUT))

    def open(self) -> Server | File:
        # What a test leaves to our threads must not reach the real database after the run.
        in_tests = "test" in self._opened or is_test_run()
        which = "test" if in_tests else "real"
        # Of two threads that come at once, `setdefault` gives both the same.
        return self._opened.get(which) or self._opened.setdefault(which, self._find(in_tests))

    def _find(self, in_tests: bool) -> Server | File:
        database = self._database
        if in_tests:
            self._on_test_run()
            if is_off_limits(database.alias):
                return File(MEMORY)
        if database.vendor != "sqlite":
            return Server(database, self._on_hint)
        if database.is_in_memory_db():
            return File(MEMORY)
        return File(path_beside(str(database.settings_dict["NAME"])))

    def close(self) -> None:
        for opened in list(self._opened.values()):
            opened.close()


# Django has no public way to either of these answers.


def is_test_run() -> bool:
    """Whether `setup_test_environment()` has been called, as every runner does."""
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")


def is_off_limits(alias: str) -> bool:
    """Whether this test may not use that database. It may then be the real one, or not exist."""
    probe: Any = connections.create_connection(alias)
    probe.connect = lambda: None
    try:
        probe.ensure_connection()  # which runners replace with a refusal
    except SynchronousOnlyOperation:  # from the real one, on an event loop
        return False
    except (AssertionError, RuntimeError):  # Django's, and pytest-django's
        return True
    return False
