"""What the tests of the fence share."""

import contextlib

import pytest
from django.db import connection

from django_redislock import LockLost

from ..app.models import Account
from ..support.databases import in_another_thread
from ..support.waiting import wait_until


def balances():
    return sorted(Account.objects.values_list("balance", flat=True))


def refused():
    return pytest.raises(LockLost, match="the database has seen a later holder")


def drop_connection(database, threads):
    """PostgreSQL ends this thread's session, and Django doesn't know yet."""

    def ask(sql):
        with connection.cursor() as cursor:
            cursor.execute(sql)
            return cursor.fetchone()[0]

    def drop():
        ask(f"SELECT pg_terminate_backend({pid})")
        wait_until(lambda: not ask(f"SELECT count(*) FROM pg_stat_activity WHERE pid = {pid}"))

    pid = ask("SELECT pg_backend_pid()")
    in_another_thread(threads, database, drop).result()


@contextlib.contextmanager
def renamed(part):
    """Our table, or one of its columns, is not there."""
    table = "django_redislock_fence"
    change, undo = {
        "table": (f"{table} RENAME TO elsewhere", f"elsewhere RENAME TO {table}"),
        "column": (
            f"{table} RENAME COLUMN fence TO other",
            f"{table} RENAME COLUMN other TO fence",
        ),
    }[part]
    with connection.cursor() as cursor:
        cursor.execute(f"ALTER TABLE {change}")
        try:
            yield
        finally:
            cursor.execute(f"ALTER TABLE {undo}")
