"""A backend's history, as the rest of the package uses it.

The `record_` methods never raise, do no I/O and run none of a user's code, so they can be
called on an event loop or under a mutex.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import socket
import time
from typing import Any

from ..contract.info import HolderInfo
from ..contract.messages import Epoch, Terms
from ..utils.text import printable
from ..utils.threads import report_soon
from .events import KINDS, Event, Kind, read_events, utc
from .store import HOUR, HistoryStore, Tally, digest
from .writer import Writer

logger = logging.getLogger("django_redislock")

_LONGEST_KEY = 200
_SAME_FORGETTING = 5  # seconds, within which the shards of one server begin their new epochs


class History:
    def __init__(self, store: HistoryStore | None = None, keep_for: float = 0) -> None:
        """Without a store, or for 0 seconds, it keeps nothing."""
        self.keep_for = keep_for if store else 0
        self.store = store if keep_for else None
        self._writer = Writer(self.store, keep_for) if self.store else None

    # What happened to a caller in this process.

    def record_wait(self, terms: Terms, waited: float, name: str = "") -> None:
        """It stood in a queue, and then got its lock."""
        self._count(terms, waited, got_it=True)

    def record_busy(
        self, name: str | None, terms: Terms, waited: float, holder: HolderInfo | None
    ) -> None:
        """It was turned away. `waited` is 0 unless it was willing to wait."""
        self._count(terms, waited, got_it=False)
        if waited:
            self._ours("timeout", name, terms.label, terms.key, seconds=waited, holder=_who(holder))

    def record_skip(
        self, name: str | None, label: str, key: str, holder: HolderInfo | None
    ) -> None:
        self._ours("skipped", name, label, key, holder=_who(holder))

    def record_loss(self, name: str, terms: Terms, held: float) -> None:
        self._ours("lost", name, terms.label, terms.key, seconds=held)

    # What happened to a holder anywhere.

    def record_expiry(self, name: str, holder: HolderInfo) -> None:
        """Its ticket was dropped after its lease ran out, so its `expires_in` is negative."""
        if holder.resting:  # that is how a `min_hold` ends
            return
        text = "Lock %r expired without a release by %s, which has died or stalled."
        if holder.in_transit:
            text = "Lock %r expired on its way to a task, from %s."
        with contextlib.suppress(RuntimeError):  # no thread to be had
            report_soon(functools.partial(logger.warning, text, name, holder))
        self._theirs("expired", name, holder, ago=-(holder.expires_in or 0))

    def record_forced_release(self, name: str, holder: HolderInfo, by: str | None) -> None:
        self._theirs("forced", name, holder, by=by)

    def record_forgetting(self, epoch: Epoch) -> None:
        """This epoch has taken the place of an earlier one. Any number of processes may say so."""
        if self._writer:
            began = epoch.id / 1e6
            event = Event(
                utc(began), "forgot", None, socket.gethostname(), os.getpid(), None,
                server=epoch.address,
            )  # fmt: skip
            self._writer.add_event(event, digest(epoch.address, began // _SAME_FORGETTING))

    # Reading. It raises `LockUnavailable` if the store can't be reached.

    def events(self, within: float) -> list[Event]:
        """Those of the last so many seconds, newest first."""
        if not (store := self._flushed_store()):
            return []
        oldest = time.time() - min(within, self.keep_for)
        events = [event for kind in KINDS for event in read_events(store, kind).values()]
        recent = [event for event in events if event.time.timestamp() >= oldest]
        return sorted(recent, key=lambda event: event.time, reverse=True)

    def tallies(self, within: float) -> list[Tally]:
        """Those whose hour reaches into the last so many seconds."""
        if not (store := self._flushed_store()):
            return []
        oldest = time.time() - min(within, self.keep_for)
        return [tally for tally in store.tallies() if tally.hour + HOUR > oldest]

    def flush(self) -> bool:
        """Wait a moment for this process's records. Returns whether they are all stored."""
        return not self._writer or self._writer.flush()

    def close(self) -> None:
        """Drop what is not yet stored, and record no more."""
        if self._writer:
            self._writer.close()

    def _flushed_store(self) -> HistoryStore | None:
        self.flush()
        return self.store

    def _count(self, terms: Terms, waited: float, got_it: bool) -> None:
        if self._writer:
            hour, key = int(time.time()) // HOUR * HOUR, printable(terms.key)[:_LONGEST_KEY]
            self._writer.add_tally(Tally(hour, key, int(got_it), int(not got_it), waited, waited))

    def _ours(self, kind: Kind, name: str | None, label: str, key: str, **details: Any) -> None:
        if self._writer:
            who = socket.gethostname(), os.getpid(), label
            event = Event(utc(time.time()), kind, name, *who, key[:_LONGEST_KEY], **details)
            self._writer.add_event(event)

    def _theirs(
        self, kind: Kind, name: str, holder: HolderInfo, ago: float = 0, by: str | None = None
    ) -> None:
        if self._writer:
            event = Event(
                utc(time.time() - ago),
                kind,
                name,
                holder.host,
                holder.pid,
                holder.label,
                seconds=holder.held_for and holder.held_for - ago,
                by=by,
                in_transit=holder.in_transit,
            )
            # Another program's key has neither a fence nor an id that is used only once.
            self._writer.add_event(event, digest(name, holder.id, holder.fence or time.time()))


def _who(holder: HolderInfo | None) -> str | None:
    return str(holder) if holder else None
