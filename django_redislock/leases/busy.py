"""Whether a busy lock is really to be reported as busy, once the caller's `wait` has run out.

Two kinds of holder are no reason to give up, since neither is doing the caller's work:

- One that has committed, and only runs its `on_commit` hooks. A hook may have sent this caller.
- One that has died. Skipping for it would report success for work that nobody does.

The caller then tries again, and doesn't queue: if a third party gets the lock first, that is a
holder at work, and the caller must give up after all.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence

from ..backends import get_backend
from ..contract.info import HolderInfo, LockInfo
from ..core.keeper import Keeper
from ..core.ports import Port
from ..exceptions import LockBusy, LockUnavailable
from .options import Options

logger = logging.getLogger("django_redislock")

LONGEST_HOOKS = 5.0
_FIRST_PAUSE = 0.002
_LONGEST_PAUSE = 0.25
_MARGIN = 1.0  # for the tries themselves


class HolderIsDead(LockBusy):
    """`on_busy="skip"` doesn't apply to it."""


def skip_or_raise(busy: LockBusy, options: Options, *, work: str, label: str, key: str) -> None:
    """Record that the work is skipped, if it may be."""
    if options.on_busy != "skip" or isinstance(busy, HolderIsDead):
        raise busy
    logger.warning("Skipped %s: %s", work, busy)
    get_backend(options.using).history.record_skip(busy.name, label, key, busy.holder)


class SecondChance:
    def __init__(
        self, keeper: Keeper, options: Options, started_at: float, give_up_at: float
    ) -> None:
        self._backend = keeper.backend
        self._clock = keeper.clock
        self._skips = options.on_busy == "skip"
        self._limit = int(options.mode) if options.mode.isdigit() else None
        self._hooks_until = self._clock() + LONGEST_HOOKS
        self._dead_until = max(give_up_at, started_at + self._backend.config.ttl) + _MARGIN
        self._pause = _FIRST_PAUSE
        # By holder, as it was first seen. A rise in either is a sign of life.
        self._first_expiry: dict[str, float] = {}
        self._first_heard_at: dict[str, float] = {}

    async def wait_or_refuse(self, busy: LockBusy, port: Port) -> LockBusy | None:
        """The error to raise, or None after a pause that is to be followed by another try."""
        only_hooks = await self._only_hooks_are_in_the_way(busy, port)
        if not only_hooks and (refusal := await self._refusal(busy, port)):
            return refusal
        await port.alarm().wait(self._pause)
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)
        return None

    async def _only_hooks_are_in_the_way(self, busy: LockBusy, port: Port) -> bool:
        if not busy.holder or self._clock() >= self._hooks_until:
            return False
        if busy.holder.finishing or not self._limit:
            return busy.holder.finishing
        # The reply names one holder of a semaphore, and any of them may be about to leave.
        if not (lock := await self._inspect(busy, port)):
            return True
        working = sum(not one.finishing for one in lock.holders)
        return lock.limit == self._limit and working < self._limit and not lock.waiters

    async def _refusal(self, busy: LockBusy, port: Port) -> LockBusy | None:
        """None while the caller would skip for holders that may all be dead."""
        holder = busy.holder
        if not (self._skips and holder):
            return busy
        if _has_succeeded(holder) or (holder.alive and _has_renewed_lately(holder)):
            return busy
        asked_at = self._clock()
        lock = await self._inspect(busy, port)
        holders = lock.holders if lock else ()
        if any(self._justifies_a_skip(one, asked_at) for one in holders):
            return busy
        if self._can_wait_for(holders):
            return None
        return HolderIsDead(
            f"{busy} That holder seems to be dead, and its lease outlasts both wait and TTL, so "
            "the work was neither done nor skipped. Run it again later, or free the lock with "
            "`manage.py redislock release`.",
            name=busy.name,
            holder=busy.holder,
        )

    async def _inspect(self, busy: LockBusy, port: Port) -> LockInfo | None:
        """None if it is free by now, and in an outage, which the next try will report."""
        try:
            locks = await port.call(self._backend.inspect, [busy.name or ""])
        except LockUnavailable:
            return None
        return locks[0] if locks else None

    def _justifies_a_skip(self, holder: HolderInfo, asked_at: float) -> bool:
        """Whether it has succeeded, or has shown that it is alive."""
        if _has_succeeded(holder) or holder.host is None:
            return True
        heard_at = holder.heard_at or 0
        first_heard_at = self._first_heard_at.setdefault(holder.id, heard_at)
        alive = holder.alive or heard_at > first_heard_at
        if alive and _has_renewed_lately(holder):
            return True
        expires_in = holder.expires_in or 0
        first_seen = self._first_expiry.setdefault(holder.id, self._clock() + expires_in)
        clock_error = 0.01 + expires_in / 1000
        has_renewed = asked_at + expires_in > first_seen + clock_error
        return has_renewed

    def _can_wait_for(self, holders: Sequence[HolderInfo]) -> bool:
        left = self._dead_until - self._clock()
        outlast_us = [one for one in holders if one.alive is False and (one.expires_in or 0) > left]
        is_hopeless = bool(holders) and len(outlast_us) == len(holders)
        return left > 0 and not is_hopeless


def _has_renewed_lately(holder: HolderInfo) -> bool:
    """A machine that has lost its power keeps its subscription for minutes, but renews nothing."""
    return (holder.renewed_ago or 0) <= (holder.ttl or 0) / 2


def _has_succeeded(holder: HolderInfo) -> bool:
    """Only a success leaves a lock taken. One that runs its hooks may have committed a failure."""
    return holder.resting or holder.in_transit
