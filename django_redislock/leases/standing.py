"""Whether a lease still holds: it is sure, lost, or between the two and in doubt.

The keeper writes the tickets, and this only sums them up. The write guard asks before each
statement, so the sums are kept until their times have come or the keeper's table has changed.
A question then costs the same however many names the lease has, and makes no request.

A lease that is lost stays lost. One that is over keeps the answer that it had at its end.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

from ..core import callers
from ..core.hold import Hold
from ..core.ports import BLOCKING, Port, run_blocking
from ..core.ticket import HOLDING
from ..exceptions import LockLost
from .options import Options

_NAMES_IN_A_MESSAGE = 10


class Standing:
    __slots__ = (
        "_fence",
        "_lost",
        "_lost_at",
        "_revision",
        "_sure_until",
        "holds",
        "is_over",
        "keeper",
        "options",
    )

    def __init__(self, holds: Sequence[Hold], options: Options) -> None:
        self.holds = holds
        self.keeper = holds[0].keeper
        self.options = options
        self.is_over = False  # it has let go of its names, and knows whether it was lost
        self._lost = False
        self._revision = -1

    @property
    def name(self) -> str:
        return ", ".join(hold.name for hold in self.holds)

    @property
    def title(self) -> str:
        """Its names in quotes, for a message. A lease may have thousands."""
        shown = ", ".join(hold.name for hold in self.holds[:_NAMES_IN_A_MESSAGE])
        more = len(self.holds) - _NAMES_IN_A_MESSAGE
        return f"{shown!r} (and {more:,} more)" if more > 0 else repr(shown)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy. The child was never the holder."""
        return self.keeper.backend.pid != os.getpid()

    @property
    def sure(self) -> bool:
        if self._lost or self.is_over:
            return not self._lost
        keeper = self.keeper
        if keeper.table.revision != self._revision or keeper.clock() >= self._sure_until:
            self._review()
        return keeper.clock() < self._sure_until and not self.is_inherited

    @property
    def lost(self) -> bool:
        if self._lost or self.is_over:
            return self._lost
        keeper = self.keeper
        if keeper.table.revision != self._revision or keeper.clock() >= self._lost_at:
            self._review()
        return self._lost or self.is_inherited

    @property
    def fence(self) -> int:
        if self.keeper.table.revision != self._revision:
            self._review()
        return self._fence

    @property
    def deadline(self) -> float:
        """Until when the backend has promised to keep it, by the keeper's clock."""
        return 0 if self.lost else min([hold.ticket.kept_until for hold in self.holds])

    @property
    def lost_at(self) -> float:
        """When it will be lost unless it is renewed. It is in doubt between the two."""
        return 0 if self.lost else self._lost_at

    def _review(self) -> None:
        keeper = self.keeper
        revision = keeper.table.revision
        now = keeper.clock()
        fence = 0
        sure_until = math.inf
        lost_at = math.inf
        for hold in self.holds:
            ticket = hold.ticket
            fence = max(fence, ticket.fence)
            has_run_out = now >= ticket.deadline and (
                hold.inherited or callers.is_lost(keeper, ticket)
            )
            if has_run_out or ticket.lost:
                sure_until = -math.inf
                if not self.is_over:
                    self._lost = True
            elif ticket.state == HOLDING:
                sure_until = min(sure_until, ticket.sure_until)
                lost_at = min(lost_at, ticket.deadline)
        self._sure_until = sure_until
        self._lost_at = lost_at
        self._fence = fence
        self._revision = revision

    async def confirm(self, port: Port) -> None:
        """Wait until it is sure or lost."""
        while not (self.sure or self.lost):
            for hold in self.holds:
                await callers.confirm(self.keeper, hold.ticket, port)

    def wait_if_in_doubt(self) -> bool:
        """Wait while it is in doubt, and say whether it was. Raises `LockLost` if it is lost."""
        # A forked child can't learn what became of the lease.
        if self.sure or self.options.on_lost == "log" or self.is_inherited:
            return False
        run_blocking(self.confirm(BLOCKING))
        self.raise_if_lost()
        return True

    # Losses.

    def loss(self) -> LockLost:
        return LockLost(
            f"Lock {self.title} was lost while the work ran, so another holder may have run too.",
            name=self.name,
        )

    def raise_if_lost(self) -> None:
        if self.lost and self.options.on_lost == "raise":
            raise self.loss()

    def start_lost(self) -> None:
        """In place of asking for it, for work that goes ahead without its lock."""
        self._lost = True

    def overtaken(self) -> LockLost:
        """Our fence table has shown a later holder. Returns the error to raise."""
        self._lost = True
        self.keeper.lose([hold.ticket for hold in self.holds])
        return LockLost(
            f"Lock {self.title} was lost: the database has seen a later holder.", name=self.name
        )
