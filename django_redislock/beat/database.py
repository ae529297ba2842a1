"""django-celery-beat's scheduler, for any number of beats."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from django.conf import settings
from django.db import Error, router, transaction
from django.db.models import F
from django.utils import timezone
from django_celery_beat import schedulers
from django_celery_beat.models import PeriodicTask

from .records import Record, from_microseconds
from .schedulers import OncePerTickMixin

logger = logging.getLogger("django_redislock")


class ModelEntry(schedulers.ModelEntry):  # type: ignore[misc]
    def __init__(self, model: Any, app: Any = None) -> None:
        # Empty for a new row and for one that was disabled. The base class fills it in.
        self.stored_run: datetime | None = model.last_run_at
        super().__init__(model, app=app)

    def is_due(self) -> Any:
        if self.model.enabled and self.model.expires and self.model.expires <= timezone.now():
            # The base class now saves the whole row, whose count has moved on since it was read.
            self.model.refresh_from_db(fields=["total_run_count"])
        return super().is_due()

    @classmethod
    def from_entry(cls, name: str, app: Any = None, **fields: Any) -> Any:
        """An entry that never ran counts from `date_changed`, so a restart must not move that."""
        rows = PeriodicTask.objects.filter(name=name)
        with transaction.atomic(using=router.db_for_write(PeriodicTask)):
            before = rows.select_for_update().first()
            entry = super().from_entry(name, app=app, **fields)
            if before is None or _schedule_ids(before) != _schedule_ids(entry.model):
                return entry
            rows.update(date_changed=before.date_changed)
            return cls(rows.select_for_update().get(), app=app)


class DatabaseScheduler(OncePerTickMixin, schedulers.DatabaseScheduler):  # type: ignore[misc]
    Entry = ModelEntry

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._names: dict[Any, str] = {}  # of the enabled rows, by primary key
        self._former_names: dict[Any, str] = {}
        self._outdated = False
        super().__init__(*args, **kwargs)

    def schedule_changed(self) -> bool:
        # The base class misses a change whose time is before that of the last one, as it is
        # when clocks differ. It has no public way to the time that it has read.
        before = self._last_timestamp
        changed = super().schedule_changed() or self._last_timestamp != before
        outdated, self._outdated = self._outdated, False
        return bool(changed or outdated)

    def all_as_schedule(self) -> Any:
        entries = super().all_as_schedule()  # leaves out those that are not due for hours
        names = dict(self.Model.objects.enabled().values_list("pk", "name"))
        renamed = {pk: old for pk, old in self._names.items() if names.get(pk, old) != old}
        self._former_names, self._names = self._former_names | renamed, names
        return entries

    def entry_names(self, entries: Mapping[str, Any]) -> Collection[str]:
        return {*entries, *self._names.values()}

    def recall(self, entry: Any) -> Record:
        if entry.stored_run:
            stored = Record.of_run(entry.stored_run, entry.total_run_count)
        else:
            stored = Record.of_start(entry.last_run_at)
        # Whoever renamed the row may have saved an outdated last_run_at with it.
        former = self.ledger.get(self._former_names.pop(entry.model.pk, entry.name))
        return replace(former, claimant=None) if former and former.rank > stored.rank else stored

    def remember(self, records: Mapping[str, Record]) -> None:
        """The beat that sends a tick writes the row, and that serves them all."""

    def counts_from(self, entry: Any, record: Record) -> Record:
        start = Record.of_start(entry.last_run_at)
        if entry.model.one_off:  # its row is enabled only until it has been sent
            return start
        # By rank, which unlike the time of a tick never goes back with the sender's clock.
        if entry.stored_run or (record.sent and record.rank > start.since):
            return record
        return start

    def take(self, entry: Any, claim: Record) -> bool:
        """Write the row, unless it was disabled, renamed or deleted since it was read."""
        try:
            if entry.model.one_off:
                taken = self._switch(entry, enabled=False)
            else:
                taken = self._count_run(entry, from_microseconds(claim.since), 1)
        except Error as error:
            logger.warning("Beat could not write the row of %r: %s", entry.name, error)
            # Only its row keeps a one-off task from running again.
            return not entry.model.one_off
        self._outdated |= not taken
        return taken

    def put_back(self, entry: Any, record: Record) -> None:
        before = self.counts_from(entry, record)
        try:
            if entry.model.one_off:
                self._switch(entry, enabled=True)
            else:
                self._count_run(entry, from_microseconds(before.since) if before.sent else None, -1)
        except Error:
            logger.exception("Beat could not undo its change to the row of %r.", entry.name)

    def _switch(self, entry: Any, *, enabled: bool) -> bool:
        """`date_changed` keeps a beat from taking a row that was set up for another run."""
        row = self._row(entry).filter(enabled=not enabled, date_changed=entry.model.date_changed)
        with transaction.atomic(using=router.db_for_write(self.Model)):
            switched = row.update(
                enabled=enabled, last_run_at=entry.stored_run if enabled else None
            )
            if switched:
                self.Changes.update_changed()
        return bool(switched)

    def _count_run(self, entry: Any, moment: datetime | None, runs: int) -> bool:
        if moment and not settings.USE_TZ:
            moment = moment.replace(tzinfo=None)  # read back as UTC
        row = self._row(entry).filter(enabled=True)
        return bool(row.update(last_run_at=moment, total_run_count=F("total_run_count") + runs))

    def _row(self, entry: Any) -> Any:
        # For update(): save() would write back fields that someone has edited meanwhile.
        return self.Model.objects.filter(pk=entry.model.pk, name=entry.name)


def _schedule_ids(row: Any) -> tuple[Any, ...]:
    return row.interval_id, row.crontab_id, row.solar_id, row.clocked_id
