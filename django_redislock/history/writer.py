"""Getting records into a history's store, on a thread of its own.

A caller only adds to a batch in memory, whose size is bounded. The thread writes the first
record at once, and then one batch a second. It keeps a batch through an outage, since that is
when leases are lost.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import secrets
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace

from ..contract.messages import NoReply
from ..exceptions import LockUnavailable
from ..utils.clock import monotonic
from ..utils.threads import Daemon, Mutex, ThreadAlarm
from . import retention
from .events import KINDS, Event, Kind, encode
from .store import HOUR, HistoryStore, Tally

logger = logging.getLogger("django_redislock")

OTHER_KEYS = "(other keys)"
_PAUSE = 1.0
_LONGEST_PAUSE = 10.0  # after failures
_LONGEST_FLUSH = 1.0
# What one batch takes. Busy callers beyond these still count towards contention.
_MOST_TALLIES = 500
_MOST_BUSY_EVENTS = 10  # for each key

_writers: weakref.WeakSet[Writer] = weakref.WeakSet()


class _Batch:
    def __init__(self) -> None:
        self.events: dict[Kind, dict[Hashable, tuple[str, Event]]] = {kind: {} for kind in KINDS}
        self.tallies: dict[tuple[int, str], Tally] = {}
        self._sizes: Counter[Hashable] = Counter()

    def __bool__(self) -> bool:
        return bool(self.tallies) or any(self.events.values())

    def add_event(self, event: Event, id_: str | None) -> None:
        events, subject = self.events[event.kind], id_ or (event.name, event.label)
        if known := events.get(subject):
            if not id_:
                events[subject] = known[0], replace(known[1], count=known[1].count + 1)
            return
        most = _MOST_BUSY_EVENTS if event.kind in ("timeout", "skipped") else math.inf
        if self._sizes[event.kind, event.key] < most and len(events) < retention.MOST_EVENTS:
            self._sizes[event.kind, event.key] += 1
            events[subject] = id_ or secrets.token_hex(16), event

    def add_tally(self, tally: Tally) -> None:
        if len(self.tallies) >= _MOST_TALLIES and (tally.hour, tally.key) not in self.tallies:
            tally.key = OTHER_KEYS
        if (known := self.tallies.setdefault((tally.hour, tally.key), tally)) is not tally:
            known.add(tally)


class Writer:
    def __init__(self, store: HistoryStore, keep_for: float) -> None:
        self._store = store
        self._keep_for = keep_for
        self._pid = os.getpid()
        self._mutex = Mutex(threading.RLock())  # reentrant, for finalizers and signal handlers
        self._filling = _Batch()
        self._writing = _Batch()
        self._failures = 0  # in a row
        self._trimmed_at: dict[str, float] = {}
        self._closed = False
        self._has_work = ThreadAlarm()
        self._hurry = ThreadAlarm()
        self._thread = Daemon("history", self._run)
        _writers.add(self)

    def add_event(self, event: Event, id_: str | None = None) -> None:
        """With an id, it is stored once however many processes report it."""
        self._add(lambda batch: batch.add_event(event, id_))

    def add_tally(self, tally: Tally) -> None:
        self._add(lambda batch: batch.add_tally(tally))

    def _add(self, add: Callable[[_Batch], None]) -> None:
        if self._is_open():
            with self._mutex:
                add(self._filling)
            self._has_work.ring()
            with contextlib.suppress(RuntimeError):  # no thread to be had: the next record tries
                self._thread.start()

    def flush(self) -> bool:
        """Wait a moment for what was recorded so far. Returns whether it is stored."""
        give_up_at, failures = monotonic() + _LONGEST_FLUSH, self._failures
        if not self._is_open():
            return False
        with self._mutex:
            batches = self._writing, self._filling
        while any(batches) and self._failures <= failures and monotonic() < give_up_at:
            self._hurry.ring()
            time.sleep(0.002)
        return not any(batches)

    def close(self) -> None:
        self._closed = True
        self._has_work.ring()
        self._hurry.ring()

    def _is_open(self) -> bool:
        """A forked child's copy is its parent's to write."""
        return not self._closed and self._pid == os.getpid()

    def _run(self) -> None:
        while self._is_open():
            if not self._writing:
                with self._mutex:
                    self._writing, self._filling = self._filling, _Batch()
            if not self._writing:
                self._has_work.wait(HOUR)
                continue
            try:
                self._write(self._writing)
                self._failures = 0
            except LockUnavailable as error:
                logger.debug("The history of locks can't be written for now: %s", error)
                self._failures += 1
            except Exception:
                logger.exception("Writing the history of locks failed.")
                self._writing = _Batch()
                self._failures += 1
            self._hurry.wait(min(_PAUSE * (1 + self._failures), _LONGEST_PAUSE))

    def _write(self, batch: _Batch) -> None:
        """Each part leaves the batch once it is stored."""
        store, oldest = self._store, time.time() - self._keep_for
        for kind, events in batch.events.items():
            if events:
                size = store.add_events(kind, {id_: encode(one) for id_, one in events.values()})
                if self._should_trim(kind, size > retention.MOST_EVENTS):
                    retention.trim_events(store, kind, oldest)
                events.clear()
        if batch.tallies:
            try:
                size = store.add_tallies(list(batch.tallies.values()))
            except NoReply:  # they may have been added, and must not count twice
                batch.tallies.clear()
                raise
            try:
                if self._should_trim("tallies", size > retention.MOST_TALLIES):
                    retention.trim_tallies(store, oldest)
            finally:
                batch.tallies.clear()

    def _should_trim(self, part: str, is_full: bool) -> bool:
        if due := is_full or monotonic() > self._trimmed_at.get(part, -math.inf) + HOUR:
            self._trimmed_at[part] = monotonic()
        return due


def flush_all() -> None:
    """For a process that is about to exit."""
    for writer in list(_writers):
        writer.flush()
