"""The loop that claims each tick before it sends it.

Every beat works out for itself when an entry is due, from the entry's latest record. The ledger
owns the records, and lets only one beat replace each with a claim. That beat sends the tick, or
gives the claim back. The scheduler owns the entries, and a plan for each that says when to look.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import math
import signal
import threading
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import redis
from billiard import current_process  # type: ignore[import-untyped]
from celery.beat import SchedulingError
from kombu.exceptions import OperationalError

from ..exceptions import LockMisconfigured, LockUnavailable
from ..utils.clock import monotonic
from .ledger import Ledger
from .records import Record, to_microseconds
from .timing import Entry, due_in, in_zone_of, now_of
from .unique import sender_of

logger = logging.getLogger("django_redislock")

_LONGEST_SLEEP = 5.0  # a tick that another beat gave back is noticed this soon
_SLEEP_WITHOUT_REDIS = 0.5
_SLEEP_DURING_GRACE = 0.1
_PAUSE_WHEN_UNCONFIRMED = 1.0
_LONGEST_RETRY_PAUSE = 8.0  # above _LONGEST_SLEEP, so a beat whose broker works gets a turn
# Clock skew in this range is corrected. Less can't be told from network delay, and more
# means that a clock was reset, which may be the server's.
_LEAST_SKEW = 0.25
_MOST_SKEW = 10.0
_REMIND_EVERY = 60.0
# redis-py's errors come from a result backend. kombu wraps the broker's.
_TRANSIENT = (OperationalError, OSError, redis.ConnectionError, redis.TimeoutError)


@dataclass
class _Plan:
    """When to check an entry next, as worked out from its record. Times are in seconds."""

    entry: Entry = None
    record: Record | None = None
    skew: float = 0
    check_at: float = -math.inf
    retry_at: float = -math.inf
    retry_pause: float = 0
    reported: Record | None = None  # the latest claim whose failure was logged
    fault: str | None = None  # the schedule's error, as last logged

    @property
    def wake_at(self) -> float:
        return max(self.check_at, self.retry_at)

    def follow_own_tick(self, claim: Record) -> None:
        self.record = claim
        self.skew = 0
        self.retry_pause = 0
        self.reported = None

    def back_off(self, now: float) -> None:
        """After a tick that could not be sent."""
        self.retry_pause = min(2 * self.retry_pause or 1, _LONGEST_RETRY_PAUSE)
        self.retry_at = now + self.retry_pause


class _NotPublished(BaseException):
    """Not an Exception, which Celery's `apply_entry` would log and hide from its caller."""


