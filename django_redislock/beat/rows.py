"""Reading and writing django-celery-beat's rows. Each call raises rather than wait for a lock."""

from __future__ import annotations

from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from celery import schedules
from django.conf import settings
from django.db import OperationalError, router
from django.utils import timezone
from django_celery_beat import schedulers
from django_celery_beat.models import PeriodicTask, PeriodicTasks
from django_celery_beat.utils import NEVER_CHECK_TIMEOUT

from .nowait import update, without_waiting
from .records import Record, from_microseconds, to_microseconds

_CLOCKS_DIFFER_BY = timedelta(minutes=1)  # at most


class ModelEntry(schedulers.ModelEntry):  # type: ignore[misc]
    """Unlike the base class, it saves nothing when it is read or asked whether it is due."""

    last_run_at: datetime

    def __init__(self, model: Any, app: Any = None) -> None:
        self.stored_run: datetime | None = model.last_run_at  # the base class fills in a blank
        self._not_before: datetime | None = None
        super().__init__(model, app=app)
        if not self.stored_run and timezone.is_naive(self.last_run_at):
            # It comes from `date_changed`, which is local time. The base class takes it for UTC.
            self.last_run_at = timezone.make_aware(self.last_run_at)
        self.stored = replace(self._as_record(), row=model.pk, saved=True)

    def _as_record(self) -> Record:
        if not self.stored_run or self.model.one_off:  # an enabled one-off is still to be sent
            return replace(Record.of_start(self.last_run_at), runs=self.total_run_count)
        run = Record.of_run(self.stored_run, self.total_run_count)
        # A time in the future is no tick, and must not outrank those that are to come.
        is_tick = run.since <= to_microseconds(self.app.now() + _CLOCKS_DIFFER_BY)
        return run if is_tick else replace(run, rank=0)

    def is_due(self) -> Any:
        row = self.model
        now = from_microseconds(to_microseconds(self.app.now()))
        if row.one_off and row.total_run_count:  # a stock beat has sent it
            self._disable(row)
            return schedules.schedstate(False, NEVER_CHECK_TIMEOUT)
        if self._not_before and now < self._not_before:
            return schedules.schedstate(False, (self._not_before - now).total_seconds())
        due, wait = super().is_due()
        starts_later = row.start_time and to_microseconds(now) < to_microseconds(row.start_time)
        if row.crontab and starts_later:
            # The base class waits for the first match, but would call the row due at its start
            # time if it were asked again before that.
            self._not_before = now + timedelta(seconds=wait)
        return schedules.schedstate(due, wait)

    def _disable(self, model: Any) -> None:
        model.enabled = False  # the scheduler sees this, and calls `disable`

    @classmethod
    def to_model_schedule(cls, schedule: Any) -> tuple[Any, str]:
        """Without `save()`, whose signal locks the row that every other save locks too."""
        schedule = schedules.maybe_schedule(schedule)
        for kind, model, field in cls.model_schedules:
            if isinstance(schedule, kind):
                row = model.from_schedule(schedule)
                if row.pk is None:
                    model.objects.bulk_create([row])
                return row if row.pk else model.from_schedule(schedule), field
        raise ValueError(f"A row can't hold the schedule {schedule!r}.")

    @classmethod
    def install(cls, name: str, entry: dict[str, Any]) -> bool:
        """Copy an entry of `beat_schedule` to its row. False if the row had it already.

        An entry that never ran counts from `date_changed`, so a restart must not move that.
        """
        with without_waiting(_alias()):
            fields = cls._unpack_fields(**entry)
            row = _rows().filter(name=name).first() or PeriodicTask(name=name, **fields)
            changed = [key for key, value in fields.items() if getattr(row, key) != value]
            if row.pk and not changed:
                return False
            for key in changed:
                setattr(row, key, fields[key])
            row.no_changes = True
            row.save(update_fields=[*changed, "date_changed"] if row.pk else None)
        return True


def reread(entry: ModelEntry) -> Any:
    """The row as it is now. None if it has been disabled, renamed or deleted."""
    rows = type(entry.model).objects.select_related("interval", "crontab", "solar", "clocked")
    return _read(rows.filter(pk=entry.model.pk, name=entry.name, enabled=True))


def announce_change() -> None:
    """Make every beat read the rows again."""
    if not update(PeriodicTasks.objects.filter(ident=1), last_update=timezone.now()):
        with without_waiting(_alias()):
            PeriodicTasks.update_changed()


def save_tick(name: str, record: Record) -> tuple[Record, bool]:
    """Write a record's tick as a stock beat would.

    Returns the record marked as saved, and whether a one-off row was disabled.
    """
    row = _read(_rows().filter(name=name) if record.row is None else _rows().filter(pk=record.row))
    if row is None:
        return record.amended(saved=True, row=None), False
    fields = _after_tick(row, record) if _lacks_tick(row, record) else {}
    if fields and not update(_unchanged(row), **fields):
        raise OperationalError(f"The row of {name!r} changed while beat wrote it.")
    runs = fields.get("total_run_count", row.total_run_count)
    return record.amended(saved=True, row=row.pk, runs=runs), bool(fields and row.one_off)


def disable(entry: ModelEntry) -> None:
    """For a row that has expired, was sent or has unreadable arguments, if that still holds."""
    row = entry.model
    causes = {key: getattr(row, key) for key in ("expires", "one_off", "args", "kwargs")}
    fields: dict[str, Any] = {"last_run_at": None, "date_changed": timezone.now()}
    if row.one_off:
        causes["total_run_count"] = row.total_run_count
        fields["total_run_count"] = 0
    update(_rows().filter(pk=row.pk, enabled=True, **causes), enabled=False, **fields)


def _lacks_tick(row: Any, record: Record) -> bool:
    last_run = to_microseconds(row.last_run_at) if row.last_run_at else None
    if record.row is not None:
        return last_run is None or last_run < record.since or row.total_run_count < record.runs
    # A record that 0.1 or another scheduler stored doesn't say which row it is for, or whether
    # it was saved. So it counts only if it is a real tick, and later than the row's.
    changed = row.date_changed if settings.USE_TZ else timezone.make_aware(row.date_changed)
    is_later = record.since >= (last_run or to_microseconds(changed))
    return bool(record.sent_by and is_later and not row.one_off)


def _after_tick(row: Any, record: Record) -> dict[str, Any]:
    run = from_microseconds(record.since)
    changed = run
    if not settings.USE_TZ:  # a row then has its last run in UTC, and its change in local time
        changed = timezone.make_naive(run)
        run = run.replace(tzinfo=None)
    # Disabling a row clears its last run. It then keeps its place by `date_changed`.
    stays_enabled = row.enabled and not row.one_off
    return {
        "enabled": stays_enabled,
        "last_run_at": run if stays_enabled else None,
        "total_run_count": 0 if row.one_off else max(record.runs, row.total_run_count),
        "date_changed": max(changed, row.date_changed),
    }


def _unchanged(row: Any) -> Any:
    keys = ("pk", "enabled", "last_run_at", "total_run_count", "date_changed")
    return _rows().filter(**{key: getattr(row, key) for key in keys})


def _read(rows: Any) -> Any:
    """From the database that takes writes, because a replica may not have the last tick yet."""
    with without_waiting(_alias()):
        return rows.using(_alias()).first()


def _rows() -> Any:
    return PeriodicTask.objects.using(_alias())


def _alias() -> str:
    return router.db_for_write(PeriodicTask)
