"""One name that this process has or is waiting for, and the signals that tell of it."""

from __future__ import annotations

import contextlib
import logging
import os
import weakref
from collections.abc import Callable

from django.dispatch import Signal

from .. import signals
from ..contract.messages import Terms
from ..utils import threads
from .keeper import Keeper
from .ticket import HOLDING, LOST, UNRELEASED, Ticket

logger = logging.getLogger("django_redislock")


class Hold:
    """It owns the name's ticket. A lease that re-enters a lock shares the earlier lease's hold."""

    __slots__ = (
        "__weakref__",
        "_asked_at",
        "_end_signal",
        "_proof",
        "_rest_until",
        "_within",
        "keeper",
        "leases",
        "name",
        "outlives_its_owner",
        "runner",
        "ticket",
        "watchers",
    )

    def __init__(
        self, keeper: Keeper, name: str, terms: Terms, runner: weakref.ref[object] | None = None
    ) -> None:
        self.keeper = keeper
        self.name = name
        self.runner = runner  # the thread or task that works under it
        # The id of each lease that needs it, and whether that lease's work is still running.
        self.leases: dict[int, bool] = {}
        self.watchers: list[Callable[[], None]] = []  # called as soon as it is lost
        self.outlives_its_owner = False  # if it is dropped unreleased, work may still be running
        # From the signal of its grant on: the signal of its end, which only one thread may send.
        self._end_signal: threads.Once | None = None
        self._rest_until = self._within = 0.0
        self._proof = ""
        self._asked_at = keeper.clock()
        shard = keeper.backend.shard_of(name)
        runner_id = id(runner()) if runner else 0
        self.ticket = keeper.table.new_ticket(name, terms, shard, weakref.ref(self), runner_id)

    def __del__(self) -> None:
        try:
            unreleased = self.ticket.state in UNRELEASED
        except AttributeError:  # a signal's exception has cut __init__ short
            return
        owes_a_signal = self._owes_end_signal()
        if (unreleased or owes_a_signal) and not self.inherited:
            self.keeper.drop(self.ticket, free=not self.outlives_its_owner)
            if owes_a_signal:
                self._report_soon(self._report_drop if unreleased else self.report_end)

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy of its parent's hold."""
        return self.keeper.backend.pid != os.getpid()

    @property
    def granted(self) -> bool:
        """Whether it has been granted and not yet given up. It may have been lost."""
        return self.ticket.state in (HOLDING, LOST)

    # What its release will do.

    def rest_for(self, min_hold: float) -> None:
        """Stay taken until this long after the grant."""
        self._rest_until = max(self._rest_until, self.ticket.granted_at + min_hold)

    def drop_lease(
        self, now: float, lease_id: int, min_hold: float, hand_over: tuple[float, str] | None
    ) -> Ticket | None:
        """For `Keeper.release`, which has the mutex. The last lease releases the ticket.

        `hand_over` says how long to stay taken after that, and for whoever has which proof.
        """
        if min_hold:
            self.rest_for(min_hold)
        if hand_over:
            self._within, self._proof = hand_over
        self.leases.pop(lease_id, None)
        if self.leases:
            return None
        rest_until = now + self._within if self._proof else self._rest_until
        if self.ticket.release(now, rest_until, self._proof):
            self.keeper.table.file(self.ticket)
        return self.ticket

    def lose(self) -> None:
        """Count it as lost, and report that on this thread."""
        grant_was_open = self._close_grant()  # or another thread would report it, a little later
        self.keeper.lose([self.ticket])
        if grant_was_open:
            self._announce_loss()

    def forget(self) -> None:
        """After its release, leave it to expire. This process will never put it back."""
        self.keeper.forget(self.ticket)

    # Signals. Each grant that is opened is closed by exactly one `lock_released` or `lock_lost`.

    def open_grant(self) -> None:
        self._end_signal = threads.Once()

    def report_grant(self) -> None:
        logger.debug("Lock %r was acquired, with fence %d.", self.name, self.ticket.fence)
        self._send(signals.lock_acquired)

    @property
    def has_unreported_end(self) -> bool:
        return self.ticket.state != HOLDING and self._owes_end_signal()

    def report_end(self) -> None:
        if not self._close_grant():
            return
        if self.ticket.lost:
            self._announce_loss()
        else:
            logger.debug("Lock %r was released.", self.name)
            self._send(signals.lock_released, held=self._age())

    def end_quietly(self) -> None:
        """Instead of `report_end()`, when no receiver and no log handler would hear of it."""
        if self.ticket.state != HOLDING:
            self._end_signal = None

    def report_loss_soon(self) -> None:
        """Called under the keeper's mutex, which must not wait for users' code."""
        for watcher in list(self.watchers):
            watcher()
        if self._owes_end_signal():
            self._report_soon(self.report_end)

    def _report_soon(self, report: Callable[[], None]) -> None:
        with contextlib.suppress(threads.NoThread):
            threads.report_soon(report)

    def _report_drop(self) -> None:
        if self.ticket.lost or not self.outlives_its_owner:
            self.report_end()
        elif self._close_grant():  # nothing renews it any more, so it is as good as lost
            self._record_loss()

    def _announce_loss(self) -> None:
        logger.error("Lock %r was lost after %.1f s.", self.name, self._age())
        self._record_loss()

    def _record_loss(self) -> None:
        self.keeper.backend.history.record_loss(self.name, self.ticket.terms, self._age())
        self._send(signals.lock_lost, held=self._age())

    def _age(self) -> float:
        return self.keeper.clock() - self.ticket.granted_at

    def _owes_end_signal(self) -> bool:
        signal = self._end_signal
        return signal is not None and not signal.claimed

    def _close_grant(self) -> bool:
        """True for the first thread to ask."""
        signal = self._end_signal
        return signal is not None and signal.claim()

    def _send(self, signal: Signal, **details: float) -> None:
        if signal.receivers:
            ticket = self.ticket
            signals.send(
                signal,
                name=self.name,
                using=self.keeper.backend.config.alias,
                key=ticket.terms.key,
                label=ticket.terms.label,
                id=ticket.id,
                fence=ticket.fence,
                waited=ticket.granted_at - self._asked_at,
                **details,
            )
