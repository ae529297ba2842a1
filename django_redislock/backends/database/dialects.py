"""The SQL that differs between databases."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ...contract.messages import Intent
from .rules import Lock
from .sql import COLUMNS, TABLE, WAITERS, Conflict
from .table import Table, new_version
from .tickets import to_json

_CHANNEL = "django_redislock_"  # and a process's id, which its tickets' ids begin with
_HINT = f"pg_notify('{_CHANNEL}' || split_part(waiter.id, '-', 1), waiter.id)"
_LINE_OF_ROW = f"('x' || left({TABLE}.id, 15))::bit(60)::bigint"  # as in `Key`


class MySQLTable(Table):
    now = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
    on_conflict = "ON DUPLICATE KEY UPDATE"
    new_value = "VALUES({})"


class SQLiteTable(Table):
    now = "(CAST(ROUND((julianday('now') - 2440587.5) * 86400000) AS INTEGER) * 1000)"
    greatest = "MAX"

    def take_if_free(self, intent: Intent, epoch_id: int, is_in_line: bool) -> int:
        # With RETURNING, the file would stay locked until this thread had the GIL again.
        if not self.execute(*self._take_statement(intent, epoch_id, is_in_line)).changed:
            return 0
        if is_in_line:
            self.leave_line([intent.id])
        sql = f"SELECT fence FROM {TABLE} WHERE id = %s AND holder = %s"
        rows = self.execute(sql, [self.key(intent.name).id, intent.id]).rows
        return rows[0][0] if rows else 0


class PostgreSQLTable(Table):
    now = "(EXTRACT(EPOCH FROM statement_timestamp()) * 1000000)::bigint"
    # Each sets this for its own commit only, so that nothing stays behind in a pooler's session.
    # As a subquery, it runs once and not for each row.
    lazily = "RETURNING (SELECT set_config('synchronous_commit', 'off', true))"
    durably = (
        "RETURNING (SELECT set_config('synchronous_commit', "
        "COALESCE(NULLIF(current_setting('synchronous_commit'), 'off'), 'on'), true))"
    )

    def _is_among(
        self, column: str, wanted: Collection[str] | Collection[int]
    ) -> tuple[str, list[object]]:
        """As one text, which is quick to send, and leaves one statement to prepare."""
        if len(wanted) == 1:
            return f"{column} = %s", list(wanted)
        kind = "bigint" if column == "line" else "text"
        return f"{column} = ANY(string_to_array(%s, ',')::{kind}[])", [",".join(map(str, wanted))]

    def take_if_free(self, intent: Intent, epoch_id: int, is_in_line: bool) -> int:
        if not epoch_id:  # a process's first request only finds the epoch
            return 0
        sql, values = self._take_statement(intent, epoch_id, is_in_line)
        sql += ", fence"
        if is_in_line:
            sql = (
                f"WITH taken AS ({sql}), "
                f"served AS (DELETE FROM {WAITERS} WHERE id = %s AND EXISTS (SELECT FROM taken)) "
                "SELECT * FROM taken"
            )
            values.append(intent.id)
        rows = self.execute(sql, values).rows
        return rows[0][1] if rows else 0

    def free_if_alone(self, intents: Sequence[Intent]) -> Collection[str]:
        sql, values = self._free_statement(intents)
        sql += ", id"
        if self._access.listen:  # else other processes can't either, as a rule
            sql += f", (SELECT {_HINT} FROM ({self._first_in_line(_LINE_OF_ROW)}) AS waiter)"
        freed = {row[1] for row in self.execute(sql, values).rows}
        return {intent.id for intent in intents if self.key(intent.name).id in freed}

    def write(self, locks: Sequence[Lock]) -> list[Lock]:
        """All in one commit, and in one order, so that two writers don't deadlock."""
        if not locks:
            return []
        rows = []
        for lock in locks:
            key = self.key(lock.name)
            # It carries the version that was read, plus one: if the row has been swept, the new
            # one must not have its version.
            version = (self._versions[lock.name] or new_version()) + 1
            rows.append((key.id, key.name, version, *lock.as_row()))
        # One text is far quicker for the driver to send than thousands of values.
        sql = (
            f"INSERT INTO {TABLE} AS old ({COLUMNS}) "
            "SELECT new->>0, new->>1, (new->>2)::bigint, new->>3, (new->>4)::bigint, "
            "(new->>5)::bigint, new->>6 "
            f"FROM jsonb_array_elements(%s::text::jsonb) AS new WHERE {self._in_epoch()} "
            "ON CONFLICT (id) DO UPDATE SET version = %s, tickets = excluded.tickets, "
            "fence = excluded.fence, expires = excluded.expires, holder = excluded.holder "
            f"WHERE old.version = excluded.version - 1 {self._commit_for(locks)}, id"
        )
        try:
            result = self.execute(sql, [to_json(sorted(rows)), new_version()])
        except Conflict:
            return []
        written = {id_ for _, id_ in result.rows}
        return [lock for lock in locks if self.key(lock.name).id in written]

    def listen(self, process: str) -> bool:
        if self._access.listen:
            self._access.listen(_CHANNEL + process)
        return bool(self._access.listen)

    def hint(self, ids: Sequence[str]) -> None:
        if ids and self._access.listen:
            sql = (
                f"SELECT {_HINT}, set_config('synchronous_commit', 'off', true) "
                "FROM unnest(%s::text[]) AS waiter (id)"
            )
            self.execute(sql, [list(ids)])
