"""The history's two tables. An id begins with the digest of the alias's prefix."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Any

from ...history.store import HistoryStore, Tally, digest
from .store import Store
from .table import EVENTS, TALLIES, Table, batches, placeholders

_COUNTS = ("waited", "turned_away", "total_wait")
_TALLY = ("hour", "lock_key", *_COUNTS, "longest_wait")


class DatabaseHistory(HistoryStore):
    def __init__(self, store: Store, prefix: str) -> None:
        self._store = store
        self._scope = f"{digest(prefix)}:"

    def add_events(self, kind: str, events: Mapping[str, str]) -> int:
        rows = [(f"{kind}:{id_}", text) for id_, text in events.items()]
        return self._upsert(EVENTS, f"{kind}:", ("event",), rows, "event = {old}event")

    def events(self, kind: str) -> dict[str, str]:
        rows = self._select(EVENTS, f"{kind}:", "id, event")
        return {id_.rpartition(":")[2]: text for id_, text in rows}

    def remove_events(self, kind: str, ids: Sequence[str]) -> None:
        self._delete(EVENTS, [f"{kind}:{id_}" for id_ in ids])

    def add_tallies(self, tallies: Sequence[Tally]) -> int:
        changes = [f"{count} = {{old}}{count} + {{{count}}}" for count in _COUNTS]
        changes.append("longest_wait = {greatest}({old}longest_wait, {longest_wait})")
        rows = [(tally.id, *astuple(tally)) for tally in tallies]
        return self._upsert(TALLIES, "", _TALLY, rows, ", ".join(changes))

    def tallies(self) -> list[Tally]:
        return [Tally(*row) for row in self._select(TALLIES, "", ", ".join(_TALLY))]

    def remove_tallies(self, ids: Sequence[str]) -> None:
        self._delete(TALLIES, ids)

    def _upsert(
        self, name: str, part: str, columns: Sequence[str], rows: list[Any], changes: str
    ) -> int:
        """Returns the size of that part. In `changes`, a column in braces is its new value."""

        def upsert(table: Table) -> None:
            new = {column: table.new_value.format(column) for column in columns}
            update = changes.format(old=f"{name}.", greatest=table.greatest, **new)
            for batch in batches(sorted(rows)):  # in one order, so that writers don't deadlock
                table.execute(
                    f"INSERT INTO {name} (id, {', '.join(columns)}) "
                    f"VALUES {', '.join(f'({placeholders(row)})' for row in batch)} "
                    f"{table.on_conflict} {update}",
                    [value for id_, *row in batch for value in (self._scope + id_, *row)],
                )

        self._store.run(upsert)
        return int(self._select(name, part, "COUNT(*)")[0][0])

    def _select(self, name: str, part: str, columns: str) -> Sequence[Sequence[Any]]:
        sql, pattern = f"SELECT {columns} FROM {name} WHERE id LIKE %s", f"{self._scope}{part}%"
        return self._store.run_with_retry(lambda table: table.execute(sql, [pattern]).rows)

    def _delete(self, name: str, ids: Sequence[str]) -> None:
        def delete(table: Table) -> None:
            for batch in batches([self._scope + id_ for id_ in ids]):
                table.execute(f"DELETE FROM {name} WHERE id IN ({placeholders(batch)})", batch)

        self._store.run_with_retry(delete)
