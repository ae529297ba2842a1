"""Remembering a `min_hold` of a lock that is not fenced.

Once its process has exited, nobody puts a `min_hold` back into a Redis that has lost it, and a
cron job would run again on the next host. So the table has a copy. The lock doesn't depend on
that copy: if the table can't be reached, that is logged, and the work goes on.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence

from django.db import connections

from ...backends.base import BaseBackend
from ...contract.messages import EXCLUSIVE
from ..transaction import Connection
from .rows import LeaseRows, Refusals, Row, default_database, open_table, reconnecting, refusals
from .table import Key

logger = logging.getLogger("django_redislock")

_SHORTEST = 10.0  # a shorter one throttles frequent calls, which should not pay for SQL


def is_worth_remembering(min_hold: float, mode: str, backend: BaseBackend) -> bool:
    """A row stands for a whole name, so it can't speak for one of several holders."""
    return min_hold >= _SHORTEST and mode == EXCLUSIVE and backend.may_forget and _has_database()


class MinHoldMemory(LeaseRows):
    def enter(self) -> Refusals:
        try:
            self.database = default_database()
            self._find_rows()
            connection = connections[self.database]
            rows = [row for row in self._rows.values() if not row.admitted]
            return reconnecting(connection, lambda: _recall(connection, rows)) if rows else {}
        except Exception as error:  # also a test runner's, which may forbid the database
            name = self._holds[0].name
            logger.warning("An earlier min_hold of %r can't be looked up: %s", name, error)
            return {}


def forget_min_hold(name: str, backend: BaseBackend) -> None:
    """Before a forced release, which the next caller would else undo."""
    if not _has_database():
        return
    try:
        with open_table(connections[default_database()]) as table, table.harmless_errors():
            table.delete_rest(Key.of(name, backend.config))
    except Exception as error:
        logger.warning("The min_hold of %r may still be remembered: %s", name, error)


def _recall(connection: Connection, rows: Sequence[Row]) -> Refusals:
    with open_table(connection) as table, table.harmless_errors():
        found = table.read([row.key for row in rows])
    resting = {id_: entry for id_, entry in found.items() if not entry.holder}
    refused: Refusals = {}
    for row in rows:
        refused |= refusals([row.key], row.ours, resting)
    for row in rows:
        row.table = row.table or table.name
        row.admitted = not refused
    return refused


def _has_database() -> bool:
    return any(one["ENGINE"] != "django.db.backends.dummy" for one in connections.settings.values())
