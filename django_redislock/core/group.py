"""The holds of one lease. Questions about them all take the same time however many they are."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any

from .. import signals
from ..exceptions import LockUnavailable
from . import callers
from .hold import Hold
from .ports import Port
from .ticket import HOLDING

logger = logging.getLogger("django_redislock")


class Group(list[Hold]):
    __slots__ = ("_fence", "_lost", "_revision", "_safe_until", "_sure_until")

    def __init__(self, holds: Iterable[Hold] = ()) -> None:
        self += holds
        self._revision = -1  # the answers stand until the keeper's count of revision moves on
        self._lost = False

    @property
    def sure(self) -> bool:
        """A lease that is neither sure nor lost is in doubt."""
        keeper = self[0].keeper
        if keeper.table.revision != self._revision or keeper.clock() >= self._sure_until:
            self._review()
        return keeper.clock() < self._sure_until and keeper.backend.pid == os.getpid()

    @property
    def lost(self) -> bool:
        keeper = self[0].keeper
        if not self._lost and (
            keeper.table.revision != self._revision or keeper.clock() >= self._safe_until
        ):
            self._review()
        return self._lost or keeper.backend.pid != os.getpid()

    @property
    def fence(self) -> int:
        if self[0].keeper.table.revision != self._revision:
            self._review()
        return self._fence

    @property
    def deadline(self) -> float:
        """When to look again whether it is lost, by the monotonic clock."""
        return min([0 if hold.ticket.lost else hold.ticket.kept_until for hold in self])

    def _review(self) -> None:
        keeper = self[0].keeper
        revision, now = keeper.table.revision, keeper.clock()
        sure_until = safe_until = math.inf
        fence = 0
        for hold in self:
            ticket = hold.ticket
            if ticket.fence > fence:
                fence = ticket.fence
            if ticket.lost or (now >= ticket.deadline and hold.lost):
                self._lost, sure_until = True, -math.inf
            elif ticket.state == HOLDING:
                if (until := ticket.sure_until) < sure_until:
                    sure_until = until
                if ticket.deadline < safe_until:
                    safe_until = ticket.deadline
        self._sure_until, self._safe_until, self._fence = sure_until, safe_until, fence
        self._revision = revision

    async def confirm(self, port: Port) -> None:
        """Wait until it is sure or lost."""
        while not (self.sure or self.lost):
            for hold in self:
                await callers.confirm(hold.keeper, hold.ticket, port)

    async def verify(self, port: Port) -> None:
        """Ask the store now about those that no other lease uses, so that `lost` is up to date."""
        try:
            if tickets := [hold.ticket for hold in self if len(hold.leases) == 1]:
                await callers.renew(self[0].keeper, tickets, port)
        except LockUnavailable as error:
            logger.warning("Lock %r can't be checked: %s", error.name, error)

    def take(
        self, give_up_at: float, port: Port, proof: str = "", ids: Sequence[str] = ()
    ) -> Coroutine[Any, Any, None]:
        """Get those granted that are not yet, with one fence for all. After an error, release them.

        With a `proof`, they take over the tickets of a hand-over, which have these `ids`.
        """
        tickets = [hold.ticket for hold in self]
        adopts = [(id_, proof) for id_ in ids] if proof else ()
        return callers.take(self[0].keeper, tickets, give_up_at, port, adopts)

    async def release_unused(self, port: Port, patient: bool = True) -> bool:
        """Release those that no lease or transaction needs, together. It is safe to repeat.

        Returns whether any of them all is lost.
        """
        keeper = self[0].keeper
        if keeper.backend.pid != os.getpid():
            return True
        ending = []
        with keeper.mutex:
            now = keeper.clock()
            for hold in self:
                if not (hold.leases or hold.transactions):
                    ending.append(hold.release(now))
        if ending:
            await callers.finish(keeper, ending, port, patient)
        anyone_asks = signals.lock_released.receivers or logger.isEnabledFor(logging.DEBUG)
        for hold in self:
            if lost := callers.is_lost(keeper, hold.ticket):
                self._lost = True
            if (anyone_asks or lost) and hold.has_news():
                await port.call(hold.report_end)
        return self._lost
