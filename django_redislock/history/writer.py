"""Getting records into a history's store, on a thread of its own.

There are two batches. Callers add to the one that is filling, under the mutex, and the thread
alone changes the one that it is writing. The thread writes the first record at once, and then
one batch a second. It keeps a batch through an outage, since that is when leases are lost.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Hashable

from ..contract.messages import NoReply
from ..exceptions import LockUnavailable
from ..utils.clock import monotonic
from ..utils.threads import Daemon, Mutex, ThreadAlarm
from . import retention
from .batch import Batch, Entry
from .events import Event, Kind, encode
from .store import HOUR, CountedBy, HistoryStore, Tally

logger = logging.getLogger("django_redislock")

_PAUSE = 1.0
_LONGEST_PAUSE = 10.0  # after failures
_LONGEST_FLUSH = 1.0

_writers: weakref.WeakSet[Writer] = weakref.WeakSet()


class Writer:
    def __init__(self, store: HistoryStore, keep_for: float) -> None:
        self._store = store
        self._keep_for = keep_for
        self._pid = os.getpid()
        self._mutex = Mutex(threading.RLock())  # reentrant, for finalizers and signal handlers
        self._filling = Batch()
        self._writing = Batch()
        self._failures = 0  # in a row
        self._trimmed_at: dict[Kind | CountedBy, float] = {}
        self._closed = False
        self._has_work = ThreadAlarm()
        self._hurry = ThreadAlarm()
        self._thread = Daemon("history", self._run)
        _writers.add(self)

    # On callers' threads.

    def add_event(self, event: Event, id_: str | None = None) -> None:
        """With an id, it is stored once however many processes report it."""
        if self._is_open():
            with self._mutex:
                self._filling.add_event(event, id_)
            self._wake()

    def add_tally(self, tally: Tally) -> None:
        if self._is_open():
            with self._mutex:
                self._filling.add_tally(tally)
            self._wake()

    def _wake(self) -> None:
        self._has_work.ring()
        with contextlib.suppress(RuntimeError):  # no thread to be had: the next record tries
            self._thread.start()

    def flush(self) -> bool:
        """Wait a moment for what was recorded so far. Returns whether it is stored."""
        if not self._is_open():
            return False
        give_up_at = monotonic() + _LONGEST_FLUSH
        earlier_failures = self._failures
        with self._mutex:
            batches = (self._writing, self._filling)
        while any(batches):
            has_failed = self._failures > earlier_failures
            if has_failed or monotonic() >= give_up_at:
                return False
            self._hurry.ring()
            time.sleep(0.002)
        return True

    def close(self) -> None:
        self._closed = True
        self._has_work.ring()
        self._hurry.ring()

    def _is_open(self) -> bool:
        """A forked child's copy is its parent's to write."""
        return not self._closed and self._pid == os.getpid()

    # On the writer's thread. Each part leaves the batch once it is stored.

    def _run(self) -> None:
        while self._is_open():
            if not self._writing:
                with self._mutex:
                    self._writing = self._filling
                    self._filling = Batch()
            if self._writing:
                self._write()
                self._hurry.wait(min(_PAUSE * (1 + self._failures), _LONGEST_PAUSE))
            else:
                self._has_work.wait(HOUR)

    def _write(self) -> None:
        try:
            for kind, entries in self._writing.events.items():
                if entries:
                    self._write_events(kind, entries)
            for by, tallies in self._writing.tallies.items():
                if tallies:
                    self._write_tallies(by, tallies)
        except LockUnavailable as error:
            logger.debug("The history of locks can't be written for now: %s", error)
            self._failures += 1
        except Exception:
            logger.exception("Writing the history of locks failed.")
            self._writing = Batch()
            self._failures += 1
        else:
            self._failures = 0

    def _write_events(self, kind: Kind, entries: dict[Hashable, Entry]) -> None:
        texts = {entry.id: encode(entry.event) for entry in entries.values()}
        size = self._store.add_events(kind, texts)
        if self._should_trim(kind, is_full=size > retention.MOST_EVENTS):
            retention.trim_events(self._store, kind, oldest=time.time() - self._keep_for)
        entries.clear()

    def _write_tallies(self, by: CountedBy, tallies: dict[Hashable, Tally]) -> None:
        """Unlike events, tallies that may have been added must not be sent again."""
        try:
            size = self._store.add_tallies(by, list(tallies.values()))
        except NoReply:
            tallies.clear()
            raise
        try:
            if self._should_trim(by, is_full=size > retention.MOST_TALLIES):
                retention.trim_tallies(self._store, by, oldest=time.time() - self._keep_for)
        finally:
            tallies.clear()

    def _should_trim(self, part: Kind | CountedBy, is_full: bool) -> bool:
        is_due = monotonic() > self._trimmed_at.get(part, -math.inf) + HOUR
        if not (is_full or is_due):
            return False
        self._trimmed_at[part] = monotonic()
        return True


def flush_all() -> None:
    """For a process that is about to exit."""
    for writer in list(_writers):
        writer.flush()
