"""django-celery-beat's scheduler, for any number of beats.

A tick is written to its record in Redis first, and to its row once no transaction has that
locked. Until then, the record is the truth. After that the record is marked as `saved`, and
the row is the truth: if the two differ, someone has edited the row, and the record is amended.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from django.core.exceptions import ValidationError
from django.db import DataError, Error, IntegrityError, close_old_connections, router
from django_celery_beat import schedulers

from . import rows
from .nowait import without_waiting
from .records import Record, to_microseconds
from .rows import ModelEntry
from .schedulers import OncePerTickMixin, Outage

logger = logging.getLogger("django_redislock")

# Another beat may yet give its tick back, so we write it to the row only after this many seconds.
_SAVE_OTHERS_TICKS_AFTER = 60
_LONGEST_READ = 30  # seconds


class DatabaseScheduler(OncePerTickMixin, schedulers.DatabaseScheduler):  # type: ignore[misc]
    Entry = ModelEntry

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._entries: dict[str, ModelEntry] = {}
        self._enabled_names: set[str] = set()
        self._installed_names: set[str] = set()
        self._faults: dict[Any, str] = {}  # as last logged, by primary key
        self._pending_writes: dict[Any, Callable[[], object]] = {}  # tried until they succeed
        self._last_change: Any = None
        self._outdated = False
        self._reachable = True
        self._read_outage = Outage(
            "Beat can't read its rows, and goes on with those that it read last.",
            "Beat can read its rows again.",
        )
        self._write_outage = Outage(
            "Beat can't write a row for now, and goes on sending.",
            "Beat has written its rows.",
            logging.WARNING,
        )
        super().__init__(*args, **kwargs)

    def schedule_changed(self) -> bool:
        """Unlike in the base class, an earlier time counts too: a slower clock has written it."""
        before = self._last_change
        self._reachable = True
        with self._reading():
            close_old_connections()
            with without_waiting(router.db_for_read(self.Changes)):
                self._last_change = self.Changes.last_change()
            if not self._outdated:
                self._read_outage.end()
        self._outdated |= self._last_change != before
        return self._reachable and self._outdated

    def all_as_schedule(self) -> dict[str, ModelEntry]:
        self._outdated = True
        enabled = self.Model.objects.filter(enabled=True)
        with self._reading(), without_waiting(enabled.db, longest_pause=_LONGEST_READ):
            # The base class leaves out rows that are not due for hours, except just after it
            # has installed them. That is how a restart makes up for a daily tick that was missed.
            models = [*self.enabled_models(), *enabled.filter(name__in=self._installed_names)]
            self._enabled_names = set(enabled.values_list("name", flat=True))
            entries = filter(None, map(self._entry_of, models))
            self._entries = {entry.name: entry for entry in entries}
            self._outdated = False
        return self._entries

    def enabled_models_qs(self) -> Any:
        try:
            return super().enabled_models_qs()
        except (ValidationError, KeyError):  # one crontab's unknown time zone spoils the query
            return self.Model.objects.filter(enabled=True)

    def update_from_dict(self, mapping: Mapping[str, Any]) -> None:
        for name, entry in mapping.items():
            self._pending_writes["install", name] = functools.partial(self._install, name, entry)
        self._flush_writes()

    def tick(self) -> float:
        sleep = super().tick()
        for entry in list(self._entries.values()):
            if not entry.model.enabled:
                disable = functools.partial(rows.disable, entry)
                self._pending_writes["disable", entry.model.pk] = disable
                del self._entries[entry.name]
        self._flush_writes()
        return sleep

    def entry_names(self, entries: Mapping[str, Any]) -> Collection[str]:
        unsaved = (name for name, record in self.ledger.records().items() if not record.saved)
        return {*entries, *self._enabled_names, *unsaved}

    def recall(self, entry: ModelEntry) -> Record:
        return entry.stored

    def remember(self, records: Mapping[str, Record]) -> None:
        """The beat that sends a tick writes the row, and that serves them all."""

    def reconcile(self, entries: Mapping[str, Any]) -> Mapping[str, Any]:
        self._installed_names.clear()
        self._save_ticks()
        amendments, unsettled = self._follow_rows()
        if amendments:
            self.ledger.merge(amendments)
            self._save_ticks()
            amendments, unsettled = self._follow_rows()  # any that lost to another beat's claim
        return {name: one for name, one in self._entries.items() if name not in unsettled}

    def next_record(self, entry: ModelEntry, seen: Record) -> Record | None:
        row = entry.model
        is_for_this_row = seen.row == row.pk or (seen.row is None and not seen.saved)
        has_had_its_only_tick = row.one_off and seen.sent
        if not is_for_this_row or has_had_its_only_tick:
            return None
        if self._reread(entry):
            latest = self._entries.get(entry.name)
            is_unchanged = latest and latest.model.enabled and _agree(latest.stored, entry.stored)
            if not is_unchanged:
                return None
        tick = super().next_record(entry, seen)
        return tick and replace(tick, row=row.pk)

    def finish(self, name: str, entry: ModelEntry, claim: Record) -> None:
        self._save_tick(name, claim)

    def _follow_rows(self) -> tuple[dict[str, Record], set[str]]:
        """The amendments that people's changes call for, and the entries that must await them."""
        records = self.ledger.records()  # first: a row that is read later has their saved ticks
        names_of = defaultdict(list)
        for name in records:
            names_of[records[name].row].append(name)
        amendments: dict[str, Record] = {}
        unsettled = set()
        for name, entry in list(self._entries.items()):
            former = {one: records[one] for one in names_of[entry.model.pk] if one != name}
            record = records.get(name)
            if not record:
                continue
            if not former and not _amendment(record, entry.stored):
                continue
            if not self._reread(entry):
                if former:
                    unsettled.add(name)
            elif latest := self._entries.get(name):
                if former:
                    # Emptied, so that a beat that still has the old name can claim nothing.
                    for one, old in former.items():
                        amendments.setdefault(one, old.amended(row=None, saved=True))
                    amendments[name] = _moved(record, former.values(), entry.model.pk)
                elif amendment := _amendment(record, latest.stored):
                    amendments[name] = amendment
        return amendments, unsettled | amendments.keys()

    def _reread(self, entry: ModelEntry) -> bool:
        """Replace the entry with what its row says now. False if that can't be found out."""
        if self._reachable:
            with self._reading():
                try:
                    row = rows.reread(entry)
                except ValidationError:  # an unknown time zone, which the next full read reports
                    row = None
                if latest := row and self._entry_of(row):
                    self._entries[entry.name] = latest
                else:
                    self._entries.pop(entry.name, None)
                    self._outdated = True
        return self._reachable

    def _entry_of(self, row: Any) -> ModelEntry | None:
        try:
            if not row.scheduler:
                raise ValueError("It has no schedule.")
            entry = self.Entry(row, app=self.app)
        except Error:
            raise
        except Exception as error:
            if self._faults.get(row.pk) != repr(error):
                self._faults[row.pk] = repr(error)
                logger.exception("Beat skips the faulty row %r. %s", row.name, error)
            return None
        self._faults.pop(row.pk, None)
        return entry

    def _save_ticks(self) -> None:
        now = to_microseconds(self.app.now())
        waiting = False
        for name, record in self.ledger.records().items():
            is_ours = record.claimant in (None, self.ledger.id)
            is_old = abs(now - record.since) > _SAVE_OTHERS_TICKS_AFTER * 1e6
            if not record.saved and (is_ours or is_old):
                waiting |= not self._save_tick(name, record)
        if not waiting and not self._pending_writes:
            self._write_outage.end()

    def _save_tick(self, name: str, record: Record) -> bool:
        if self._reachable:
            with self._writing():
                saved, disabled = rows.save_tick(name, record)
                self.ledger.amend(name, record, saved)
                if disabled:
                    self._announce_change()
                return True
        return False

    def _install(self, name: str, entry: dict[str, Any]) -> None:
        for last_try in (False, True):  # another beat may create the row at the same moment
            try:
                if self.Entry.install(name, entry):
                    self._announce_change()
                self._installed_names.add(name)
                self._outdated = True
                return
            except Exception as error:
                is_the_entrys_fault = isinstance(error, DataError | IntegrityError)
                if isinstance(error, Error) and not is_the_entrys_fault:
                    raise
                if last_try:
                    logger.exception("Beat skips the faulty entry %r.", name)

    def _announce_change(self) -> None:
        self._pending_writes["announce"] = rows.announce_change

    def _flush_writes(self) -> None:
        if not self._reachable:
            return
        for key in list(self._pending_writes):
            with self._writing():
                self._pending_writes[key]()
                del self._pending_writes[key]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._reachable = False  # until the next turn, since each try may take long to fail
            self._read_outage.report(error)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._write_outage.report(error)


def _agree(one: Record, other: Record) -> bool:
    fields = operator.attrgetter("row", "since", "sent", "runs")
    return fields(one) == fields(other)


def _amendment(record: Record, stored: Record) -> Record | None:
    """What a record must become, given what the row of its name says."""
    if record.saved and _agree(record, stored):
        return None
    if not record.saved and record.row in (None, stored.row):
        return None
    went_back = stored.sent and stored.since < record.since and 0 < stored.runs < record.runs
    if record.row == stored.row and record.sent and went_back:
        return record.amended(saved=False)  # someone has saved an outdated copy of the row
    return replace(stored, rank=record.rank + 1)


def _moved(record: Record, former: Collection[Record], row: int) -> Record:
    """The record for the new name of a row."""
    latest = max((one for one in (record, *former) if one.row == row), key=lambda one: one.rank)
    return latest.amended(rank=max(record.rank, latest.rank) + 1)
