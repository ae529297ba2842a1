"""The state of one lease, from its request until nothing needs its names any more.

A lease is *running* until `end()` is called. Whoever ends it names the transactions that are
open at that moment, and they keep its names taken until they have ended too. Then each name is
released, unless another lease of this process shares its hold.

    take() -> running -> end() -> kept by transactions -> transaction_ended() -> over
                           `------------------------------------------------------^

A lease can be lost at any point before it is over, and that never changes back.

Only this module writes a lease's fields. It takes its time from the keeper and does its I/O
through a port, so the same code runs in a thread, on an event loop and in the simulation.
"""

from __future__ import annotations

import dataclasses
import logging
import math
import os
import weakref
from collections.abc import Coroutine, Iterator, Sequence
from typing import Any

from .. import signals
from ..core import callers
from ..core.hold import Hold
from ..core.ports import BLOCKING, Port, run_blocking
from ..core.ticket import ENDED, HOLDING
from ..exceptions import LockBusy, LockLost, LockUnavailable
from ..orm.fence import CommitFence, LeaseRows, MinHoldMemory
from ..orm.transaction import ABANDONED, SUCCEEDED, Connection, Ending, Transaction
from .options import Options

logger = logging.getLogger("django_redislock")

_leases: set[weakref.ref[LeaseState]] = set()


def all_leases() -> Iterator[LeaseState]:
    return filter(None, [ref() for ref in list(_leases)])


