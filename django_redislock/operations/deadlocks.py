"""Who waits for whom.

A ticket's id names its process and its runner, the thread or task that asked for it. A holder
whose runner also has a waiting ticket can't release until that wait ends. So the holders of a
lock wait for other locks, and where that leads back to the same lock there may be a deadlock.

A circle is reported only if nothing outside it can end it, and if it is still there at a second
look. Locks of different aliases are not matched.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from ..backends.base import BaseBackend
from ..contract.info import HolderInfo, LockInfo, WaiterInfo
from ..contract.stacks import Runner, runner_of
from ..exceptions import LockUnavailable
from ..utils.clock import monotonic

Circle = tuple[str, ...]  # the locks that a holder waits through, ending with its own

_WORTH_A_SEARCH = 0.5  # seconds of waiting. Shorter waits are a lock's ordinary work.
_TIME_FOR_QUESTIONS = 0.5  # after this, no further process is asked


class _Wait(NamedTuple):
    """A holder of one lock that waits for another."""

    holds: str
    awaits: str


def find_deadlocks(backend: BaseBackend, locks: Collection[LockInfo]) -> dict[str, Circle]:
    """The circles of deadlocked holders by their ids, for those locks at least."""
    longest_wait = max((one.waiting_for for lock in locks for one in lock.queue), default=0)
    if longest_wait < _WORTH_A_SEARCH:
        return {}
    first_look = _with_waiters(backend, locks)
    suspects = find_circles(first_look)
    if not suspects:
        return {}
    # Locks are read one by one. Only tickets that are in both looks were there at one time.
    seen = {one.id for lock in first_look for one in _tickets(lock)}
    second_look = backend.inspect([lock.name for lock in first_look])
    new = {one.id for lock in second_look for one in _tickets(lock)} - seen
    passed_on = set(_may_be_passed_on(backend, suspects))
    return find_circles(second_look, free=new | passed_on)


def find_awaited(backend: BaseBackend, lock: LockInfo) -> dict[str, LockInfo]:
    """The lock that each of this lock's holders is waiting for, by the holder's id."""
    runners = {holder.id: runner for holder in lock.holders if (runner := _working_runner(holder))}
    if not runners:
        return {}
    locks = _with_waiters(backend, [lock])
    awaited = {runner_of(waiter.id): other for other in locks for waiter in other.queue}
    return {id_: awaited[runner] for id_, runner in runners.items() if runner in awaited}


def find_circles(locks: Iterable[LockInfo], free: Collection[str] = ()) -> dict[str, Circle]:
    """It does no I/O. The tickets whose ids are in `free` count as able to go on."""
    by_name = {lock.name: lock for lock in locks}
    waits = _endless_waits(by_name.values(), free)
    leads_to: dict[str, set[str]] = collections.defaultdict(set)
    for wait in waits.values():
        leads_to[wait.holds].add(wait.awaits)
    circles = {
        wait: _shortest_path(leads_to, start=wait.awaits, goal=wait.holds)
        for wait in set(waits.values())
    }
    return {holder_id: circles[wait] for holder_id, wait in waits.items() if circles[wait]}


def _endless_waits(locks: Collection[LockInfo], free: Collection[str]) -> dict[str, _Wait]:
    """The holders that would wait for ever, by their ids.

    It starts from all holders. Each round takes out those that none of the remaining ones keeps
    waiting, since they can go on and release.
    """
    blocked = {
        holder.id: (lock.name, runner)
        for lock in locks
        for holder in lock.holders
        if holder.id not in free and (runner := _working_runner(holder))
    }
    while True:
        awaited_by = {
            runner_of(waiter_id): lock.name
            for lock in locks
            for waiter_id in _blocked_waiters(lock, blocked)
            if waiter_id not in free
        }
        waits = {}
        for holder_id, (name, runner) in blocked.items():
            awaited = awaited_by.get(runner)
            # A block re-enters its own lock. So a runner that waits for a lock that it holds has
            # most likely passed the first lease on, as when it feeds a pool of workers.
            if awaited is not None and awaited != name:
                waits[holder_id] = _Wait(holds=name, awaits=awaited)
        if len(waits) == len(blocked):
            return waits
        blocked = {holder_id: blocked[holder_id] for holder_id in waits}


def _blocked_waiters(lock: LockInfo, blocked_holders: Collection[str]) -> list[str]:
    """The first that those holders keep out, and all who queue behind it."""
    staying = sum(holder.id in blocked_holders for holder in lock.holders)
    if not staying:
        return []
    has_room = lock.mode == "shared" or (lock.mode == "semaphore" and staying < (lock.limit or 0))
    for position, waiter in enumerate(lock.queue):
        fits = has_room and waiter.mode == lock.mode
        if not fits:
            return [one.id for one in lock.queue[position:]]
    return []


def _shortest_path(leads_to: dict[str, set[str]], start: str, goal: str) -> Circle:
    paths: dict[str, Circle] = {start: (start,)}
    queue = collections.deque([start])
    while queue and goal not in paths:
        name = queue.popleft()
        for step in sorted(leads_to[name] - paths.keys()):
            paths[step] = (*paths[name], step)
            queue.append(step)
    return paths.get(goal, ())


def _may_be_passed_on(backend: BaseBackend, suspects: dict[str, Circle]) -> Iterator[str]:
    stop_at = monotonic() + _TIME_FOR_QUESTIONS
    for holder_id, circle in suspects.items():
        if monotonic() >= stop_at:
            return
        with contextlib.suppress(LockUnavailable):
            if backend.may_be_passed_on(circle[-1], holder_id):
                yield holder_id


def _with_waiters(backend: BaseBackend, known: Collection[LockInfo]) -> list[LockInfo]:
    unread = set(backend.names_with_waiters()) - {lock.name for lock in known}
    return [lock for lock in [*known, *backend.inspect(sorted(unread))] if lock.queue]


def _working_runner(holder: HolderInfo) -> Runner | None:
    """A runner has gone on from a lock that it has released or handed over."""
    return runner_of(holder.id) if holder.is_at_work else None


def _tickets(lock: LockInfo) -> list[HolderInfo | WaiterInfo]:
    return [*lock.holders, *lock.queue]
