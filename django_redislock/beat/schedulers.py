"""Schedulers that claim each tick before they send it."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import signal
import threading
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from time import monotonic
from typing import Any

from celery import beat, schedules

from ..exceptions import LockMisconfigured, LockUnavailable
from .ledger import Ledger
from .records import Record, from_microseconds, to_microseconds

logger = logging.getLogger("django_redislock")

Entry = Any  # Celery is untyped

_LONGEST_SLEEP = 5.0  # a tick that another beat gave back is noticed this soon
_SLEEP_WITHOUT_REDIS = 0.5
_SLEEP_IN_DOUBT = 0.1
_LONGEST_RETRY_PAUSE = 8.0  # longer, so that a beat whose broker works gets its turn
_REMIND_EVERY = 60.0
# Less is network delay. More is no drift, but a clock that was set, perhaps the server's.
_SKEW_CORRECTED = (0.25, 10.0)


@dataclass
class _Plan:
    """What was worked out from one entry and one record, in seconds."""

    entry: Entry = None
    record: Record | None = None
    skew: float = 0
    ask_at: float = -math.inf
    retry_at: float = -math.inf
    retry_pause: float = 0


class OncePerTickMixin:
    """Put this before a subclass of `celery.beat.Scheduler`.

    It replaces `tick()`, because Celery's heap can't follow ticks that other beats send.
    The methods without an underscore can be overridden to suit a scheduler's storage.
    """

    app: Any
    schedule: Any
    producer: Any
    max_interval: float

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._plans: dict[str, _Plan] = {}
        self._lead = 0.0
        self._published = False
        self._reported_at: float | None = None
        super().__init__(*args, **kwargs)

    @functools.cached_property
    def ledger(self) -> Ledger:
        name = self.app.conf.get("redislock_name") or self.app.main
        if not name:
            name = "celery"
            logger.warning(
                "The Celery app has no name, so it shares its ticks with any other unnamed app "
                "on this Redis. Name it, as in Celery('shop'), or set CELERY_REDISLOCK_NAME."
            )
        using = self.app.conf.get("redislock_using") or "default"
        for setting, value in (("NAME", name), ("USING", using)):
            if not isinstance(value, str):
                raise LockMisconfigured(f"CELERY_REDISLOCK_{setting} must be text, not {value!r}.")
        return Ledger(name, using)

    def recall(self, entry: Entry) -> Record:
        """What the scheduler's own storage says about the entry."""
        if entry.total_run_count:
            return Record.of_run(entry.last_run_at, entry.total_run_count)
        return Record.of_start(entry.last_run_at)

    def remember(self, records: Mapping[str, Record]) -> None:
        """Store these entries' records, for the case that beat restarts and Redis forgets."""
        entries = self.schedule
        for name, record in records.items():
            if entry := entries.get(name):
                entry.last_run_at = self._in_zone_of(entry, record.since)
                entry.total_run_count = record.runs
        self.sync()  # type: ignore[attr-defined]

    def entry_names(self, entries: Mapping[str, Entry]) -> Collection[str]:
        """The entries whose records must be kept."""
        return set(entries)

    def counts_from(self, entry: Entry, record: Record) -> Record:
        """The record by which the entry's next tick is due."""
        return record

    def take(self, entry: Entry, claim: Record) -> bool:
        """Called between claim and publish. False gives the tick back."""
        self.remember({entry.name: claim})
        return True

    def put_back(self, entry: Entry, record: Record) -> None:
        """Undo `take`, after publishing failed."""
        self.remember({entry.name: record})

    def tick(self) -> float:
        """Send what is due and ours. Returns the seconds to sleep."""
        try:
            sleep = self._send_due_entries()
        except LockUnavailable as error:
            if self._reported_at is None or monotonic() - self._reported_at >= _REMIND_EVERY:
                self._reported_at = monotonic()
                logger.error("Beat sends nothing until it can use Redis. %s", error)
            sleep = _SLEEP_WITHOUT_REDIS
        else:
            if self._reported_at is not None:
                self._reported_at = None
                logger.warning("Beat can use Redis again.")
        return min(sleep, _LONGEST_SLEEP, self.max_interval)

    def apply_async(self, *args: Any, **kwargs: Any) -> Any:
        # Celery's apply_entry logs a failure, and tells its caller nothing.
        result = super().apply_async(*args, **kwargs)  # type: ignore[misc]
        self._published = True
        return result

    def close(self) -> None:
        if ledger := vars(self).get("ledger"):
            ledger.close()
        super().close()  # type: ignore[misc]

    def _send_due_entries(self) -> float:
        entries = {entry.name: entry for entry in self.schedule.values()}
        self._plans = plans = {name: self._plans.get(name) or _Plan() for name in entries}
        server_time = self.ledger.update(self.entry_names(entries))
        self._lead = (to_microseconds(self.app.now()) - server_time) / 1e6
        loaded = {name: one for name, one in entries.items() if one is not plans[name].entry}
        self.ledger.offer({name: self.recall(entry) for name, entry in loaded.items()})
        if not self.ledger.sure:
            return _SLEEP_IN_DOUBT

        news = {}
        for name, plan in plans.items():
            if (record := self.ledger.get(name)) and record != plan.record:
                news[name] = plan.record = record
                plan.skew, plan.ask_at = self._skew_from(record), -math.inf
            if name in loaded:
                plan.entry, plan.ask_at = loaded[name], -math.inf
        if news:
            self.remember(news)

        for plan in plans.values():
            if plan.record and _wait_for(plan) <= 0:
                self._ask(plan, plan.record)
        return max(0, min(map(_wait_for, plans.values()), default=math.inf))

    def _ask(self, plan: _Plan, record: Record) -> None:
        now = _now(plan.entry) / 1e6
        try:
            wait = self._due_in(plan.entry, self.counts_from(plan.entry, record), plan.skew)
        except Exception:
            logger.exception("Beat can't work out when %r is due.", plan.entry.name)
            wait = math.inf
        if wait > 0:
            plan.ask_at = now + min(wait, self.max_interval)
            return
        # First, because it waits for the broker, and a claim would keep other beats waiting too.
        producer = self.producer
        with _shutdown_postponed():
            self._send(plan, record, producer)

    def _send(self, plan: _Plan, seen: Record, producer: Any) -> None:
        entry = plan.entry
        claim = self.ledger.claim(entry.name, seen, _now(entry), self._lead)
        if claim is None:
            return
        self._published = taken = False
        try:
            if taken := self.take(entry, claim):
                self.apply_entry(entry, producer=producer)  # type: ignore[attr-defined]
        finally:
            if self._published:
                plan.record, plan.skew, plan.retry_pause = claim, 0, 0
            else:
                self.ledger.give_back(entry.name, claim, seen)
                plan.retry_pause = min(2 * plan.retry_pause or 1, _LONGEST_RETRY_PAUSE)
                plan.retry_at = _now(entry) / 1e6 + plan.retry_pause
                if taken:
                    self.put_back(entry, seen)
                    logger.warning("Beat could not send %r, and gave the tick back.", entry.name)

    def _due_in(self, entry: Entry, record: Record, skew: float) -> float:
        # An interval is elapsed time, whoever's clock it began on. Other schedules name times
        # of day, and there the sender's clock says which of them it meant.
        elapsed = isinstance(entry.schedule, schedules.schedule) and not entry.schedule.relative
        since = record.since + (round(skew * 1e6) if elapsed and record.sent else 0)
        now = _now(entry)
        due, wait = self._is_due_since(entry, since)
        if not due:
            return max(wait, 1e-3)
        # Some schedules are due again the moment they have run: those that ignore the last
        # run, and Celery 5.5's in the hour that repeats. They get the pause that they ask for.
        in_repeated_hour = elapsed and from_microseconds(since).astimezone(self.app.timezone).fold
        if in_repeated_hour or (record.sent and self._is_due_since(entry, now + 1_000_000)[0]):
            return (since - now) / 1e6 + wait if wait > 0 else 1
        return 0

    def _is_due_since(self, entry: Entry, since: int) -> tuple[bool, float]:
        own, entry.last_run_at = entry.last_run_at, self._in_zone_of(entry, since)
        try:
            due, wait = self.is_due(entry)  # type: ignore[attr-defined]
        finally:
            entry.last_run_at = own
        return due, self.max_interval if wait is None else wait

    def _skew_from(self, record: Record) -> float:
        """How far our clock is ahead of the sender's."""
        skew = 0 if record.lead is None else self._lead - record.lead
        return skew if _SKEW_CORRECTED[0] < abs(skew) <= _SKEW_CORRECTED[1] else 0

    def _in_zone_of(self, entry: Entry, moment: int) -> datetime:
        return from_microseconds(moment).astimezone(entry.default_now().tzinfo or self.app.timezone)


class PersistentScheduler(OncePerTickMixin, beat.PersistentScheduler):  # type: ignore[misc]
    """Celery's default scheduler, for any number of beats."""

    def remember(self, records: Mapping[str, Record]) -> None:
        entries = self.schedule
        super().remember(records)
        self.schedule = entries  # or the file would be read and parsed again after each tick


def _now(entry: Entry) -> int:
    return to_microseconds(entry.default_now())


def _wait_for(plan: _Plan) -> float:
    return max(plan.ask_at, plan.retry_at) - _now(plan.entry) / 1e6


@contextlib.contextmanager
def _shutdown_postponed() -> Iterator[None]:
    """Celery's handlers exit on the spot, which would lose a tick that is claimed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, frame: received.append(number))
        for number in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
