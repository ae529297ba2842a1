"""Where a lock's holders are in their code, and what it means when they don't say."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from django.utils.translation import gettext as _

from ..backends import get_backend
from ..contract.info import HolderInfo, LockInfo
from ..contract.stacks import TIME_TO_ANSWER, Stack

_ASKED_AT_ONCE = 32


def get_stacks(lock: LockInfo, holders: Sequence[HolderInfo]) -> list[Stack]:
    backend = get_backend(lock.using)

    def ask(holder: HolderInfo) -> Stack:
        if not holder.is_at_work:
            return Stack("released")
        if lock.foreign:
            return Stack("unsupported")
        return backend.ask_for_stack(lock.name, holder.id, TIME_TO_ANSWER)

    with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
        return list(pool.map(ask, holders))


def explain(stack: Stack, holder: HolderInfo) -> str:
    """The sentence that introduces a stack, or stands in its place."""
    if holder.host is None:
        return _("Another program set this key, and it can't be asked for a stack.")
    if holder.in_transit:
        return _("No code has this lock now: it is waiting for its task to start.")
    if holder.resting:
        return _("No code has this lock now: the work is done, and min_hold keeps it taken.")
    return {
        "running": _("The stack of its %s, most recent call last:") % _runner_name(stack),
        "ended": _(
            "The thread or task that took this lock has ended without releasing it. Its process "
            "keeps the lease and renews it, so it was either passed to other code or forgotten."
        ),
        "released": _("Its process no longer has this lock. It has just released or lost it."),
        "silent": _(
            "Its process is connected, but did not answer within %g s. It is frozen, overloaded, "
            "or in a call that lets no other thread run, or its host is down. If so, it isn't "
            "renewing either, and the lock will expire."
        )
        % TIME_TO_ANSWER,
        "gone": _(
            "Its process did not answer, as it isn't listening. It is dead or cut off from Redis, "
            "and the lock will expire, unless Redis only refuses it a subscription."
        ),
        "unsupported": _(
            "Asking for a stack needs the Redis backend. On the holder's host, "
            "`py-spy dump --pid %s` shows the same."
        )
        % holder.pid,
    }[stack.status]


def _runner_name(stack: Stack) -> str:
    names = {"task": _("asyncio task"), "greenlet": _("greenlet")}
    return names.get(stack.runner or "", _("thread"))
