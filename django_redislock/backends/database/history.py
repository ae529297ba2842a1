"""The history's two tables. An id begins with a digest of the alias's prefix."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...history.events import KINDS
from ...history.store import CountedBy, HistoryStore, Tally, digest
from ...utils.batches import batches
from .sql import EVENTS, TALLIES, placeholders
from .store import Store
from .table import BATCH, Table

_TALLY_COLUMNS = ("hour", "lock_key", "waited", "turned_away", "total_wait", "longest_wait")
# What an insert does to a row that is there already. A column in braces is its new value.
_KEEP_EVENT = "event = {table}.event"
_ADD_TO_TALLY = (
    "waited = {table}.waited + {waited}, "
    "turned_away = {table}.turned_away + {turned_away}, "
    "total_wait = {table}.total_wait + {total_wait}, "
    "longest_wait = {greatest}({table}.longest_wait, {longest_wait})"
)


class _Part(NamedTuple):
    """The rows of a table whose ids begin alike."""

    table: str
    start: str


class DatabaseHistory(HistoryStore):
    def __init__(self, store: Store, prefix: str) -> None:
        self._store = store
        self._events: dict[str, _Part] = {
            kind: _Part(EVENTS, f"{digest(prefix)}:{kind}:") for kind in KINDS
        }
        self._tallies = {
            "key": _Part(TALLIES, f"{digest(prefix)}:"),
            "name": _Part(TALLIES, f"{digest(prefix, 'by name')}:"),
        }

    def add_events(self, kind: str, events: Mapping[str, str]) -> int:
        rows = {id_: [text] for id_, text in events.items()}
        return self._upsert(self._events[kind], ["event"], rows, on_conflict=_KEEP_EVENT)

    def events(self, kind: str) -> dict[str, str]:
        part = self._events[kind]
        return {id_.removeprefix(part.start): text for id_, text in self._select(part, "id, event")}

    def remove_events(self, kind: str, ids: Sequence[str]) -> None:
        self._delete(self._events[kind], ids)

    def add_tallies(self, by: CountedBy, tallies: Sequence[Tally]) -> int:
        rows = {
            t.id: [t.hour, t.subject, t.waited, t.turned_away, t.total_wait, t.longest_wait]
            for t in tallies
        }
        return self._upsert(self._tallies[by], _TALLY_COLUMNS, rows, on_conflict=_ADD_TO_TALLY)

    def tallies(self, by: CountedBy) -> list[Tally]:
        rows = self._select(self._tallies[by], ", ".join(_TALLY_COLUMNS))
        return [Tally.from_stored(*row) for row in rows]

    def remove_tallies(self, by: CountedBy, ids: Sequence[str]) -> None:
        self._delete(self._tallies[by], ids)

    def _upsert(
        self,
        part: _Part,
        columns: Sequence[str],
        rows_by_id: Mapping[str, Sequence[object]],
        on_conflict: str,
    ) -> int:
        """Returns how many rows the part has then."""
        # In one order, so that writers don't deadlock.
        rows = [(part.start + id_, *rows_by_id[id_]) for id_ in sorted(rows_by_id)]

        def upsert(table: Table) -> None:
            new = {column: table.new_value.format(column) for column in columns}
            update = on_conflict.format(table=part.table, greatest=table.greatest, **new)
            for batch in batches(rows, BATCH):
                table.execute(
                    f"INSERT INTO {part.table} (id, {', '.join(columns)}) "
                    f"VALUES {', '.join(f'({placeholders(row)})' for row in batch)} "
                    f"{table.on_conflict} {update}",
                    [value for row in batch for value in row],
                )

        self._store.run(upsert)
        [[count]] = self._select(part, "COUNT(*)")
        return int(count)

    def _select(self, part: _Part, columns: str) -> Sequence[Sequence[Any]]:
        sql = f"SELECT {columns} FROM {part.table} WHERE id LIKE %s"
        return self._store.run_with_retry(lambda table: table.execute(sql, [f"{part.start}%"]).rows)

    def _delete(self, part: _Part, ids: Sequence[str]) -> None:
        def delete(table: Table) -> None:
            for batch in batches([part.start + id_ for id_ in ids], BATCH):
                sql = f"DELETE FROM {part.table} WHERE id IN ({placeholders(batch)})"
                table.execute(sql, batch)

        self._store.run_with_retry(delete)
