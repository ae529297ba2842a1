"""Taking a lease: one body for sync and async callers, and for every mode.

A `LeaseRequest` makes tries until one gives a lease or `busy.py` says to give up. Each try has a
`LeaseState` of its own, and ends it again unless the work can begin. From the moment that state
exists, the caller's scope knows of it, so that a signal's exception can't leave a name taken.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence

from django.dispatch import Signal

from .. import signals
from ..backends import get_backend
from ..contract.messages import Terms
from ..core.hold import Hold
from ..core.ports import Port
from ..core.process import keeper_of
from ..exceptions import LockBusy, LockLost, LockUnavailable
from ..names import Names, in_namespace
from ..orm.replicas import install_router
from ..orm.transaction import FAILED, anything_is_kept
from .busy import SecondChance
from .coverage import cover_without_scope
from .endings import abandon
from .fence_rows import enter_fence_table
from .handover import HandOver
from .lease import Lease
from .options import Options
from .reentry import Surroundings, take_back_hand_over
from .runners import awaiting_task, current_runner
from .scope import Scope, innermost
from .state import LeaseState

logger = logging.getLogger("django_redislock")


class LeaseRequest:
    """What one caller asks for. It is used once."""

    __slots__ = (
        "_give_up_at",
        "_has_namespace",
        "_keeper",
        "_names",
        "_options",
        "_source",
        "_started_at",
        "_terms",
        "_wait",
    )

    def __init__(
        self,
        names: Names,
        options: Options,
        *,
        wait: float | None,
        label: str,
        key: str,
        has_namespace: bool = False,
        source: HandOver | None = None,
    ) -> None:
        """`wait` is None for the alias's default. `source` is a hand-over that is to be resumed.

        `key` is what metrics group the lock by: its template, or the function that takes it.
        """
        backend = get_backend(options.using)
        self._keeper = keeper_of(backend)
        self._names = names
        self._has_namespace = has_namespace
        self._options = options
        self._source = source
        self._wait = backend.config.wait if wait is None else wait
        self._terms = Terms(
            mode=options.mode,
            ttl=options.ttl or backend.config.ttl,
            label=label,
            max_hold=options.max_hold,
            stuck_after=options.stuck_after,
            key=key,
            skips=options.on_busy == "skip",
        )

    async def acquire(self, port: Port, scope: Scope | None = None) -> Lease:
        """Take all the names or none, and open the scope. Only a scope re-enters enclosing ones."""
        keeper = self._keeper
        config = keeper.backend.config
        if config.namespace and not self._has_namespace:
            # The tenant may be kept on the caller's database connection.
            self._names = await port.call_in_orm_thread(in_namespace, self._names, config)
        self._started_at = keeper.clock()
        self._give_up_at = self._started_at + self._wait
        state = None
        second_chance = None
        while not state:
            try:
                state = await self._try(port, scope)
            except LockBusy as busy:
                second_chance = second_chance or SecondChance(
                    keeper, self._options, self._started_at, self._give_up_at
                )
                if refusal := await second_chance.wait_or_refuse(busy, port):
                    await self._report_busy(refusal, port)
                    try:
                        raise refusal from None
                    finally:
                        del refusal  # or it and this frame would be left to the garbage collector
            except LockUnavailable as error:
                await self._send(signals.lock_unavailable, port, name=error.name, error=error)
                if self._options.on_unavailable == "raise":
                    raise
                state = self._go_ahead_without_the_lock(error)
        for hold in state.holds:
            if hold.ticket.was_kept_out and hold.ticket.granted_at >= self._started_at:
                keeper.backend.history.record_wait(self._terms, self._waited(), name=hold.name)
                break
        return _begin_work(state, scope)

    async def _try(self, port: Port, scope: Scope | None) -> LeaseState | None:
        """None if the caller has to queue again. Without a result, it leaves nothing taken."""
        keeper = self._keeper
        source = self._source
        around = None
        held: Mapping[str, Hold] = {}
        # Usually nothing is held: the caller is in no scope, and no transaction keeps a lock.
        if source and anything_is_kept():
            held = await port.call_in_orm_thread(
                take_back_hand_over, keeper, self._names, source.proof
            )
        elif not source and (innermost.get() or anything_is_kept()):
            around = Surroundings(keeper, self._names, self._terms.mode)
            held = await around.find_holds(self._give_up_at, port, is_scope=bool(scope))

        # Sync code that a task awaits holds that task up, and with it the locks of its scopes.
        runner = awaiting_task() if around else None
        runner = runner or (scope.runner if scope else current_runner())
        holds = []
        new = []
        for name in self._names:
            hold = held.get(name)
            if not hold:
                hold = Hold(keeper, name, self._terms, runner)
                new.append(hold)
            holds.append(hold)
        state = LeaseState(holds, self._options)
        if scope:
            scope.state = state

        try:
            takes_again = around.takes_again if around else bool(held)
            if takes_again:  # what its transaction has been keeping
                state.count_min_hold_from_now()
            if around:
                await around.take(state, self._give_up_at, port)
            else:
                await state.take(self._give_up_at, port, source.adopts if source and new else ())
            if await self._admit(state, new, port):
                if takes_again:
                    await state.resume_work(port)
                return state
        except GeneratorExit:  # the task is being destroyed, and can't wait for anything
            abandon(state)
            raise
        except BaseException as error:
            if source and not isinstance(error, LockLost):  # no work has begun, so the token stands
                state.hand_over_at_end(self._options.wait or 0, source.proof)
            await give_back(state, scope, port)
            raise
        await give_back(state, scope, port)
        return None

    async def _admit(self, state: LeaseState, new: Sequence[Hold], port: Port) -> bool:
        """The steps from the grant to the work. False if the fence table remembers a `min_hold`."""
        options = self._options
        # One new grant is sure. Of several, or of those that were held, any may be in doubt by now.
        is_one_new_grant = len(state.holds) == len(new) == 1
        if not is_one_new_grant and not state.sure and options.on_lost == "raise":
            await state.confirm(port)
            state.raise_if_lost()
        may_need_table = options.fenced or options.min_hold
        if may_need_table and not await enter_fence_table(state, port):
            return False
        anyone_listens = signals.lock_acquired.receivers or logger.isEnabledFor(logging.DEBUG)
        for hold in new:
            hold.open_grant()
            if anyone_listens:
                await port.call(hold.report_grant)
        if self._source and new:
            await state.renew(port)  # which uses the token up
        return True

    def _go_ahead_without_the_lock(self, error: LockUnavailable) -> LeaseState:
        logger.warning("The work goes ahead without its lock %r: %s", error.name, error)
        holds = [Hold(self._keeper, name, self._terms) for name in self._names]
        state = LeaseState(holds, self._options)
        state.start_lost()
        return state

    # Reports.

    def _waited(self) -> float:
        return self._keeper.clock() - self._started_at

    async def _report_busy(self, busy: LockBusy, port: Port) -> None:
        waited = self._waited() if self._wait else 0
        self._keeper.backend.history.record_busy(busy.name or "", self._terms, waited, busy.holder)
        logger.info("%s", busy)
        await self._send(signals.lock_busy, port, name=busy.name, holder=busy.holder)

    async def _send(self, signal: Signal, port: Port, **details: object) -> None:
        if signal.receivers:
            details.update(
                using=self._options.using,
                key=self._terms.key,
                label=self._terms.label,
                waited=self._waited(),
            )
            await port.call(lambda: signals.send(signal, **details))


def _begin_work(state: LeaseState, scope: Scope | None) -> Lease:
    install_router()
    lease = Lease(state)
    if scope:
        scope.state = state
        state.bind_to_scope()
        scope.open(lease)
    else:
        cover_without_scope(state)
        for hold in state.holds:
            hold.outlives_its_owner = True
    return lease


async def give_back(state: LeaseState, scope: Scope | None, port: Port) -> None:
    """End a lease whose work has not begun, so that no transaction needs to keep it."""
    try:
        if not state.was_turned_away:
            await state.end(FAILED, port)
    except BaseException:
        abandon(state)
        raise
    if scope:
        scope.state = None


async def withdraw(scope: Scope, port: Port) -> None:
    """Close a scope that has just been opened, and whose work is not going to run."""
    scope.close_keeping_lease()
    if scope.state:
        await give_back(scope.state, scope, port)
