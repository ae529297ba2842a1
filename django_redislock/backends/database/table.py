"""The SQL that every database has. It is written by hand, as the ORM would cost more than it does.

A `Table` serves one job, and remembers what that job has read: each row's version, and the epoch.
A write to a lock's row takes effect only in that epoch, and only on the server that began it. The
statement itself checks that, since a pooler can move a connection to another server at any time.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_to_bytes

from ...contract.messages import GRACE, Intent, NoReply
from ...utils.batches import batches
from ...utils.text import from_bytes, to_bytes
from .rules import FRONT_OF_LINE, Lock
from .sql import COLUMNS, EPOCH, TABLE, WAITERS, Access, Conflict, placeholders
from .tickets import (
    EMPTY,
    SECOND,
    WAITER_LEASE,
    Row,
    StoredEpoch,
    Ticket,
    first_ticket,
    lease_of,
    to_json,
)

BATCH = 500  # rows in one statement

_ROWS_IN_A_WRITE = 100  # it takes time in proportion to their square
_FEW_LINES = 8  # of more, one statement reads all the waiters, which is quicker to plan
# An idle row has the name's last fence, so fences rise even if the clock steps back this far.
_IDLE_ROWS_LAST = 600 * SECOND


class Key(NamedTuple):
    """A lock's name as it is stored. Databases limit a key's length, and may ignore its case."""

    id: str
    name: str
    line: int  # in its waiters' rows. A short key keeps their busy index small.


class Table:
    now: str  # the time, in microseconds since 1970
    lazily = ""  # for the end of a write that need not wait for the disk, where it can choose
    durably = ""
    on_conflict = "ON CONFLICT (id) DO UPDATE SET"
    new_value = "excluded.{}"
    greatest = "GREATEST"

    def __init__(self, access: Access, prefix: str, in_tests: bool = False) -> None:
        self.execute = access.execute
        self.epoch: StoredEpoch | None = None  # from the first read on
        self.time = 0  # of the last read
        self._access = access
        self._prefix = prefix
        self._in_tests = in_tests
        self._versions: dict[str, int] = {}  # of the rows that were read, and 0 for no row

    def key(self, name: str) -> Key:
        return _key(self._prefix + name)

    # Reading.

    def read(
        self, names: Collection[str], waiters: Collection[str] = (), whole_lines: bool = False
    ) -> list[Lock]:
        """The locks, each with the front of its line and with those of `waiters` that are in it."""
        locks: list[Lock] = []
        parts = list(batches(list(names), BATCH)) or [[]]  # with no names, it finds the epoch
        for batch in parts:
            keys = {name: self.key(name) for name in batch}
            sql, values = self._select(list(keys.values()), waiters, whole_lines)
            rows = self.execute(sql, values).rows
            while not self._enter_epoch(rows):
                rows = self.execute(sql, values).rows
            locks += self._locks(keys, rows)
        return locks

    def _select(
        self, keys: Sequence[Key], waiters: Collection[str], whole_lines: bool
    ) -> tuple[str, list[object]]:
        """One statement, so that all is of one moment. Each row begins with its kind."""
        server = self._access.server or "''"
        parts = [f"SELECT 'clock', {server}, '', {self.now}, 0, 0"]
        values: list[object] = []

        def add(select: str, column: str, wanted: Collection[str] | Collection[int]) -> None:
            if wanted:
                condition, its_values = self._is_among(column, wanted)
                parts.append(f"{select} {condition}")
                values.extend(its_values)

        if self._access.server:
            epoch = f"SELECT 'epoch', server, '', began, previous, opens FROM {EPOCH}"
            parts.append(f"{epoch} WHERE id = 'epoch'")
        rows = f"SELECT 'lock', id, tickets, version, fence, expires FROM {TABLE} WHERE"
        add(rows, "id", [key.id for key in keys])
        live_waiters = (
            f"SELECT 'waiter' AS kind, id, ticket, line, since, expires FROM {WAITERS} "
            f"WHERE expires >= {self.now} AND"
        )
        add(live_waiters, "id", waiters)
        if whole_lines or len(keys) > _FEW_LINES:
            add(live_waiters, "line", [key.line for key in keys])
        else:
            front = f"{live_waiters} line = %s ORDER BY since LIMIT {FRONT_OF_LINE}"
            parts += [f"SELECT * FROM ({front}) AS front"] * len(keys)
            values += [key.line for key in keys]
        return " UNION ALL ".join(parts), values

    def _is_among(
        self, column: str, wanted: Collection[str] | Collection[int]
    ) -> tuple[str, list[object]]:
        return f"{column} IN ({placeholders(wanted)})", list(wanted)

    def _locks(self, keys: dict[str, Key], rows: Sequence[Sequence[Any]]) -> list[Lock]:
        stored: dict[str, tuple[int, Row]] = {}
        lines: dict[int, dict[str, Ticket]] = {}
        for kind, id_, text, *numbers in rows:
            if kind == "lock":
                version, fence, expires = numbers
                stored[id_] = (version, Row(text, fence, expires))
            elif kind == "waiter":
                line, since, expires = numbers
                lines.setdefault(line, {})[id_] = Ticket.in_line(text, since, expires)
        assert self.epoch
        locks = []
        for name, key in keys.items():
            self._versions[name], row = stored.get(key.id) or (0, Row())
            line = lines.get(key.line, {}).values()
            locks.append(Lock(name, self.time, row, line, self.epoch))
        return locks

    def sole_holders(self, names: Collection[str]) -> set[str]:
        """The ids of those who are alone in those locks' rows. It is far quicker than `read`."""
        condition, values = self._is_among("id", [self.key(name).id for name in names])
        sql = f"SELECT holder FROM {TABLE} WHERE {condition} AND expires >= {self.now}"
        return {id_ for [id_] in self.execute(sql, values).rows}

    def names(self) -> list[str]:
        """Those that may be taken."""
        return self.stored_names(f"expires >= {self.now}")

    def stored_names(self, condition: str = "1 = 1") -> list[str]:
        """Those that have tickets, which may have expired."""
        sql = f"SELECT name FROM {TABLE} WHERE tickets <> '' AND {condition}"
        return [name for [stored] in self.execute(sql, []).rows if (name := self._name(stored))]

    def _name(self, stored: str) -> str:
        """Empty for a row with another prefix."""
        full_name = from_bytes(unquote_to_bytes(stored))
        return full_name.removeprefix(self._prefix) if full_name.startswith(self._prefix) else ""

    # Epochs.

    def _enter_epoch(self, rows: Sequence[Sequence[Any]]) -> bool:
        """False if the rows were another server's. They must then be read again, in a new epoch."""
        about = {row[0]: row[1:] for row in rows if row[0] in ("clock", "epoch")}
        server, _, self.time, *_ = about["clock"]
        last_server, _, *fields = about.get("epoch", ("", ""))
        epoch = StoredEpoch(*fields)
        if self.epoch and (server != last_server or epoch != self.epoch):
            raise NoReply("The database has failed over in the middle of a request.")
        if server != last_server:
            self._begin_epoch(server, epoch.id)
            return False
        self.epoch = epoch
        return True

    def _begin_epoch(self, server: str, previous: int) -> None:
        """Unless another process has done so meanwhile."""
        began = max(self.time, previous + 1)  # the other server's clock may be ahead
        # A missing row may have been lost in a failover too. But tests empty tables all the time.
        grace = 0 if self._in_tests and not previous else int(GRACE * SECOND)
        is_that_server = f"{self._access.server} = %s"
        if previous:
            sql = (
                f"UPDATE {EPOCH} SET server = %s, began = %s, previous = %s, "
                f"opens = {self.now} + %s WHERE {is_that_server} AND id = 'epoch' "
                f"AND began = {previous:d}"
            )
        else:
            sql = (
                f"INSERT INTO {EPOCH} (id, server, began, previous, opens) "
                f"SELECT 'epoch', %s, %s, %s, {self.now} + %s FROM (SELECT 1) AS one "
                f"WHERE {is_that_server}"
            )
        with contextlib.suppress(Conflict):
            self.execute(f"{sql} {self.durably}", [server, began, previous, grace, server])

    def _in_epoch(self, epoch_id: int | None = None, is_open: bool = False) -> str:
        """The condition of a write. The epoch is the one that was read, unless it is given."""
        if not self._access.server:
            return "1 = 1"
        if epoch_id is None:
            assert self.epoch
            epoch_id = self.epoch.id
        grace_is_over = f"AND opens <= {self.now}" if is_open else ""
        return (
            f"EXISTS (SELECT 1 FROM {EPOCH} AS epoch WHERE epoch.id = 'epoch' "
            f"AND began = {epoch_id:d} AND server = {self._access.server} {grace_is_over})"
        )

    # Writing a lock's row.

    def write(self, locks: Sequence[Lock]) -> list[Lock]:
        """Returns those that nobody else had written since they were read."""
        new = [lock for lock in locks if not self._versions[lock.name]]
        known = [lock for lock in locks if self._versions[lock.name]]
        written: list[Lock] = []
        for some in batches(new, _ROWS_IN_A_WRITE):
            written += self._insert(some)
        for some in batches(known, _ROWS_IN_A_WRITE):
            written += self._update(some)
        return written

    def _insert(self, locks: Sequence[Lock]) -> Sequence[Lock]:
        """All or none."""
        values: list[object] = []
        for lock in locks:
            key = self.key(lock.name)
            values += [key.id, key.name, new_version(), *lock.as_row()]
        row = "SELECT " + ", ".join(f"%s AS {column}" for column in COLUMNS.split(", "))
        sql = (
            f"INSERT INTO {TABLE} ({COLUMNS}) "
            f"SELECT * FROM ({' UNION ALL '.join([row] * len(locks))}) AS added "
            f"WHERE {self._in_epoch()}"
        )
        return locks if self._change_rows(sql, values, locks) else ()

    def _update(self, locks: Sequence[Lock]) -> Sequence[Lock]:
        ids = [self.key(lock.name).id for lock in locks]
        version = new_version()
        by_id = f"CASE id {'WHEN %s THEN %s ' * len(ids)}END"
        sql = (
            f"UPDATE {TABLE} SET tickets = {by_id}, fence = {by_id}, expires = {by_id}, "
            f"holder = {by_id}, version = %s "
            f"WHERE version = {by_id} AND id IN ({placeholders(ids)}) AND {self._in_epoch()}"
        )
        values: list[object] = []
        for column in zip(*(lock.as_row() for lock in locks), strict=True):
            values += _interleave(ids, column)
        values.append(version)
        values += _interleave(ids, [self._versions[lock.name] for lock in locks])
        count = self._change_rows(sql, values + list(ids), locks)
        if count in (0, len(locks)):
            return locks[:count]
        sql = f"SELECT id FROM {TABLE} WHERE version = %s AND id IN ({placeholders(ids)})"
        written = {id_ for [id_] in self.execute(sql, [version, *ids]).rows}
        if len(written) != count:
            raise NoReply("Other processes have written over a part of a request.")
        return [lock for lock, id_ in zip(locks, ids, strict=True) if id_ in written]

    def edit(self, lock: Lock) -> bool:
        """Write only the tickets that have changed, if those are still as they were read.

        A holder that is far away would lose every race for the whole row. This it can't lose.
        """
        edits = lock.as_edits()
        text = f"COALESCE(NULLIF(tickets, ''), '{to_json(EMPTY)}')"
        edited = "REPLACE(" * len(edits) + text + ", %s, %s)" * len(edits)
        all_are_there = " AND ".join([f"REPLACE({text}, %s, '') <> {text}"] * len(edits))
        sql = (
            f"UPDATE {TABLE} SET version = %s, tickets = {edited}, holder = '', "
            f"fence = {self.greatest}(fence, %s), expires = {self.greatest}(expires, %s) "
            f"WHERE id = %s AND {all_are_there} AND {self._in_epoch()}"
        )
        values = [
            new_version(),
            *(part for edit in edits for part in edit),
            lock.fence,
            lock.edited_until(),
            self.key(lock.name).id,
            *(edit.old for edit in edits),
        ]
        return self._change_rows(sql, values, [lock]) > 0

    def _change_rows(self, sql: str, values: Sequence[object], locks: Sequence[Lock]) -> int:
        try:
            return self.execute(f"{sql} {self._commit_for(locks)}", values).changed
        except Conflict:
            return 0

    def _commit_for(self, locks: Sequence[Lock]) -> str:
        return self.durably if any(lock.promised for lock in locks) else self.lazily

    # Short cuts, which need no read.

    def take_if_free(self, intent: Intent, epoch_id: int, is_in_line: bool) -> int:
        """For a lock with an empty row, and nobody ahead. Returns the fence, or 0 if it can't."""
        return 0

    def _take_statement(
        self, intent: Intent, epoch_id: int, is_in_line: bool
    ) -> tuple[str, list[object]]:
        key = self.key(intent.name)
        values: list[object] = [key.id, key.name, new_version(), first_ticket(intent, epoch_id)]
        values += [lease_of(intent), intent.id]
        conditions = [self._in_epoch(epoch_id, is_open=True)]
        if is_in_line:
            conditions.append(f"COALESCE(({self._first_in_line(line='%s')}), '') IN ('', %s)")
            values += [key.line, intent.id]
        else:
            waiters = f"SELECT 1 FROM {WAITERS} WHERE line = %s AND expires >= {self.now}"
            conditions.append(f"NOT EXISTS ({waiters})")
            values.append(key.line)
        # The statement's last line alone would lock a row that is taken, which is a write. Behind
        # a pooler, planning one more condition for each lock would cost more than that.
        if self._access.is_direct:
            conditions.append(f"NOT EXISTS (SELECT 1 FROM {TABLE} WHERE id = %s AND tickets <> '')")
            values.append(key.id)
        sql = (
            f"INSERT INTO {TABLE} AS old ({COLUMNS}) "
            f"SELECT %s, %s, %s, %s, {self.now}, {self.now} + %s, %s "
            f"WHERE {' AND '.join(conditions)} "
            "ON CONFLICT (id) DO UPDATE SET version = excluded.version, "
            f"tickets = excluded.tickets, fence = {self.greatest}(old.fence + 1, excluded.fence), "
            "expires = excluded.expires, holder = excluded.holder "
            f"WHERE old.tickets = '' {self.durably}"
        )
        return sql, values

    def free_if_alone(self, intents: Sequence[Intent]) -> Collection[str]:
        """For holders that are alone in their rows. Returns the ids of those that it has freed."""
        if len(intents) > 1:  # a count would not say which
            return ()
        return [intents[0].id] if self.execute(*self._free_statement(intents)).changed else ()

    def _free_statement(self, intents: Sequence[Intent]) -> tuple[str, list[object]]:
        rows, row_ids = self._is_among("id", [self.key(intent.name).id for intent in intents])
        holders, ticket_ids = self._is_among("holder", [intent.id for intent in intents])
        sql = (
            f"UPDATE {TABLE} SET version = %s, tickets = '', holder = '', expires = {self.now} "
            f"WHERE {rows} AND {holders} {self.lazily}"
        )
        return sql, [new_version(), *row_ids, *ticket_ids]

    # The line.

    def _first_in_line(self, line: str) -> str:
        return (
            f"SELECT waiter.id FROM {WAITERS} AS waiter "
            f"WHERE line = {line} AND waiter.expires >= {self.now} ORDER BY since LIMIT 1"
        )

    def write_lines(self, locks: Sequence[Lock]) -> None:
        """A waiter whose row is lost only has to ask again, so nothing here waits for the disk."""
        expires = f"{self.now} + {WAITER_LEASE}"
        joined = [(lock, ticket) for lock in locks for ticket in lock.joined]
        rows = [
            # Those that come together keep their order.
            (ticket.id, self.key(lock.name).line, ticket.since + place, to_json(ticket))
            for place, (lock, ticket) in enumerate(joined)
        ]
        for some in batches(rows, BATCH):
            new_rows = ", ".join([f"(%s, %s, %s, %s, {expires})"] * len(some))
            self.execute(
                f"INSERT INTO {WAITERS} (id, line, since, ticket, expires) VALUES {new_rows} "
                f"{self.on_conflict} since = {self.new_value.format('since')}, "
                f"expires = {expires} {self.lazily}",
                [value for row in some for value in row],
            )
        checked_in = [id_ for lock in locks for id_ in lock.checked_in]
        self._change_waiters(f"UPDATE {WAITERS} SET expires = {expires}", checked_in)
        self.leave_line([id_ for lock in locks for id_ in lock.departed])

    def leave_line(self, ids: Sequence[str]) -> None:
        self._change_waiters(f"DELETE FROM {WAITERS}", ids)

    def _change_waiters(self, change: str, ids: Sequence[str]) -> None:
        for some in batches(ids, BATCH):
            condition, values = self._is_among("id", some)
            with contextlib.suppress(Conflict):  # the next check-in does it, or the row expires
                self.execute(f"{change} WHERE {condition} {self.lazily}", values)

    # Hints, which save waiters from polling. Where they can't be had, these do nothing.

    def listen(self, process: str) -> bool:
        """Whether hints for that process's tickets will be heard."""
        return False

    def hint(self, ids: Sequence[str]) -> None:
        """Tell those tickets' processes that something has become of them."""

    # Sweeping.

    def sweep(self) -> list[Lock]:
        """Delete some idle rows, and return them. Those with another prefix have no name."""
        self.execute(f"DELETE FROM {WAITERS} WHERE expires < {self.now} - {WAITER_LEASE}", [])
        is_idle = f"expires < {self.now} - {_IDLE_ROWS_LAST}"
        columns = f"id, name, {self.now}, tickets, fence, expires"
        rows = self.execute(f"SELECT {columns} FROM {TABLE} WHERE {is_idle} LIMIT {BATCH}", []).rows
        if ids := [row[0] for row in rows]:
            self.execute(
                f"DELETE FROM {TABLE} WHERE {is_idle} AND id IN ({placeholders(ids)})", ids
            )
        self.read(())  # for the epoch
        assert self.epoch
        return [
            Lock(self._name(name), now, Row(*fields), epoch=self.epoch)
            for _, name, now, *fields in rows
        ]


@functools.lru_cache(maxsize=4 * BATCH)
def _key(full_name: str) -> Key:
    raw = to_bytes(full_name)
    digest = hashlib.sha256(raw).hexdigest()
    return Key(id=digest, name=quote(raw, safe=":/"), line=int(digest[:15], 16))


def new_version() -> int:
    """Random, as a counter would repeat itself after a sweep, or a crash that undoes a write."""
    return int.from_bytes(os.urandom(7), "big") + 1


def _interleave(firsts: Sequence[object], seconds: Sequence[object]) -> list[object]:
    return [value for pair in zip(firsts, seconds, strict=True) for value in pair]
