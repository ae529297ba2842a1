"""Getting to `LeaseState.end()` from wherever a lease's work stops.

Django's connections belong to one thread, so only that thread can tell which transactions are
open. Each function here suits one kind of caller: one that may block, one on an event loop,
one that can do neither, and a process that is exiting.
"""

from __future__ import annotations

import asyncio
import atexit
import collections
import sys
import threading

from ..core import callers
from ..core.keeper import Keeper
from ..core.ports import ASYNC, BLOCKING, run_blocking
from ..core.process import finish_releases
from ..core.ticket import Ticket
from ..history.writer import flush_all
from ..orm.transaction import (
    ABANDONED,
    FAILED,
    Ending,
    transaction_in_any_thread,
    transactions_in_this_thread,
)
from ..utils import threads
from ..utils.clock import monotonic
from .runners import collector_has_interrupted_us
from .state import LeaseState, all_leases

_LONGEST_EXIT_DELAY = 5.0
_LEASE_AFTER_EXIT = 3.0

_tasks: set[asyncio.Task[bool]] = set()  # the event loop keeps only weak references


def end_here(state: LeaseState, ending: Ending, began_in_block: bool = False) -> bool:
    """Returns whether there is a loss to raise."""
    if ending is FAILED and collector_has_interrupted_us():  # it could wait for what it interrupts
        abandon(state, in_its_thread=True, began_in_block=began_in_block)
        return False
    transactions = transactions_in_this_thread()
    return run_blocking(state.end(ending, BLOCKING, transactions, began_in_block))


def can_end_on_loop(state: LeaseState, ending: Ending) -> bool:
    """Whether nothing is left to the ORM's thread. Work that was cancelled may have left a call."""
    return not (ending is FAILED or state.rows or transaction_in_any_thread())


async def end_on_loop(state: LeaseState, ending: Ending) -> bool:
    try:
        return await state.end(ending, ASYNC)
    except BaseException:
        abandon(state)
        raise


def end_in_orm_thread(
    state: LeaseState, ending: Ending, began_in_block: bool = False
) -> asyncio.Task[bool]:
    """ORM work outlives a cancelled caller. Its thread runs one call at a time, so this follows."""

    async def end() -> bool:
        try:
            return await ASYNC.call_in_orm_thread(end_here, state, ending, began_in_block)
        except RuntimeError:
            if state.rows or not state.running:
                raise
        return await end_on_loop(state, ending)  # that thread can't start, so it has no work left

    def make_sure(task: asyncio.Task[bool]) -> None:
        _tasks.discard(task)
        if task.cancelled() or task.exception():  # the loop or the thread has shut down
            threads.call_soon(lambda: end_here(state, ending))

    task = asyncio.create_task(end())
    _tasks.add(task)
    task.add_done_callback(make_sure)
    return task


def abandon(
    state: LeaseState, *, in_its_thread: bool = False, began_in_block: bool = False
) -> None:
    """For the garbage collector, and after an exception has interrupted the usual end."""
    if sys.is_finalizing():  # `_at_exit` has seen to it, and starting a thread could hang
        return
    transactions = transactions_in_this_thread() if in_its_thread else ()
    release = state.end(ABANDONED, BLOCKING, transactions, began_in_block)
    threads.call_soon(lambda: run_blocking(release))


@atexit.register
def _at_exit() -> None:
    """Work that is still open has failed. Releases and reports that are under way may finish."""
    give_up_at = monotonic() + _LONGEST_EXIT_DELAY
    # Only daemon threads are left by now, and any of the program's may be working under any lease.
    if all(one is threading.main_thread() or threads.is_ours(one) for one in threading.enumerate()):
        for state in all_leases():
            if monotonic() < give_up_at:
                state.hurry()
                end_here(state, FAILED)
    _cut_short_what_is_left()
    threads.finish_calls(_LONGEST_EXIT_DELAY)
    finish_releases()
    flush_all()


def _cut_short_what_is_left() -> None:
    """Their work ends with the process, so the next holder may begin soon after, but not now."""
    left: dict[Keeper, set[Ticket]] = collections.defaultdict(set)
    for state in all_leases():
        if (state.running or state.is_kept) and not state.is_inherited:
            left[state.keeper].update(hold.ticket for hold in state.holds)
    for keeper, tickets in left.items():
        run_blocking(callers.cut_short(keeper, list(tickets), _LEASE_AFTER_EXIT, BLOCKING))
