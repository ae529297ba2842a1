"""When an entry is due. Celery's schedule classes decide, from the time that we give them."""

from __future__ import annotations

import contextlib
from datetime import datetime
from typing import Any

from celery import schedules

from .records import Record, from_microseconds, to_microseconds

Entry = Any  # Celery is untyped

_SECOND = 1_000_000


def now_of(entry: Entry) -> int:
    """A schedule may have a clock of its own."""
    return to_microseconds(entry.default_now())


def in_zone_of(entry: Entry, moment: int) -> datetime:
    """The form in which a stock beat would have noted this time: naive, if its clock is."""
    zone = entry.default_now().tzinfo
    utc = from_microseconds(moment)
    return utc.astimezone(zone) if zone else utc.replace(tzinfo=None)


def due_in(scheduler: Any, entry: Entry, record: Record, skew: float) -> float:
    """Seconds until the tick after `record`, whose sender's clock is `skew` behind ours."""
    # An interval is elapsed time, so its start is converted to our clock. Other schedules name
    # times of day, and converting could make the one that was just sent look unsent.
    is_interval = isinstance(entry.schedule, schedules.schedule) and not entry.schedule.relative
    since = record.since
    if is_interval and record.sent:
        since += round(skew * _SECOND)
    now = now_of(entry)
    due, wait = _is_due_since(scheduler, entry, since)
    if not due:
        return max(wait, 1e-3)
    # Some schedules are due again the moment they have run: those that ignore the last
    # run, and Celery 5.5's in the hour that repeats. They get the pause that they ask for.
    always_due = is_interval and from_microseconds(since).astimezone(scheduler.app.timezone).fold
    if record.sent and not always_due:
        with contextlib.suppress(Exception):  # a schedule need not accept a future last run
            always_due = _is_due_since(scheduler, entry, now + _SECOND)[0]
    if not always_due:
        return 0
    if wait <= 0 and isinstance(entry.schedule, schedules.crontab):
        return 1
    return (since - now) / _SECOND + (wait if wait > 0 else 1)


def _is_due_since(scheduler: Any, entry: Entry, since: int) -> tuple[bool, float]:
    own = entry.last_run_at
    entry.last_run_at = in_zone_of(entry, since)
    try:
        due, wait = scheduler.is_due(entry)
    finally:
        entry.last_run_at = own
    return due, wait if isinstance(wait, int | float) else scheduler.max_interval
