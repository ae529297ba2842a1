"""Taking a lease: one body for sync and async callers, and for every mode."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from .. import signals
from ..backends import get_backend
from ..contract.messages import Terms
from ..core.hold import Hold
from ..core.keeper import Keeper
from ..core.ports import Port
from ..core.process import keeper_of
from ..exceptions import LockBusy, LockLost, LockUnavailable
from ..names import Names, in_namespace
from ..orm.fence import is_worth_remembering
from ..orm.transaction import FAILED, anything_is_kept
from .busy import SecondChance
from .endings import abandon
from .handover import HandOver
from .lease import Lease
from .options import Options
from .reentry import Surroundings, take_back_hand_over
from .runners import awaiting_task, current_runner
from .scope import Scope, guard_without_scope, innermost
from .state import LeaseState

logger = logging.getLogger("django_redislock")


async def acquire(
    names: Names,
    options: Options,
    wait: float | None,
    label: str,
    key: str,
    port: Port,
    scope: Scope | None = None,
    source: HandOver | None = None,
    as_stored: bool = False,
) -> Lease:
    """Take all the names or none, and open the scope. Only a scope re-enters enclosing ones.

    With `as_stored`, the names have their namespace already.
    """
    backend = get_backend(options.using)
    config, keeper = backend.config, keeper_of(backend)
    if config.namespace and not as_stored:  # the tenant may be on the caller's database connection
        names = await port.call_in_orm_thread(in_namespace, names, config)
    started_at = keeper.clock()
    give_up_at = started_at + (config.wait if wait is None else wait)
    ttl, skips = options.ttl or config.ttl, options.on_busy == "skip"
    terms = Terms(options.mode, ttl, label, options.max_hold, options.stuck_after, key, skips)
    state = second_chance = None
    while not state:
        try:
            state = await _try(keeper, names, terms, options, give_up_at, port, scope, source)
        except LockBusy as busy:
            second_chance = second_chance or SecondChance(keeper, options, started_at, give_up_at)
            if refusal := await second_chance.wait_or_refuse(busy, port):
                waited = keeper.clock() - started_at if give_up_at > started_at else 0
                backend.history.record_busy(busy.name or "", terms, waited, busy.holder)
                await _report(refusal, options.using, terms, keeper.clock() - started_at, port)
                try:
                    raise refusal from None
                finally:
                    del refusal  # or it and this frame would be left to the garbage collector
        except LockUnavailable as error:
            await _report(error, options.using, terms, keeper.clock() - started_at, port)
            if options.on_unavailable == "raise":
                raise
            logger.warning("The work goes ahead without its lock %r: %s", error.name, error)
            state = LeaseState([Hold(keeper, name, terms) for name in names], options)
            state.start_lost()
    for hold in state.holds:
        if hold.ticket.was_kept_out and hold.ticket.granted_at >= started_at:
            backend.history.record_wait(terms, keeper.clock() - started_at)
            break
    lease = Lease(state)
    if scope:
        scope.state = state
        state.bind_to_scope()
        scope.open(lease)
    else:
        if options.fenced:
            guard_without_scope(state)
        for hold in state.holds:
            hold.outlives_its_owner = True
    return lease


async def _try(
    keeper: Keeper,
    names: Names,
    terms: Terms,
    options: Options,
    give_up_at: float,
    port: Port,
    scope: Scope | None,
    source: HandOver | None,
) -> LeaseState | None:
    """None if the caller has to queue again. Unless it returns a lease, it leaves nothing taken."""
    around: Surroundings | None = None
    held: Mapping[str, Hold] = {}
    if not source and (innermost.get() or anything_is_kept()):
        around = Surroundings(keeper, names, terms.mode)
        held = await around.find_holds(bool(scope), give_up_at, port)
    elif source and anything_is_kept():
        held = await port.call_in_orm_thread(take_back_hand_over, keeper, names, source.proof)
    # Sync code that a task awaits holds that task up, and with it the locks of its scopes.
    runner = (around and awaiting_task()) or (scope.runner if scope else current_runner())
    holds, new = [], []
    for name in names:
        if not (hold := held.get(name)):
            new.append(hold := Hold(keeper, name, terms, runner))
        holds.append(hold)
    state = LeaseState(holds, options)
    if scope:
        scope.state = state
    try:
        if held and (not around or around.takes_again):
            state.count_min_hold_from_now()
        if around:
            await around.take(state, give_up_at, port)
        else:
            await state.take(give_up_at, port, source.adopts if source and new else ())
        # One new grant is sure. Of several, or of those that were held, any may be in doubt by now.
        if (len(holds) > 1 or not new) and not state.sure and options.on_lost == "raise":
            await state.confirm(port)
            state.raise_if_lost()
        uses_table = options.fenced or (
            options.min_hold and is_worth_remembering(options.min_hold, terms.mode, keeper.backend)
        )
        if not uses_table or await port.call_in_orm_thread(state.enter_table):
            anyone_listens = signals.lock_acquired.receivers or logger.isEnabledFor(logging.DEBUG)
            for hold in new:
                hold.open_grant()
                if anyone_listens:
                    await port.call(hold.report_grant)
            if source and new:
                await state.renew(port)  # which uses the token up
            return state
    except GeneratorExit:  # the task is being destroyed, and can't wait for anything
        abandon(state)
        raise
    except BaseException as error:
        if source and not isinstance(error, LockLost):  # no work has begun, so the token stands
            state.hand_over_at_end(options.wait or 0, source.proof)
        await give_back(state, scope, port)
        raise
    await give_back(state, scope, port)
    return None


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


async def _report(
    error: LockBusy | LockUnavailable, using: str, terms: Terms, waited: float, port: Port
) -> None:
    details: dict[str, object]
    if isinstance(error, LockBusy):
        logger.info("%s", error)
        signal, details = signals.lock_busy, {"holder": error.holder}
    else:
        signal, details = signals.lock_unavailable, {"error": error}
    if signal.receivers:
        details.update(
            name=error.name, using=using, key=terms.key, label=terms.label, waited=waited
        )
        await port.call(lambda: signals.send(signal, **details))
