"""What this process knows of its rows in our table, and how they are tidied after a lease."""

from __future__ import annotations

import contextlib
import logging
import secrets
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from django.apps import apps
from django.db import InterfaceError, OperationalError, connections, router

from ...core.hold import Hold
from ...exceptions import LockMisconfigured
from ...utils.clock import monotonic
from ..guard import unguarded_cursor
from ..transaction import Connection
from .postgresql import PostgresTable
from .table import TABLE, Entry, FenceTable, Key

logger = logging.getLogger("django_redislock")

_MICROSECONDS = 1_000_000
_REST_MARGIN = 0.1  # at most this much is left off a min_hold, so that the lock server's ends last
_SWEEP_EVERY = 60.0
_SUSPECT_AFTER = 600 * _MICROSECONDS  # then the backend is asked whether a holder is still there

_TABLE_BY_VENDOR = {"postgresql": PostgresTable, "sqlite": FenceTable, "mysql": FenceTable}

T = TypeVar("T")
# The names that can't be had: with what is left of a `min_hold`, if that's why.
Refusals = dict[str, float | None]


@dataclass(eq=False, slots=True)
class Row:
    """That of one hold in one database. The leases that share the hold share it too."""

    key: Key
    ours: Entry
    table: str | None = None  # its full name, once the table has been found
    fences: weakref.WeakSet[LeaseRows] = field(default_factory=weakref.WeakSet)
    written: bool = False  # it may name us as its holder
    rest_until: int = 0  # by the lock server's clock
    admitted: bool = False  # the table had nothing against this hold

    @property
    def needs_tidying(self) -> bool:
        return not self.fences and (self.written or self.rest_until > 0)


_rows_of: weakref.WeakKeyDictionary[Hold, dict[str, Row]] = weakref.WeakKeyDictionary()
_sweep_at: dict[tuple[str, str], float] = {}


class LeaseRows(ABC):
    """The rows of one lease's names."""

    database: str

    def __init__(self, holds: Sequence[Hold]) -> None:
        self._holds = holds
        self._rows: dict[Hold, Row] = {}

    @abstractmethod
    def enter(self) -> Refusals:
        """Call it after the grant, and before the work."""

    def leave(self, min_hold: float, tidy: bool) -> None:
        """It never fails. A row that stays harms nobody, and is swept away later."""
        for hold, row in self._rows.items():
            row.fences.discard(self)
            if hold.ticket.granted_at + min_hold > hold.keeper.clock():
                rest = min_hold - min(min_hold / 100, _REST_MARGIN)
                row.rest_until = max(row.rest_until, hold.ticket.fence + int(rest * _MICROSECONDS))
        due = [row for row in self._rows.values() if row.needs_tidying]
        if not (tidy and due):
            return
        try:
            connection = connections[self.database]
            if not connection.needs_rollback:
                reconnecting(connection, lambda: self._tidy(connection, due))
        except Exception as error:
            if resting := [row.key.lock_name for row in due if row.rest_until]:
                logger.warning("The min_hold of %r can't be remembered: %s", resting[0], error)
            else:
                logger.warning("The table %s was not tidied: %s", TABLE, error)

    def _find_rows(self) -> None:
        config = self._holds[0].keeper.backend.config
        # A server that has lost data may repeat a fence, so the holder is random.
        ours = Entry(secrets.token_hex(16), max(hold.ticket.fence for hold in self._holds))
        for hold in self._holds:
            rows = _rows_of.setdefault(hold, {})
            if self.database not in rows:
                rows[self.database] = Row(Key.of(hold.name, config), ours)
            self._rows[hold] = rows[self.database]

    def _tidy(self, connection: Connection, due: Sequence[Row]) -> None:
        groups = grouped(due, lambda row: (row.table, row.ours, row.rest_until))
        for (name, ours, until), keys in groups.items():
            with open_table(connection, name) as table, table.harmless_errors():
                if until:
                    table.rest(keys, ours, until)
                else:
                    table.delete(keys, ours.holder)
        for row in due:
            row.written = False
        if connection.redislock_guard.between_transactions:
            try:
                self._sweep(connection, due[0])
            except Exception as error:
                logger.warning("The table %s was not swept: %s", TABLE, error)

    def _sweep(self, connection: Connection, row: Row) -> None:
        """Delete the rows of holders that died, and of a `min_hold` that is over."""
        alias = row.key.alias
        now = row.ours.fence
        if monotonic() < _sweep_at.get((self.database, alias), 0):
            return
        _sweep_at[self.database, alias] = monotonic() + _SWEEP_EVERY
        backend = self._holds[0].keeper.backend
        held_since = now - _SUSPECT_AFTER
        with open_table(connection, row.table) as table:
            old = table.find_old(alias, now, held_since)
            suspects = [key.lock_name for key, holder in old if holder]
            held = {lock.name for lock in backend.inspect(suspects)} if suspects else set()
            dead = [key for key, holder in old if not (holder and key.lock_name in held)]
            table.delete_old(dead, now, held_since)


def default_database() -> str:
    if not apps.is_installed("django_redislock"):
        raise LockMisconfigured(
            f"The table {TABLE} is needed. Add 'django_redislock' to INSTALLED_APPS, "
            "and run `manage.py migrate`."
        )
    return router.db_for_write(apps.get_model("django_redislock", "Fence"))


@contextlib.contextmanager
def open_table(connection: Connection, name: str | None = None) -> Iterator[FenceTable]:
    """Without the name that it had earlier, the table is looked for."""
    kind = _TABLE_BY_VENDOR.get(connection.vendor)
    if not kind:
        raise LockMisconfigured(
            f"The database {connection.alias!r} is {connection.display_name}, and the table "
            f"{TABLE} works only on PostgreSQL, SQLite and MariaDB. fenced needs one of those."
        )
    with unguarded_cursor(connection) as cursor:
        table = kind(cursor, name or TABLE)
        if not name:
            table.locate()
        yield table


def reconnecting(connection: Connection, work: Callable[[], T]) -> T:
    """A job that has no other use for the database may outlast an idle connection."""
    try:
        return work()
    except (InterfaceError, OperationalError):
        in_transaction = connection.in_atomic_block or not connection.autocommit
        if in_transaction or connection.connection is None or connection.is_usable():
            raise
    connection.close()
    return work()


def grouped(rows: Iterable[Row], by: Callable[[Row], T]) -> dict[T, list[Key]]:
    """Keys are sorted, so that holders of several names don't deadlock."""
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.key):
        groups[by(row)].append(row.key)
    return groups


def refusals(keys: Iterable[Key], ours: Entry, found: Mapping[str, Entry]) -> Refusals:
    refused: Refusals = {}
    for key in keys:
        entry = found.get(key.id)
        if entry and entry.outranks(ours):
            rest = (entry.fence - ours.fence) / _MICROSECONDS
            refused[key.lock_name] = None if entry.holder else rest
    return refused
