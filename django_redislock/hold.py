"""One lock that this process holds, shared by the leases and transactions that need it."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable
from time import monotonic

from django.dispatch import Signal

from . import signals, workers
from .backends.base import BaseBackend
from .backends.ticket import Ticket

logger = logging.getLogger("django_redislock")


class Hold:
    __slots__ = (
        "__weakref__",
        "_started_at",
        "_unreported",
        "backend",
        "leases",
        "rest_until",
        "ticket",
        "transactions",
        "watchers",
    )

    def __init__(
        self,
        backend: BaseBackend,
        name: str,
        mode: str,
        ttl: float,
        max_hold: float | None,
        label: str,
    ) -> None:
        self.backend = backend
        self.ticket = Ticket(self, name, mode, ttl, max_hold, label)
        # Lists, because appending and removing are atomic.
        self.leases: list[int] = []
        self.transactions: list[object] = []
        self.watchers: list[Callable[[], None]] = []
        self._unreported: list[bool] = []  # the end of a reported grant, for one thread to take
        self._started_at = monotonic()
        self.rest_until = 0.0

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy of its parent's hold."""
        return self.backend.pid != os.getpid()

    def rest_for(self, min_hold: float) -> None:
        self.rest_until = max(self.rest_until, self.ticket.granted_at + min_hold)

    def release_if_unused(self) -> None:
        if self.leases or self.transactions or self.inherited:
            return
        if self.backend.release(self.ticket, self.rest_until):
            if self.ticket.lost:
                self.report_loss()
            elif self._take_report():
                logger.debug("Lock %r was released.", self.ticket.name)
                self._send(signals.lock_released, held=monotonic() - self.ticket.granted_at)

    def report_grant(self) -> None:
        self._unreported = [True]
        logger.debug("Lock %r was acquired, with fence %d.", self.ticket.name, self.ticket.fence)
        self._send(signals.lock_acquired)

    def report_loss(self) -> None:
        if self._take_report():
            held = monotonic() - self.ticket.granted_at
            logger.error("Lock %r was lost after %.1f s.", self.ticket.name, held)
            self._send(signals.lock_lost, held=held)

    def report_loss_soon(self) -> None:
        """Called by the backend's threads, which must not wait for users' code."""
        for watcher in list(self.watchers):
            watcher()
        with contextlib.suppress(RuntimeError):  # no thread to be had: the owner will report it
            workers.report_soon(self.report_loss)

    def _take_report(self) -> bool:
        try:
            return self._unreported.pop()
        except IndexError:
            return False

    def _send(self, signal: Signal, **details: float) -> None:
        if signal.receivers:
            ticket = self.ticket
            signals.send(
                signal,
                name=ticket.name,
                using=self.backend.config.alias,
                label=ticket.label,
                fence=ticket.fence,
                waited=ticket.granted_at - self._started_at,
                **details,
            )
