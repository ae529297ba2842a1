"""The commit fence of `fenced=True`: a row for each fenced lock that is held now.

A holder claims its rows before its work, and updates them inside each of its transactions.
The database's row lock then puts each commit either before the next holder's claim, or
after it, where the update matches nothing.

A fence is also the lock server's time in microseconds. So a row remembers a `min_hold` as
a fence in the future, with no holder, and the hosts' clocks play no part.

The SQL is written out: that keeps it from model signals and query caches, and lets it run
in the middle of a commit.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import secrets
import weakref
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote, unquote

from django.apps import apps
from django.db import DatabaseError, Error, ProgrammingError, connections, router

from ..core.hold import Hold
from ..exceptions import LockError, LockMisconfigured
from ..utils.clock import monotonic
from .guard import unguarded_cursor
from .transaction import Connection

logger = logging.getLogger("django_redislock")

TABLE = "django_redislock_fence"
_MICROSECONDS = 1_000_000
_BATCH = 150  # rows in a statement, within the 999 parameters of any SQLite
_SWEEP_EVERY = 60.0
_SUSPECT_AFTER = 600 * _MICROSECONDS  # then Redis is asked whether a row's holder is still there

_rows_of: weakref.WeakKeyDictionary[Hold, dict[str, Rows]] = weakref.WeakKeyDictionary()
_sweep_at: dict[tuple[str, str], float] = {}


def database_for(fenced: bool | str) -> str:
    if not apps.is_installed("django_redislock"):
        raise LockMisconfigured(
            "fenced needs a table. Add 'django_redislock' to INSTALLED_APPS, "
            "and run `manage.py migrate`."
        )
    if not isinstance(fenced, str):
        return router.db_for_write(apps.get_model("django_redislock", "Fence"))
    if fenced not in connections:
        raise LockMisconfigured(
            f"fenced={fenced!r} is not an alias in DATABASES. "
            f"Use True, or one of: {', '.join(map(repr, connections))}."
        )
    return fenced


class Fence:
    """One lease's part in the commit fence."""

    def __init__(self, holds: Sequence[Hold], fenced: bool | str) -> None:
        self.database = database_for(fenced)
        self._holds = holds
        self._rows: list[Rows] = []

    def enter(self) -> dict[str, float | None]:
        """Returns the names that can't be had: with what is left of a `min_hold`, if that's why.

        Rows that an enclosing scope has written are shared. Writing them again would hide that
        another holder has come and gone.
        """
        unwritten = []
        for hold in self._holds:
            rows = _rows_of.get(hold, {}).get(self.database)
            if not (rows and rows.users):
                unwritten.append(hold)
            elif self not in rows.users:
                self._use(rows)
        if not unwritten:
            return {}
        self._use(rows := Rows(unwritten, self.database))
        for hold in unwritten:
            _rows_of.setdefault(hold, {})[self.database] = rows
        return rows.make()

    def share(self) -> Fence:
        """For a lease that re-enters this one."""
        other = Fence(self._holds, self.database)
        for rows in self._rows:
            other._use(rows)
        return other

    def admits(self, connection: Connection) -> bool:
        """Whether this connection may commit."""
        return connection.alias != self.database or all(
            rows.stands(connection) for rows in self._rows
        )

    def leave(self, min_hold: float, tidy: bool) -> None:
        for rows in self._rows:
            rows.rest_for(min_hold)
            rows.users.discard(self)
            if tidy and not rows.users:
                rows.withdraw()

    def _use(self, rows: Rows) -> None:
        self._rows.append(rows)
        rows.users.add(self)


