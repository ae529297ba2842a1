"""What the tests of the fence share."""

import contextlib

import pytest
from django.db import connection

from django_redislock import LockLost

from ..app.models import Account


def balances():
    return sorted(Account.objects.values_list("balance", flat=True))


def refused():
    return pytest.raises(LockLost, match="the database has seen a later holder")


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
