"""What a caller holds: the public face of a `LeaseState`."""

from __future__ import annotations

import asyncio
import sys

from ..core.ports import ASYNC, BLOCKING, run_blocking
from ..exceptions import InvalidLock, LockLost
from ..orm.transaction import SUCCEEDED, Ending
from ..utils.durations import SHORTEST_LEASE, Duration, to_seconds
from .async_scope import AsyncScope
from .blocks import ContextManager
from .endings import can_end_on_loop, end_here, end_in_orm_thread, end_on_loop
from .handover import proof_of, write_token
from .outcome import ending_at_release
from .runners import on_event_loop
from .scope import Scope, covering_scopes
from .state import LeaseState


def current_lease() -> Lease | None:
    """The lease of the innermost scope, or None outside any.

    Work that outlives its scope gets None too, unless that scope's lease was lost.
    """
    return next((scope.lease for scope, _ in covering_scopes()), None)


class Lease(ContextManager["Lease"]):
    """One acquisition of a lock, or of several taken together.

    In `with` or `async with`, it opens a scope, and is released at the end of it. If it
    has a scope already, it re-enters.
    """

    __slots__ = ("__weakref__", "_earlier_error", "_state")

    def __init__(self, state: LeaseState) -> None:
        self._state = state
        self._earlier_error = sys.exc_info()[1]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(hold.name for hold in self._state.holds)

    @property
    def name(self) -> str:
        return self._state.name

    @property
    def id(self) -> str:
        """Unique to this acquisition. For an exclusive lock, it is the key's value."""
        return self._state.holds[0].ticket.id

    @property
    def fence(self) -> int:
        """Rises with every grant of a name, also across data loss."""
        return self._state.fence

    @property
    def lost(self) -> bool:
        """Whether someone else may have been given the lock. Makes no request."""
        return self._state.lost

    def check(self) -> None:
        """Raise `LockLost` unless the lock is still held.

        After a break in contact, it waits for the server's answer or the end of the lease.
        On an event loop it can't wait, and raises only for a known loss: use `acheck()`.
        """
        state = self._state
        if not (state.sure and state.running):
            if state.running and not on_event_loop():
                run_blocking(state.confirm(BLOCKING))
            self._raise_unless_held()

    async def acheck(self) -> None:
        """`check()` for async code."""
        if self._state.running:
            await self._state.confirm(ASYNC)
        self._raise_unless_held()

    def release(self) -> None:
        """Give the lock up, from any thread. A second call does nothing.

        Raises `LockLost` if it was lost, unless the task or the process is being stopped.
        While an exception is being handled, the work counts as failed, and gets no `min_hold`.
        """
        self._release(self._ending())

    async def arelease(self) -> None:
        await self._arelease(self._ending())

    def hand_over(self, *, within: Duration) -> str:
        """End this lease, and keep the lock taken for whoever calls `resume(token)` in time.

        Inside a transaction, the lock is handed over after the commit and freed by a rollback.
        """
        self.check()
        token = self._prepare_hand_over(within)
        self._release(SUCCEEDED)
        return token

    async def ahand_over(self, *, within: Duration) -> str:
        await self.acheck()
        token = self._prepare_hand_over(within)
        await self._arelease(SUCCEEDED)
        return token

    def __repr__(self) -> str:
        state = "held" if self._state.running else "released"
        if self.lost:
            state = "lost"
        return f"<Lease {self._state.title} fence={self.fence} {state}>"

    def _release(self, ending: Ending) -> None:
        if end_here(self._state, ending):
            raise self._state.loss()

    async def _arelease(self, ending: Ending) -> None:
        state = self._state
        # A timeout that is being handled may have left an ORM call running.
        if ending is SUCCEEDED and can_end_on_loop(state, ending):
            lost = await end_on_loop(state, ending)
        else:
            lost = await asyncio.shield(end_in_orm_thread(state, ending))
        if lost:
            raise state.loss()

    def _prepare_hand_over(self, within: Duration) -> str:
        state = self._state
        seconds = to_seconds("within", within, least=SHORTEST_LEASE)
        if len({hold.ticket.terms.mode for hold in state.holds}) > 1:
            raise InvalidLock(
                f"An enclosing scope holds part of {state.title} in another mode, so it can't be "
                "handed over. Take all its names in one mode.",
                name=self.name,
            )
        token = write_token(state, seconds)
        state.hand_over_at_end(seconds, proof_of(token))
        return token

    def _open(self, scope: Scope) -> Lease:
        state = self._state
        if state.has_scope and state.running:
            scope.state = state.reenter()
        else:
            scope.state = state
            scope.began_in_block = False
            state.bind_to_scope()
            for hold in state.holds:  # it may have been passed to another thread
                hold.runner = scope.runner
        if state.options.on_lost == "raise" or not state.running:
            self._raise_unless_held()
        scope.open(self)
        return self

    async def _aopen(self, scope: AsyncScope) -> Lease:
        return self._open(scope)

    def _raise_unless_held(self) -> None:
        if self._state.lost:
            raise self._state.loss()
        if not self._state.running:
            raise LockLost(f"Lock {self._state.title} has already been released.", name=self.name)

    def _ending(self) -> Ending:
        """An exception that was being handled before the lock was taken is not the work's."""
        error = sys.exc_info()[1]
        earlier = self._earlier_error
        while earlier is not None and earlier is not error:
            earlier = earlier.__context__
        return ending_at_release(None if earlier is error else error)


def state_of(lease: Lease) -> LeaseState:
    """For this package alone."""
    return lease._state