class Rows:
    """The rows of names that were granted together."""

    def __init__(self, holds: Sequence[Hold], database: str) -> None:
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self._database = database
        self._backend = holds[0].keeper.backend
        self._fence = max(hold.ticket.fence for hold in holds)
        self._holder = secrets.token_hex(16)  # a server that has lost data may repeat a fence
        self._rest = 0.0
        prefix = self._backend.config.key_prefix
        self._names = dict(sorted((_row_id(prefix + hold.name), hold.name) for hold in holds))

    def make(self) -> dict[str, float | None]:
        """Returns the names that can't be had: with what is left of a `min_hold`, if that's why."""
        refused: dict[str, float | None] = {}
        with self._cursor() as cursor:
            for ids in _batches(list(self._names)):
                while not refused and self._insert(cursor, ids) < len(ids):
                    cursor.execute(
                        f"UPDATE {TABLE} SET holder = %s, fence = %s "
                        f"WHERE fence < %s AND id IN ({_marks(ids)})",
                        [self._holder, self._fence, self._fence, *ids],
                    )
                    # A locking read sees the latest rows under any isolation level.
                    cursor.execute(
                        f"SELECT id, holder, fence FROM {TABLE} WHERE id IN ({_marks(ids)})"
                        + " FOR UPDATE" * cursor.db.features.has_select_for_update,
                        ids,
                    )
                    ours = set()
                    for row, holder, fence in cursor.fetchall():
                        if holder == self._holder:
                            ours.add(row)
                        elif fence >= self._fence:
                            left = (fence - self._fence) / _MICROSECONDS
                            refused[self._names[row]] = None if holder else left
                    if not (ids := [row for row in ids if row not in ours]):
                        break
        return refused

    def stands(self, connection: Connection) -> bool:
        """If so, no later holder can begin before this transaction ends."""
        with unguarded_cursor(connection) as cursor:
            return self._change(cursor, f"UPDATE {TABLE} SET fence = fence") == len(self._names)

    def rest_for(self, seconds: float) -> None:
        self._rest = max(self._rest, seconds)

    def withdraw(self) -> None:
        """It never fails. A row that stays harms nobody, and is swept away later."""
        if not self._names or connections[self._database].needs_rollback:
            return
        try:
            with self._cursor() as cursor:
                if self._rest:
                    # A little short, so that it doesn't outlast the one in Redis.
                    until = self._fence + int(self._rest * 0.99 * _MICROSECONDS)
                    self._change(cursor, f"UPDATE {TABLE} SET holder = '', fence = {until:d}")
                else:
                    self._change(cursor, f"DELETE FROM {TABLE}")
                if not cursor.db.in_atomic_block:
                    self._sweep(cursor)
        except (Error, LockError) as error:
            logger.warning("The table %s was not tidied: %s", TABLE, error)

    def _insert(self, cursor: Any, ids: list[str]) -> int:
        rows = ", ".join(["(%s, %s, %s, %s, %s)"] * len(ids))
        into = f"INTO {TABLE} (id, name, alias, holder, fence) VALUES {rows}"
        ours = (self._backend.config.alias, self._holder, self._fence)
        cursor.execute(
            f"INSERT IGNORE {into}"
            if cursor.db.vendor == "mysql"
            else f"INSERT {into} ON CONFLICT DO NOTHING",
            [value for row in ids for value in (row, _as_ascii(self._names[row]), *ours)],
        )
        return int(cursor.rowcount)

    def _change(self, cursor: Any, statement: str) -> int:
        count = 0
        for ids in _batches(list(self._names)):
            cursor.execute(
                f"{statement} WHERE holder = %s AND id IN ({_marks(ids)})", [self._holder, *ids]
            )
            count += cursor.rowcount
        return count

    def _sweep(self, cursor: Any) -> None:
        """Delete the rows of holders that died, and of a `min_hold` that is over."""
        alias = self._backend.config.alias
        if monotonic() < _sweep_at.get((self._database, alias), 0):
            return
        _sweep_at[self._database, alias] = monotonic() + _SWEEP_EVERY
        old = "(holder = '' AND fence < %s OR fence < %s)"
        times = [self._fence, self._fence - _SUSPECT_AFTER]
        cursor.execute(
            f"SELECT id, name, holder FROM {TABLE} WHERE alias = %s AND {old}"
            + " FOR UPDATE SKIP LOCKED" * cursor.db.features.has_select_for_update_skip_locked,
            [alias, *times],
        )
        rows = [
            (row, holder and unquote(name, errors="surrogatepass"))
            for row, name, holder in cursor.fetchall()
        ]
        suspects = [name for _, name in rows if name]
        held = {lock.name for lock in self._backend.inspect(suspects)} if suspects else set()
        for ids in _batches([row for row, name in rows if name not in held]):
            cursor.execute(
                f"DELETE FROM {TABLE} WHERE {old} AND id IN ({_marks(ids)})", [*times, *ids]
            )

    @contextlib.contextmanager
    def _cursor(self) -> Iterator[Any]:
        try:
            with unguarded_cursor(connections[self._database]) as cursor:
                yield cursor
        except DatabaseError as error:
            missing = isinstance(error, ProgrammingError) or "no such table" in str(error)
            if missing and TABLE in str(error):
                self._names = {}  # there is nothing to withdraw
                raise LockMisconfigured(
                    f"fenced needs the table {TABLE} in the database {self._database!r}. Run "
                    f"`manage.py migrate --database {self._database}`, and see that your routers "
                    f"allow it there. The database said: {str(error).splitlines()[0]}"
                ) from error
            raise


def _as_ascii(name: str) -> str:
    """Not every database can store every text."""
    return quote(name, safe=":/", errors="surrogatepass")


def _row_id(key: str) -> str:
    """Short enough for any index, and distinct under any collation."""
    return hashlib.sha256(_as_ascii(key).encode()).hexdigest()


def _batches(ids: list[str]) -> Iterator[list[str]]:
    return (ids[start : start + _BATCH] for start in range(0, len(ids), _BATCH))


def _marks(ids: list[str]) -> str:
    return ", ".join(["%s"] * len(ids))
