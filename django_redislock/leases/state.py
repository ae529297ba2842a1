"""The life of one lease, from its request until nothing needs its names any more.

A lease is *running* until `end()` is called. Whoever ends it names the transactions that are
open at that moment, and they keep its names taken until they have ended too. Then each name is
released, unless another lease of this process shares its hold.

    take() -> running -> end() -> kept by transactions -> transaction_ended() -> over
                           `------------------------------------------------------^

It can be lost at any point before it is over, which `standing.py` keeps track of. Its end leaves
the names free, or taken for a `min_hold` or a hand-over.

Only these two modules write a lease's fields. They take their time from the keeper and do their
I/O through a port, so the same code runs in a thread, on an event loop and in the simulation.
"""

from __future__ import annotations

import collections
import dataclasses
import logging
import weakref
from collections.abc import Coroutine, Iterator, Sequence
from typing import Any, NamedTuple

from .. import signals
from ..core import callers
from ..core.hold import Hold
from ..core.keeper import Keeper
from ..core.ports import BLOCKING, Port, run_blocking
from ..core.ticket import ENDED, Ticket
from ..exceptions import LockUnavailable
from ..orm.fence import CommitFence, LeaseRows
from ..orm.transaction import ABANDONED, FAILED, SUCCEEDED, Ending, Transaction
from ..utils.threads import Once
from .options import Options
from .standing import Standing

logger = logging.getLogger("django_redislock")

_leases: set[weakref.ref[LeaseState]] = set()


def all_leases() -> Iterator[LeaseState]:
    return filter(None, [ref() for ref in list(_leases)])


class _HandOver(NamedTuple):
    within: float
    proof: str


