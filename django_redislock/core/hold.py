"""One lock that this process holds, shared by the leases and transactions that need it."""

from __future__ import annotations

import contextlib
import logging
import os
import weakref
from collections.abc import Callable

from django.dispatch import Signal

from .. import signals
from ..backends.base import BaseBackend
from ..backends.messages import Terms
from ..utils import threads
from . import callers
from .process import keeper_of
from .ticket import HOLDING, LOST, WAITING, Ticket

logger = logging.getLogger("django_redislock")


class Hold:
    __slots__ = (
        "__weakref__",
        "_rest_until",
        "_started_at",
        "_transit",
        "_unreported",
        "backend",
        "keeper",
        "leases",
        "name",
        "outlives_its_owner",
        "terms",
        "ticket",
        "transactions",
        "watchers",
    )

    def __init__(self, backend: BaseBackend, name: str, terms: Terms) -> None:
        self.backend = backend
        self.name = name
        self.terms = terms
        # Lists, because appending and removing are atomic.
        self.leases: list[int] = []
        self.transactions: list[object] = []
        self.watchers: list[Callable[[], None]] = []
        self._unreported: list[bool] = []  # the end of a reported grant, for one thread to take
        self.outlives_its_owner = False  # if it is dropped unreleased, work may still be running
        self._rest_until = 0.0
        self._transit = (0.0, "")
        self.keeper = keeper = keeper_of(backend)
        self._started_at = keeper.clock()
        self.ticket = keeper.table.new_ticket(
            name, terms, backend.shard_of(name), weakref.ref(self)
        )

    def __del__(self) -> None:
        ticket = getattr(self, "ticket", None)  # a signal's exception can cut __init__ short
        if ticket and ticket.state in (WAITING, HOLDING, LOST) and not self.inherited:
            self.keeper.drop(ticket, free=not self.outlives_its_owner)

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy of its parent's hold."""
        return self.backend.pid != os.getpid()

    @property
    def id(self) -> str:
        return self.ticket.id

    @property
    def fence(self) -> int:
        return self.ticket.fence

    @property
    def granted(self) -> bool:
        """Whether it has been granted and not yet given up. It may have been lost."""
        return self.ticket.state in (HOLDING, LOST)

    @property
    def lost(self) -> bool:
        """Whether someone else may have, or may have had, the lock. This never changes back."""
        return self.inherited or callers.is_lost(self.keeper, self.ticket)

    def lose(self) -> None:
        """Lose it at once, as tests need to."""
        unreported = self._take_report()  # or another thread would report it, a little later
        with self.keeper.mutex:
            self.ticket.lose()
            self.keeper.table.file(self.ticket)
        if unreported:
            self._announce_loss()
        self.backend.force_release(self.name, self.id)

    def rest_for(self, min_hold: float) -> None:
        self._rest_until = max(self._rest_until, self.ticket.granted_at + min_hold)

    def hand_over(self, within: float, proof: str) -> None:
        """Once it is released, it waits this long for whoever has the proof."""
        self._transit = within, proof

    def release(self, now: float) -> Ticket:
        """Under the keeper's mutex."""
        within, proof = self._transit
        if self.ticket.release(now, now + within if proof else self._rest_until, proof):
            self.keeper.table.file(self.ticket)
        return self.ticket

    def begin(self) -> None:
        """Its caller's work starts, so its end is to be reported."""
        self._unreported = [True]

    def forget(self) -> None:
        """After its release, leave it to expire. This process will never put it back."""
        with self.keeper.mutex:
            self.ticket.finish()
            self.keeper.table.file(self.ticket)

    def report_grant(self) -> None:
        logger.debug("Lock %r was acquired, with fence %d.", self.name, self.fence)
        self._send(signals.lock_acquired)

    def has_news(self) -> bool:
        """Whether a grant that was reported has ended, and that is still to be reported."""
        return bool(self._unreported) and self.ticket.state != HOLDING

    def report_end(self) -> None:
        if self.ticket.lost:
            self.report_loss()
        elif self._take_report():
            logger.debug("Lock %r was released.", self.name)
            self._send(signals.lock_released, held=self._age())

    def report_loss(self) -> None:
        if self._take_report():
            self._announce_loss()

    def report_loss_soon(self) -> None:
        """Called under the keeper's mutex, which must not wait for users' code."""
        for watcher in list(self.watchers):
            watcher()
        with contextlib.suppress(RuntimeError):  # no thread to be had: the owner will report it
            if self._unreported:
                threads.report_soon(self.report_loss)

    def _announce_loss(self) -> None:
        logger.error("Lock %r was lost after %.1f s.", self.name, self._age())
        self._send(signals.lock_lost, held=self._age())

    def _age(self) -> float:
        return self.keeper.clock() - self.ticket.granted_at

    def _take_report(self) -> bool:
        try:
            return self._unreported.pop()
        except IndexError:
            return False

    def _send(self, signal: Signal, **details: float) -> None:
        if signal.receivers:
            signals.send(
                signal,
                name=self.name,
                using=self.backend.config.alias,
                key=self.terms.key,
                label=self.terms.label,
                id=self.id,
                fence=self.fence,
                waited=self.ticket.granted_at - self._started_at,
                **details,
            )