class Outage:
    """Logs that a server can't be used, once a minute, and then that it is back."""

    def __init__(self, began: str, ended: str, level: int = logging.ERROR) -> None:
        self._began = began
        self._ended = ended
        self._level = level
        self._reported_at: float | None = None

    def report(self, error: Exception) -> None:
        if self._reported_at is None or monotonic() - self._reported_at >= _REMIND_EVERY:
            self._reported_at = monotonic()
            logger.log(self._level, "%s %s", self._began, error)

    def end(self) -> None:
        if self._reported_at is not None:
            self._reported_at = None
            logger.warning(self._ended)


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
        if current_process().name == "Beat":
            # A worker's embedded beat has just closed the descriptors that it inherited. Garbage
            # that owned them would close those numbers again later, when our files have them.
            gc.collect()
        self._plans: dict[str, _Plan] = {}
        self._merged: dict[str, Entry] = {}
        self._lead = 0.0
        self._sending = False
        self._redis_outage = Outage(
            "Beat sends nothing until it can use Redis.", "Beat can use Redis again."
        )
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
        entries = _by_name(self.schedule)
        for name, record in records.items():
            if entry := entries.get(name):
                with contextlib.suppress(Exception):  # a faulty clock, which `_send_if_due` reports
                    entry.last_run_at = in_zone_of(entry, record.since)
                    entry.total_run_count = record.runs
        self.sync()  # type: ignore[attr-defined]

    def entry_names(self, entries: Mapping[str, Entry]) -> Collection[str]:
        """The entries whose records must be kept."""
        return set(entries)

    def reconcile(self, entries: Mapping[str, Entry]) -> Mapping[str, Entry]:
        """Bring people's changes into the records. Returns the entries that may be sent."""
        return entries

    def next_record(self, entry: Entry, seen: Record) -> Record | None:
        """The record to claim for an entry that is due, or None to leave it for now."""
        return seen.claimed(now_of(entry), lead=round(self._lead, 3), row=None)

    def finish(self, name: str, entry: Entry, claim: Record) -> None:
        """Called when a tick has been published, or never can be."""

    def check_entry(self, entry: Entry) -> None:
        """Raise if an entry of `beat_schedule` can't be used."""
        self.recall(entry)

    def merge_inplace(self, entries: Mapping[str, Any]) -> None:
        sound = {}
        for name, fields in entries.items():
            try:
                self.check_entry(self.Entry(**dict(fields, name=name, app=self.app)))  # type: ignore[attr-defined]
            except Exception:
                logger.exception("Beat skips the faulty entry %r.", name)
            else:
                sound[name] = fields
        super().merge_inplace(sound)  # type: ignore[misc]

    def tick(self) -> float:
        """Send what is due and ours. Returns the seconds to sleep."""
        try:
            sleep = self._send_due_entries()
        except LockUnavailable as error:
            self._redis_outage.report(error)
            sleep = _SLEEP_WITHOUT_REDIS
        else:
            self._redis_outage.end()
        return min(sleep, _LONGEST_SLEEP, self.max_interval)

    def apply_async(
        self, entry: Entry, producer: Any = None, advance: bool = True, **kwargs: Any
    ) -> Any:
        try:
            if send_once := sender_of(self.app.tasks.get(entry.task), entry, producer):
                if advance:
                    self.reserve(entry)  # type: ignore[attr-defined]
                return send_once()
            return super().apply_async(entry, producer, advance, **kwargs)  # type: ignore[misc]
        except SchedulingError as error:
            if self._sending and _is_transient(error):
                raise _NotPublished(error) from error
            raise

    def close(self) -> None:
        if ledger := vars(self).get("ledger"):
            ledger.close()
        super().close()  # type: ignore[misc]

    def _now(self) -> float:
        return to_microseconds(self.app.now()) / 1e6

    def _send_due_entries(self) -> float:
        entries = _by_name(self.schedule)
        server_time = self.ledger.update(self.entry_names(entries))
        self._lead = self._now() - server_time / 1e6
        loaded = [name for name, entry in entries.items() if entry is not self._merged.get(name)]
        self.ledger.merge({name: self.recall(entries[name]) for name in loaded})
        self._merged = entries
        if not self.ledger.sure:
            return _SLEEP_DURING_GRACE

        self._plan(self.reconcile(entries))
        now = self._now()
        for name, plan in self._plans.items():
            if plan.record and plan.wake_at <= now:
                self._send_if_due(name, plan, plan.record)
        wake_at = min((plan.wake_at for plan in self._plans.values()), default=math.inf)
        return max(0, wake_at - self._now())

    def _plan(self, entries: Mapping[str, Entry]) -> None:
        self._plans = {name: self._plans.get(name) or _Plan() for name in entries}
        changed = {}
        for name, plan in self._plans.items():
            if (record := self.ledger.get(name)) and record != plan.record:
                changed[name] = record
                plan.record = record
                plan.skew = self._skew_from(record)
                plan.check_at = -math.inf
            if entries[name] is not plan.entry:
                plan.entry = entries[name]
                plan.check_at = -math.inf
        if changed:
            self.remember(changed)

    def _send_if_due(self, name: str, plan: _Plan, seen: Record) -> None:
        now = self._now()
        try:
            wait = min(due_in(self, plan.entry, seen, plan.skew), self.max_interval)
            plan.fault = None
        except Exception as error:
            if plan.fault != repr(error):
                logger.exception("Beat can't work out when %r is due.", name)
            plan.fault = repr(error)
            wait = self.max_interval
        if wait > 0:
            plan.check_at = now + wait
            return
        # Connect before claiming: a claim would hold up other beats while this waits for a broker.
        producer = self.producer
        if not (tick := self.next_record(plan.entry, seen)):
            plan.check_at = now + _PAUSE_WHEN_UNCONFIRMED
            return
        with _shutdown_postponed():
            if claim := self.ledger.claim(name, seen, tick):
                self._send(name, plan, seen, claim, producer)

    def _send(self, name: str, plan: _Plan, seen: Record, claim: Record, producer: Any) -> None:
        sent = False
        try:
            self._sending = True
            self.remember({name: claim})
            self.apply_entry(plan.entry, producer=producer)  # type: ignore[attr-defined]
            sent = True
        except _NotPublished as error:
            self._report_once_a_tick(name, plan, claim, error)
        finally:
            self._sending = False
            if sent:
                plan.follow_own_tick(claim)
                self.finish(name, plan.entry, claim)
            else:
                self.remember({name: seen})
                self.ledger.give_back(name, claim, seen)
                plan.back_off(self._now())

    def _report_once_a_tick(
        self, name: str, plan: _Plan, claim: Record, error: _NotPublished
    ) -> None:
        """Log one error for each tick, since a broker may refuse an entry for good."""
        level = logging.DEBUG
        if not plan.reported or due_in(self, plan.entry, plan.reported, 0) <= 0:
            level = logging.ERROR
            plan.reported = claim
        message = "Beat could not send %r, and gave the tick back to be tried again. %s"
        logger.log(level, message, name, error, exc_info=error.__cause__)

    def _skew_from(self, record: Record) -> float:
        """How far our clock is ahead of the sender's."""
        skew = 0 if record.lead is None else self._lead - record.lead
        return skew if _LEAST_SKEW < abs(skew) <= _MOST_SKEW else 0


def _is_transient(error: BaseException | None) -> bool:
    """Whether publishing failed for a reason outside the entry, so that a retry can work."""
    while error and not isinstance(error, _TRANSIENT):
        error = error.__context__
    return error is not None


def record_name(name: Any) -> Any:
    """Celery takes any key for an entry's name. A record's name must come back from JSON."""
    return name if isinstance(name, str | int | float) else str(name)


def _by_name(schedule: Mapping[Any, Entry]) -> dict[str, Entry]:
    return {record_name(entry.name): entry for entry in schedule.values()}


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