class LeaseState(Standing):
    __slots__ = (
        "__weakref__",
        "_by_name",
        "_ending",
        "_hand_over",
        "_is_patient",
        "_kept_by",
        "_was_finishing",
        "commit_fence",
        "has_scope",
        "min_hold",
        "rows",
        "running",
    )

    def __init__(self, holds: Sequence[Hold], options: Options) -> None:
        super().__init__(holds, options)
        self.running = True
        self._ending = Once()  # several threads may try
        self.has_scope = False  # a scope is going to end it
        self.min_hold = options.min_hold  # counted from the grant, and 0 once the work has failed
        self.rows: LeaseRows | None = None  # in our fence table
        self.commit_fence: CommitFence | None = None  # the same, if they fence its commits
        self._hand_over: _HandOver | None = None
        self._kept_by: Sequence[Transaction] = ()
        self._is_patient = True  # if it ends in doubt, it waits for the backend's verdict
        self._was_finishing: Sequence[Ticket] = ()  # until this lease took them again
        self._by_name: dict[str, Hold] | None = None
        _leases.add(weakref.ref(self, _leases.discard))

    @property
    def is_kept(self) -> bool:
        """Whether its work has ended, and a transaction still needs its names."""
        return bool(self._kept_by)

    def hold_named(self, name: str) -> Hold | None:
        """Only while it is running."""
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
        rides_out_outages = self.options.on_unavailable == "raise"
        return callers.take(self.keeper, tickets, give_up_at, port, adopts, rides_out_outages)

    @property
    def was_turned_away(self) -> bool:
        """Whether it asked for one name and was refused, so that there is nothing to end."""
        ticket = self.holds[0].ticket
        return len(self.holds) == 1 and ticket.state == ENDED and not ticket.fence

    def reenter(self) -> LeaseState:
        """Another lease on the same holds, with an end of its own and no `min_hold`."""
        inner = LeaseState(self.holds, dataclasses.replace(self.options, min_hold=0))
        if self.commit_fence:
            inner.use_rows(self.commit_fence.share())
        for hold in self.holds:
            hold.leases[id(inner)] = True
        return inner

    def use_rows(self, rows: LeaseRows | None) -> None:
        self.rows = rows
        self.commit_fence = rows if isinstance(rows, CommitFence) else None

    def bind_to_scope(self) -> None:
        self.has_scope = True

    # What its end will do.

    def count_min_hold_from_now(self) -> None:
        """For a lease that takes again what its transaction has been keeping."""
        if self.min_hold:
            grants = [hold.ticket.granted_at for hold in self.holds if hold.granted]
            self.min_hold += self.keeper.clock() - min(grants)

    def cancel_min_hold(self) -> None:
        self.min_hold = 0

    def hand_over_at_end(self, within: float, proof: str) -> None:
        self.cancel_min_hold()
        self._hand_over = _HandOver(within, proof)

    @property
    def is_handed_over(self) -> bool:
        return self._hand_over is not None

    def hands_over_to(self, proof: str) -> bool:
        return self._hand_over is not None and self._hand_over.proof == proof

    def cancel_hand_over(self) -> None:
        self._hand_over = None

    def hurry(self) -> None:
        """If it ends in doubt, count it as lost rather than sit an outage out."""
        self._is_patient = False

    # The end of its work.

    def end(
        self,
        ending: Ending,
        port: Port,
        transactions: Sequence[Transaction] = (),
        began_in_block: bool = False,
    ) -> Coroutine[Any, Any, bool]:
        """The one way to end a lease. It decides at once, and never blocks.

        It returns a coroutine that does the I/O, and that gives True if the caller must raise
        `LockLost`. Only the first call decides anything, but a later one that abandons the lease
        finishes a release that was interrupted.

        `transactions` are the caller's open ones. `began_in_block` says that the lease began
        inside all their savepoints, so that rolling back to any of those undoes all its work.
        """
        self.running = False
        is_first = self._ending.claim()
        if self.is_over or self.is_inherited:
            return _no_loss()
        if is_first:
            self._decide(ending, transactions, began_in_block)
        elif ending is not ABANDONED:
            return _no_loss()
        return self._settle(ending, port, () if ending is ABANDONED else transactions)

    def _decide(
        self, ending: Ending, transactions: Sequence[Transaction], began_in_block: bool
    ) -> None:
        if self.min_hold and (ending is not SUCCEEDED or self.lost):
            self.cancel_min_hold()
        if ending in (FAILED, ABANDONED) and not transactions:  # a loss would change nothing
            self.hurry()
        if transactions and self.options.until_commit:
            self._kept_by = transactions
            for transaction in transactions:
                transaction.keep(self, began_in_block)

    async def _settle(self, ending: Ending, port: Port, open_here: Sequence[Transaction]) -> bool:
        """`open_here` are the caller's transactions, whether or not they keep the lease."""
        stops_on_loss = self.options.on_lost == "raise"
        if self._kept_by:
            for hold in self.holds:
                hold.leases[id(self)] = False  # still needed, but no longer at work
            if open_here and stops_on_loss:  # the release would show a loss after the commit
                await self.renew(port)
        else:
            try:
                if self.rows:
                    await self._leave_fence_table(ending, port)
            finally:  # also after SIGTERM, the names must go
                await callers.finish(self.keeper, self._release(), port, self._is_patient)
            if self._was_finishing:
                await self._resume_finishing(port)
        await self._report_end(port)
        if not (self._lost and stops_on_loss):
            return False
        for transaction in open_here:
            transaction.mark_for_rollback()
        return ending is not FAILED

    async def renew(self, port: Port) -> None:
        """Ask the backend now, so that `lost` is up to date. An outer lease asks at its own end."""
        await _renew(self.keeper, [hold.ticket for hold in self._unshared_holds()], port)

    def _unshared_holds(self) -> list[Hold]:
        """Those that no other running lease uses."""
        return [hold for hold in self.holds if self._has_to_itself(hold)]

    def _has_to_itself(self, hold: Hold) -> bool:
        leases = hold.leases.copy()  # other threads may be ending theirs
        if leases.pop(id(self), None) is None:
            return False
        return not any(leases.values())

    async def _leave_fence_table(self, ending: Ending, port: Port) -> None:
        rows = self.rows
        self.use_rows(None)
        if rows and ending is ABANDONED:
            rows.leave(self.min_hold, tidy=False)
        elif rows:
            await port.call_in_orm_thread(lambda: rows.leave(self.min_hold, tidy=True))

    def _release(self) -> list[Ticket]:
        """Returns the tickets that no other lease needs, of which the backend has yet to hear."""
        return self.keeper.release(self.holds, id(self), self.min_hold, self._hand_over)

    async def _report_end(self, port: Port) -> None:
        anyone_listens = signals.lock_released.receivers or logger.isEnabledFor(logging.DEBUG)
        for hold in self.holds:
            if callers.is_lost(self.keeper, hold.ticket):
                self._lost = True
            elif not anyone_listens:
                hold.end_quietly()
                continue
            if hold.has_unreported_end:
                await port.call(hold.report_end)
        self.is_over = not self._kept_by

    # The end of a transaction. Its leases go together, so that a server that hangs is waited for
    # only once. One after the other, the later ones would be in doubt before their turn came.

    @staticmethod
    def transaction_committed(leases: Sequence[LeaseState], transaction: Transaction) -> None:
        """Its hooks are about to run. A task that they send may try a lock, and must wait."""
        finishing: dict[Keeper, list[Ticket]] = collections.defaultdict(list)
        for lease in leases:
            frees_its_names = not (lease.min_hold or lease.is_handed_over)
            if frees_its_names and list(lease._kept_by) == [transaction]:
                finishing[lease.keeper] += [hold.ticket for hold in lease._unshared_holds()]
        for keeper, tickets in finishing.items():
            run_blocking(_announce_finishing(keeper, list(dict.fromkeys(tickets)), BLOCKING))

    @staticmethod
    def transaction_ended(
        leases: Sequence[LeaseState], transaction: Transaction, ending: Ending
    ) -> None:
        """A lease may be told twice."""
        for lease in leases:
            lease._leave_transaction(transaction, ending)
        unkept = [lease for lease in leases if not lease._kept_by]
        try:
            for lease in unkept:
                run_blocking(lease._leave_fence_table(ending, BLOCKING))
        finally:  # also after SIGTERM, the names must go
            released: dict[tuple[Keeper, bool], list[Ticket]] = collections.defaultdict(list)
            for lease in unkept:
                released[lease.keeper, lease._is_patient] += lease._release()
            for (keeper, patient), tickets in released.items():
                run_blocking(
                    callers.finish(keeper, list(dict.fromkeys(tickets)), BLOCKING, patient)
                )
        for lease in unkept:
            if lease._was_finishing:
                run_blocking(lease._resume_finishing(BLOCKING))
            run_blocking(lease._report_end(BLOCKING))

    def _leave_transaction(self, transaction: Transaction, ending: Ending) -> None:
        self._kept_by = [other for other in self._kept_by if other is not transaction]
        if ending is not SUCCEEDED:
            self.cancel_min_hold()
            self.cancel_hand_over()
            self.hurry()

    # A hook that takes its transaction's lock again is at work, for as long as its own lease lasts.

    async def resume_work(self, port: Port) -> None:
        self._was_finishing = [hold.ticket for hold in self.holds if hold.ticket.terms.finishing]
        await _announce_finishing(self.keeper, self._was_finishing, port, finishing=False)

    async def _resume_finishing(self, port: Port) -> None:
        tickets = self._was_finishing
        self._was_finishing = ()
        if not (self.min_hold or self.is_handed_over):
            await _announce_finishing(self.keeper, tickets, port)


async def _announce_finishing(
    keeper: Keeper, tickets: Sequence[Ticket], port: Port, finishing: bool = True
) -> None:
    keeper.mark_finishing(tickets, finishing)
    await _renew(keeper, tickets, port)


async def _renew(keeper: Keeper, tickets: Sequence[Ticket], port: Port) -> None:
    try:
        if tickets:
            await callers.renew(keeper, tickets, port)
    except LockUnavailable as error:
        logger.warning("Lock %r can't be checked: %s", error.name, error)


async def _no_loss() -> bool:
    return False
