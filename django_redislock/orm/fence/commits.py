"""The commit fence of `fenced=True`.

A holder writes its rows before its work, and locks them inside each of its transactions. The
database then puts each commit either before the next holder's write to those rows, or after
it, where the rows are no longer ours.
"""

from __future__ import annotations

from collections.abc import Sequence

from django.db import connections

from ...core.hold import Hold
from ...exceptions import InvalidLock, LockMisconfigured
from ..transaction import Connection
from .rows import LeaseRows, Refusals, Row, default_database, grouped, open_table, refusals
from .table import TABLE, FenceTable, NoTable, ReadOnly


class CommitFence(LeaseRows):
    def __init__(self, holds: Sequence[Hold], fenced: bool | str) -> None:
        super().__init__(holds)
        self._is_named = isinstance(fenced, str)
        self.database = default_database()
        if isinstance(fenced, str):
            if fenced not in connections:
                raise LockMisconfigured(
                    f"fenced={fenced!r} is not an alias in DATABASES. "
                    f"Use True, or one of: {', '.join(map(repr, connections))}."
                )
            self.database = fenced

    def enter(self) -> Refusals:
        """Shut earlier holders out.

        Rows that another lease here is using are shared. Writing them again would hide that
        another holder has come and gone.
        """
        self._find_rows()
        unwritten = [row for row in self._rows.values() if not row.fences]
        self._use_rows()
        if not unwritten:
            return {}
        try:
            with open_table(connections[self.database]) as table:
                return self._write(table, unwritten)
        except NoTable as error:
            for row in unwritten:
                row.written = False
            raise LockMisconfigured(
                f"fenced needs the table {TABLE} in the database {self.database!r}. Run "
                f"`manage.py migrate --database {self.database}`, and see that your routers "
                "allow it there."
            ) from error

    def share(self) -> CommitFence:
        """For a lease that re-enters this one."""
        other = CommitFence(self._holds, self.database)
        other._is_named = self._is_named
        other._rows = self._rows
        other._use_rows()
        return other

    def admits(self, connection: Connection) -> bool:
        """If so, no later holder can begin before this connection's transaction ends."""
        if connection.alias != self.database:
            return True
        groups = grouped(self._rows.values(), lambda row: (row.table, row.ours.holder))
        try:
            for (name, holder), keys in groups.items():
                with open_table(connection, name) as table:
                    if connection.redislock_guard.read_only.is_possible:
                        table.check_writable()
                    if not table.lock_if_held(keys, holder):
                        return False
        except ReadOnly:
            pass  # if it wrote before it became so, it passed the fence at that point
        return True

    def allow_write_to(self, alias: str) -> None:
        """Whoever has not named a database takes all writes to be fenced."""
        if alias != self.database and not self._is_named and not self._holds[0].inherited:
            name = ", ".join(hold.name for hold in self._holds)
            raise InvalidLock(
                f"Lock {name!r} has fenced=True, which protects the database {self.database!r}, "
                f'but this write goes to {alias!r}. To protect that one, write fenced="{alias}". '
                f'To let this write go unfenced, write fenced="{self.database}".',
                name=name,
            )

    def _use_rows(self) -> None:
        for row in self._rows.values():
            row.fences.add(self)

    def _write(self, table: FenceTable, rows: Sequence[Row]) -> Refusals:
        refused: Refusals = {}
        for row in rows:
            row.table = table.name
            row.written = True
        groups = grouped(rows, lambda row: (row.ours, row.rest_until))
        for (ours, own_rest), keys in groups.items():
            try:
                table.check_writable()
                found = table.take(keys, ours, own_rest)
            except ReadOnly:  # it can't write, so it needs no fence
                found = table.read(keys)
                for row in rows:
                    row.written = False
            refused |= refusals(keys, ours, found)
        for row in rows:
            row.admitted = row.admitted or not refused
        return refused
