"""A database server. SQLite in memory runs the statements, by the simulation's clock."""

import sqlite3

from django_redislock.backends.database.dialects import SQLiteTable
from django_redislock.backends.database.rules import Lock
from django_redislock.backends.database.sql import EPOCH, TABLE, WAITERS, Access, Conflict, Result
from django_redislock.backends.database.sqlite import SET_UP
from django_redislock.backends.database.tickets import SECOND, StoredEpoch

PREFIX = "lock:"
_EPOCH_TABLE = f"""
    CREATE TABLE {EPOCH} (
        id TEXT PRIMARY KEY, server TEXT, began INTEGER, previous INTEGER, opens INTEGER
    );
"""


class SimulatedTable(SQLiteTable):
    now = "now()"


class Server:
    replica = None  # no grant waits for one

    def __init__(self, world, rows=None):
        """`rows` are what it had received as a standby."""
        self.name, self.running = f"s{next(world.server_numbers)}", True
        self._clockwork = world.clockwork
        self._clock_offset = 1_700_000_000 + world.chance.uniform(-0.5, 0.5)
        self._database = database = sqlite3.connect(":memory:", isolation_level=None)
        database.create_function("now", 0, self.now)
        database.create_function("server", 0, lambda: self.name)
        database.executescript(SET_UP + _EPOCH_TABLE)
        for table, its_rows in (rows or {}).items():
            for row in its_rows:
                database.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)
        self.backlog = [self.rows()]  # what a standby may have, oldest first

    def now(self):
        return int((self._clock_offset + self._clockwork.now) * SECOND)

    def execute(self, sql, values):
        try:
            cursor = self._database.execute(sql.replace("%s", "?"), values)
        except sqlite3.IntegrityError as error:
            raise Conflict(str(error)) from None
        return Result(cursor.fetchall(), cursor.rowcount)

    def table(self):
        """For operators and checks, who have no network in between."""
        return SimulatedTable(Access(self.execute, "server()"), PREFIX)

    def locks(self, names) -> list[Lock]:
        return self.table().read(names, whole_lines=True)

    def rows(self):
        return {
            table: self.execute(f"SELECT * FROM {table}", []).rows
            for table in (TABLE, WAITERS, EPOCH)
        }

    def replicate(self):
        self.backlog = [*self.backlog[-12:], self.rows()]

    def what_a_standby_may_have(self):
        """One that has missed a whole later epoch, with grants, is among the stated limits."""
        epochs = self.rows()[EPOCH]
        epoch = StoredEpoch(*epochs[0][2:]) if epochs else StoredEpoch()
        if not epoch.previous or self.now() < epoch.opens:
            return self.backlog
        return [rows for rows in self.backlog if rows[EPOCH] == epochs] or [self.rows()]

    def close(self):
        self._database.close()