class LeaseState:
    __slots__ = (
        "__weakref__",
        "_by_name",
        "_fence",
        "_hand_over",
        "_lost",
        "_lost_at",
        "_over",
        "_revision",
        "_sure_until",
        "_transactions",
        "_waits_for_verdict",
        "commit_fence",
        "has_scope",
        "holds",
        "keeper",
        "min_hold",
        "options",
        "rows",
        "running",
    )

    def __init__(self, holds: Sequence[Hold], options: Options) -> None:
        self.holds = holds
        self.keeper = holds[0].keeper
        self.options = options
        self.running = [True]  # a list, so that only one of several threads can end it
        self.has_scope = False  # a scope is going to end it
        self.min_hold = options.min_hold  # counted from the grant, and 0 once the work has failed
        self.rows: LeaseRows | None = None  # in our table
        self.commit_fence: CommitFence | None = None  # the same, if they fence its commits
        self._hand_over: tuple[float, str] | None = None
        self._transactions: Sequence[Transaction] = ()
        self._waits_for_verdict = True
        self._lost = self._over = False
        self._by_name: dict[str, Hold] | None = None
        self._revision = -1
        _leases.add(weakref.ref(self, _leases.discard))

    @property
    def name(self) -> str:
        return ", ".join(hold.name for hold in self.holds)

    def hold_named(self, name: str) -> Hold | None:
        if self._by_name is None:
            self._by_name = {hold.name: hold for hold in self.holds}
        return self._by_name.get(name) if self.running else None

    # The beginning.

    def take(
        self, give_up_at: float, port: Port, adopts: Sequence[tuple[str, str]] = ()
    ) -> Coroutine[Any, Any, None]:
        """Get the names granted that are not yet, with one fence for all. After an error, end it.

        `adopts` has, for each name, the id and the proof of a hand-over that it takes over.
        """
        tickets = []
        for hold in self.holds:
            hold.leases[id(self)] = True
            tickets.append(hold.ticket)
        rides_out = self.options.on_unavailable == "raise"
        return callers.take(self.keeper, tickets, give_up_at, port, adopts, rides_out)

    @property
    def was_turned_away(self) -> bool:
        """Whether it asked for one name and was refused, so that there is nothing to end."""
        ticket = self.holds[0].ticket
        return len(self.holds) == 1 and ticket.state == ENDED and not ticket.fence

    def reenter(self) -> LeaseState:
        """Another lease on the same holds, with an end of its own and no `min_hold`."""
        inner = LeaseState(self.holds, dataclasses.replace(self.options, min_hold=0))
        inner.rows = inner.commit_fence = self.commit_fence and self.commit_fence.share()
        for hold in self.holds:
            hold.leases[id(inner)] = True
        return inner

    def enter_table(self) -> bool:
        """False if our table remembers a `min_hold`. A fenced lease shuts earlier holders out."""
        if self.options.fenced:
            self.commit_fence = CommitFence(self.holds, self.options.fenced)
        self.rows = self.commit_fence or MinHoldMemory(self.holds)
        refused = self.rows.enter()
        for hold in self.holds:
            if hold.name not in refused:
                continue
            if (rest := refused[hold.name]) is None:
                raise self._overtaken()
            if len(hold.leases) > 1:  # so it can't be given back
                raise LockBusy(
                    f"Lock {hold.name!r} stays taken for {rest:.0f} s more, by a min_hold.",
                    name=hold.name,
                )
            hold.rest_for(rest + 0.01)  # the backend has forgotten it, so remind it
        return not refused

    def start_lost(self) -> None:
        """In place of `take()`, for work that goes ahead without its lock."""
        self._lost = True

    def bind_to_scope(self) -> None:
        self.has_scope = True

    # Whether it still holds. One that is neither sure nor lost is in doubt.

    @property
    def sure(self) -> bool:
        if self._lost or self._over:
            return not self._lost
        keeper = self.keeper
        if keeper.table.revision != self._revision or keeper.clock() >= self._sure_until:
            self._review()
        return keeper.clock() < self._sure_until and keeper.backend.pid == os.getpid()

    @property
    def lost(self) -> bool:
        if self._lost or self._over:
            return self._lost
        keeper = self.keeper
        if keeper.table.revision != self._revision or keeper.clock() >= self._lost_at:
            self._review()
        return self._lost or keeper.backend.pid != os.getpid()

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
        """Sum up the tickets, so that a question costs the same however many names it has.

        The answers stand until their times have come, or the table's revision moves on.
        """
        keeper = self.keeper
        revision, now, fence = keeper.table.revision, keeper.clock(), 0
        sure_until = lost_at = math.inf
        for hold in self.holds:
            ticket = hold.ticket
            fence = max(fence, ticket.fence)
            if ticket.lost or (
                now >= ticket.deadline and (hold.inherited or callers.is_lost(keeper, ticket))
            ):
                self._lost, sure_until = self._lost or not self._over, -math.inf
            elif ticket.state == HOLDING:
                sure_until = min(sure_until, ticket.sure_until)
                lost_at = min(lost_at, ticket.deadline)
        self._sure_until, self._lost_at, self._fence = sure_until, lost_at, fence
        self._revision = revision

    async def confirm(self, port: Port) -> None:
        """Wait until it is sure or lost."""
        while not (self.sure or self.lost):
            for hold in self.holds:
                await callers.confirm(self.keeper, hold.ticket, port)

    def loss(self) -> LockLost:
        return LockLost(
            f"Lock {self.name!r} was lost while the work ran, so another holder may have run too.",
            name=self.name,
        )

    def raise_if_lost(self) -> None:
        if self.lost and self.options.on_lost == "raise":
            raise self.loss()

    # The write guard's questions.

    def allow_write(self) -> bool:
        # A forked child was never the holder, and can't learn what became of the lease.
        if self.sure or self.options.on_lost == "log" or self.holds[0].inherited:
            return False
        run_blocking(self.confirm(BLOCKING))
        self.raise_if_lost()
        return True

    def allow_commit(self, connection: Connection) -> None:
        self.allow_write()
        fence = self.commit_fence
        if fence and not self.holds[0].inherited and not fence.admits(connection):
            raise self._overtaken()

    def _overtaken(self) -> LockLost:
        self._lost = True
        with self.keeper.mutex:
            for hold in self.holds:
                hold.ticket.lose()
                self.keeper.table.file(hold.ticket)
        return LockLost(
            f"Lock {self.name!r} was lost: the database has seen a later holder.", name=self.name
        )

    # What its end will do.

    def count_min_hold_from_now(self) -> None:
        """For a lease that takes again what its transaction has been keeping."""
        if self.min_hold:
            grants = [hold.ticket.granted_at for hold in self.holds if hold.granted]
            self.min_hold += self.keeper.clock() - min(grants)

    def cancel_min_hold(self) -> None:
        self.min_hold = 0

    def hand_over_at_end(self, within: float, proof: str) -> None:
        self.min_hold, self._hand_over = 0, (within, proof)

    @property
    def is_handed_over(self) -> bool:
        return self._hand_over is not None

    def hands_over_to(self, proof: str) -> bool:
        return self._hand_over is not None and self._hand_over[1] == proof

    def cancel_hand_over(self) -> None:
        self._hand_over = None

    def hurry(self) -> None:
        """If it ends in doubt, count it as lost rather than sit an outage out."""
        self._waits_for_verdict = False

    # The end.

    def end(
        self,
        ending: Ending,
        port: Port,
        transactions: Sequence[Transaction] = (),
        with_its_block: bool = False,
    ) -> Coroutine[Any, Any, bool]:
        """The one way to end a lease. This call never blocks, and the result does the I/O.

        That gives True if there is a loss to raise. Only the first call decides anything, but
        a later one that abandons the lease finishes a release that was interrupted.

        `transactions` are the caller's open ones. `with_its_block` says that the lease began
        inside all their savepoints, so that rolling back to any of those undoes all its work.
        """
        try:
            first = self.running.pop()
        except IndexError:
            first = False
        if (
            self.keeper.backend.pid != os.getpid()
            or self._over
            or not (first or ending is ABANDONED)
        ):
            return _no_loss()
        if first:
            if self.min_hold and (ending is not SUCCEEDED or self.lost):
                self.min_hold = 0
            if ending is not SUCCEEDED and not transactions:  # a loss would change nothing
                self.hurry()
            if transactions and self.options.until_commit:
                self._transactions = transactions
                for transaction in transactions:
                    transaction.keep(self, with_its_block)
        return self._settle(ending, port, () if ending is ABANDONED else transactions)

    def transaction_committed(self, transaction: Transaction) -> None:
        """Its hooks are about to run. A task that they send may try the lock, and must wait."""
        frees = not (self.min_hold or self._hand_over)
        if frees and list(self._transactions) == [transaction]:
            with self.keeper.mutex:
                for hold in self._unshared_holds():
                    hold.ticket.mark_finishing()
            run_blocking(self.renew(BLOCKING))

    def transaction_ended(self, transaction: Transaction, ending: Ending) -> None:
        self._transactions = [other for other in self._transactions if other is not transaction]
        if ending is not SUCCEEDED:
            self.min_hold, self._hand_over = 0, None
            self.hurry()
        if not self._transactions:
            run_blocking(self._settle(ending, BLOCKING, ()))

    async def _settle(
        self, ending: Ending, port: Port, transactions: Sequence[Transaction]
    ) -> bool:
        raises = self.options.on_lost == "raise"
        if self._transactions:
            for hold in self.holds:
                hold.leases[id(self)] = False
            if transactions and raises:  # the release would show a loss too late to stop a commit
                await self.renew(port)
        else:
            try:
                if self.rows:
                    await self._leave_table(self.rows, ending, port)
            finally:  # also after SIGTERM, the names must go
                await self._release(port)
        anyone_listens = signals.lock_released.receivers or logger.isEnabledFor(logging.DEBUG)
        for hold in self.holds:
            if callers.is_lost(self.keeper, hold.ticket):
                self._lost = True
            elif not anyone_listens:
                hold.end_quietly()
                continue
            if hold.has_unreported_end:
                await port.call(hold.report_end)
        self._over = not self._transactions
        if self._lost and raises:
            for transaction in transactions:
                transaction.mark_for_rollback()
            return True
        return False

    async def renew(self, port: Port) -> None:
        """Ask the backend now, so that `lost` is up to date. An outer lease asks at its own end."""
        try:
            if tickets := [hold.ticket for hold in self._unshared_holds()]:
                await callers.renew(self.keeper, tickets, port)
        except LockUnavailable as error:
            logger.warning("Lock %r can't be checked: %s", error.name, error)

    def _unshared_holds(self) -> list[Hold]:
        """Those that no other running lease uses."""
        me = id(self)
        return [hold for hold in self.holds if sum(hold.leases.values()) == hold.leases.get(me)]

    async def _leave_table(self, rows: LeaseRows, ending: Ending, port: Port) -> None:
        self.rows = self.commit_fence = None
        if ending is ABANDONED:
            rows.leave(self.min_hold, tidy=False)
        else:
            await port.call_in_orm_thread(rows.leave, self.min_hold, True)

    def _release(self, port: Port) -> Coroutine[Any, Any, None]:
        """Release together the holds that no other lease needs. It is safe to repeat."""
        keeper, tickets = self.keeper, []
        with keeper.mutex:
            now = keeper.clock()
            for hold in self.holds:
                if self.min_hold:
                    hold.rest_for(self.min_hold)
                if self._hand_over:
                    hold.hand_over(*self._hand_over)
                hold.leases.pop(id(self), None)
                if not hold.leases:
                    tickets.append(hold.release(now))
        return callers.finish(keeper, tickets, port, self._waits_for_verdict)


async def _no_loss() -> bool:
    return False
