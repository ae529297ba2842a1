"""Asking for a name that the caller's own scopes or transactions hold already.

Waiting for it would be waiting for oneself, so the new lease shares the `Hold`, in two cases:

- A scope *re-enters* a scope of the same thread or task.
- Any caller *takes again* what its transaction is keeping, if no work is running under it.

Another thread or task queues, even if it began inside the holder's scope, since it runs beside it.
"""

from __future__ import annotations

import time
import weakref
from typing import cast

from ..contract.messages import EXCLUSIVE, SHARED
from ..core.hold import Hold
from ..core.keeper import Keeper
from ..core.ports import BLOCKING, Port
from ..exceptions import InvalidLock, LockBusy, LockLost
from ..names import Names
from ..orm.transaction import kept_in_any_thread, kept_in_this_thread, stop_keeping_for_hooks
from .async_scope import AsyncScope
from .runners import awaiting_task, current_runner
from .scope import Scope, scopes_holding
from .state import LeaseState

# The proofs of tokens that were used in their senders' transactions. The backend never saw those
# hand-overs, and would keep a second receiver waiting for them.
_taken_back: weakref.WeakKeyDictionary[Hold, set[str]] = weakref.WeakKeyDictionary()


class Surroundings:
    """What is held around one caller, of the names that it asks for."""

    def __init__(self, keeper: Keeper, names: Names, mode: str) -> None:
        self._keeper = keeper
        self._names = names
        self._mode = mode
        self._in_the_way: list[Scope] = []  # they enclose the caller, which may not re-enter them
        self.takes_again = False  # what its transaction has been keeping

    async def find_holds(self, give_up_at: float, port: Port, *, is_scope: bool) -> dict[str, Hold]:
        """Those that the caller may share. Call `take()` next, before anything else is awaited."""
        held: dict[str, Hold] = {}
        if kept_in_any_thread(self._keeper, self._names):
            for hold in await port.call_in_orm_thread(self._kept_here, give_up_at):
                if hold.granted and not any(hold.leases.values()):  # else a sibling task has it
                    held[hold.name] = hold
                    self.takes_again = True
        runners = (current_runner(), awaiting_task())
        for name in self._names:
            found = list(scopes_holding(self._keeper, name))
            ours = [hold for scope, hold in found if scope.runner in runners and hold.granted]
            if ours and is_scope:
                held[name] = ours[0]
            else:
                self._in_the_way += [scope for scope, _ in found]
        for hold in held.values():
            self._refuse_an_upgrade(hold)
        return held

    async def take(self, state: LeaseState, give_up_at: float, port: Port) -> None:
        # We may be occupying the ORM's thread, so their release must not queue there.
        in_the_way = self._in_the_way if port is BLOCKING else ()
        blocked = [scope for scope in in_the_way if isinstance(scope, AsyncScope)]
        for scope in blocked:
            scope.blocked_callers.add(self)
        try:
            await state.take(give_up_at, port)
        except LockBusy as busy:
            if self._is_held_around_us(busy.name or ""):
                busy.args = (
                    f"{busy} That holder encloses this code, so if it waits for this code, the "
                    "lock waits for itself. Only a scope in the same thread or task re-enters a "
                    "lock.",
                )
            raise
        finally:
            for scope in blocked:
                scope.blocked_callers.discard(self)

    def _is_held_around_us(self, name: str) -> bool:
        return any(scope.state and scope.state.hold_named(name) for scope in self._in_the_way)

    def _kept_here(self, give_up_at: float) -> list[Hold]:
        """The holds that this thread's transactions keep, and may take again."""
        holds = []
        clock = self._keeper.clock
        for earlier, hold in kept_in_this_thread(self._keeper, self._names):
            # A hand-over or a min_hold turns callers away here as it would after the commit.
            if earlier.is_handed_over:
                continue
            free_at = hold.ticket.granted_at + earlier.min_hold
            if free_at > clock():
                can_wait_it_out = free_at <= give_up_at and hold.ticket.terms.mode == EXCLUSIVE
                if not can_wait_it_out:
                    continue
                time.sleep(max(free_at - clock(), 0))
            if self._is_an_upgrade(hold):  # a hook can't be told to take the stronger lock first
                stop_keeping_for_hooks(hold)
            holds.append(hold)
        return holds

    def _is_an_upgrade(self, hold: Hold) -> bool:
        return hold.ticket.terms.mode not in (EXCLUSIVE, self._mode)

    def _refuse_an_upgrade(self, hold: Hold) -> None:
        if self._is_an_upgrade(hold):
            held = hold.ticket.terms.mode
            raise InvalidLock(
                f"Lock {hold.name!r} is already held here as {_describe(held)}, so taking it as "
                f"{_describe(self._mode)} would wait for itself. Take the stronger lock first.",
                name=hold.name,
            )


def take_back_hand_over(keeper: Keeper, names: Names, proof: str) -> dict[str, Hold]:
    """The holds of a token whose sender's transaction is open in this very thread.

    A task that runs in its caller would else wait for a commit that waits for the task.
    """
    for earlier, _ in kept_in_this_thread(keeper, names):
        sender = cast(LeaseState, earlier)
        if sender.hands_over_to(proof):
            sender.cancel_hand_over()
            _taken_back.setdefault(sender.holds[0], set()).add(proof)
            return {hold.name: hold for hold in sender.holds}
    for _, hold in kept_in_this_thread(keeper, names):
        if proof in _taken_back.get(hold, ()):
            raise LockLost(
                f"Lock {hold.name!r} can't be resumed: its token has been used.", name=hold.name
            )
    return {}


def _describe(mode: str) -> str:
    return mode if mode in (EXCLUSIVE, SHARED) else f"limit={mode}"
