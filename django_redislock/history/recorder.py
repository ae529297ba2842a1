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
from .store import HOUR, CountedBy, HistoryStore, Tally, digest, hour_of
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

    def record_wait(self, terms: Terms, waited: float, name: str) -> None:
        """It stood in a queue, and then got its lock."""
        self._count(name, terms, waited, got_it=True)

    def record_busy(
        self, name: str | None, terms: Terms, waited: float, holder: HolderInfo | None
    ) -> None:
        """It was turned away. `waited` is 0 unless it was willing to wait."""
        self._count(name or "", terms, waited, got_it=False)
        if waited:
            self._record_ours(
                "timeout", name, terms.label, terms.key, seconds=waited, holder=_who(holder)
            )

    def record_skip(
        self, name: str | None, label: str, key: str, holder: HolderInfo | None
    ) -> None:
        self._record_ours("skipped", name, label, key, holder=_who(holder))

    def record_loss(self, name: str, terms: Terms, held: float) -> None:
        self._record_ours("lost", name, terms.label, terms.key, seconds=held)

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
        self._record_theirs("expired", name, holder, ago=-(holder.expires_in or 0))

    def record_forced_release(self, name: str, holder: HolderInfo, by: str | None) -> None:
        self._record_theirs("forced", name, holder, by=by)

    def record_forgetting(self, epoch: Epoch) -> None:
        """This epoch has taken the place of an earlier one. Any number of processes may say so."""
        if not self._writer:
            return
        began = epoch.id / 1e6
        event = Event(
            time=utc(began),
            kind="forgot",
            name=None,
            host=socket.gethostname(),
            pid=os.getpid(),
            label=None,
            server=epoch.address,
        )
        self._writer.add_event(event, id_=digest(epoch.address, began // _SAME_FORGETTING))

    # Reading. It raises `LockUnavailable` if the store can't be reached.

    def events(self, within: float) -> list[Event]:
        """Those of the last so many seconds, newest first."""
        if not self.store:
            return []
        self.flush()
        oldest = time.time() - min(within, self.keep_for)
        events = [event for kind in KINDS for event in read_events(self.store, kind).values()]
        recent = [event for event in events if event.time.timestamp() >= oldest]
        return sorted(recent, key=lambda event: event.time, reverse=True)

    def tallies(self, within: float, by: CountedBy = "key") -> list[Tally]:
        """Those whose hour reaches into the last so many seconds."""
        if not self.store:
            return []
        self.flush()
        oldest = time.time() - min(within, self.keep_for)
        return [tally for tally in self.store.tallies(by) if tally.hour + HOUR > oldest]

    def flush(self) -> bool:
        """Wait a moment for this process's records. Returns whether they are all stored."""
        return not self._writer or self._writer.flush()

    def close(self) -> None:
        """Drop what is not yet stored, and record no more."""
        if self._writer:
            self._writer.close()

    def _count(self, name: str, terms: Terms, waited: float, got_it: bool) -> None:
        if not self._writer:
            return
        tally = Tally(
            hour=hour_of(time.time()),
            key=printable(terms.key)[:_LONGEST_KEY],
            waited=int(got_it),
            turned_away=int(not got_it),
            total_wait=waited,
            longest_wait=waited,
            name=name,
        )
        self._writer.add_tally(tally)

    def _record_ours(
        self, kind: Kind, name: str | None, label: str, key: str, **details: Any
    ) -> None:
        if not self._writer:
            return
        event = Event(
            time=utc(time.time()),
            kind=kind,
            name=name,
            host=socket.gethostname(),
            pid=os.getpid(),
            label=label,
            key=key[:_LONGEST_KEY],
            **details,
        )
        self._writer.add_event(event)

    def _record_theirs(
        self, kind: Kind, name: str, holder: HolderInfo, ago: float = 0, by: str | None = None
    ) -> None:
        if not self._writer:
            return
        event = Event(
            time=utc(time.time() - ago),
            kind=kind,
            name=name,
            host=holder.host,
            pid=holder.pid,
            label=holder.label,
            seconds=None if holder.held_for is None else holder.held_for - ago,
            by=by,
            in_transit=holder.in_transit,
        )
        # Another program's key has neither a fence nor an id that is used only once.
        grant = holder.fence or time.time()
        self._writer.add_event(event, id_=digest(name, holder.id, grant))


def _who(holder: HolderInfo | None) -> str | None:
    return str(holder) if holder else None
