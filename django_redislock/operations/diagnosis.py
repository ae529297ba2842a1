"""Which holders are stuck, and why."""

from __future__ import annotations

import math
import time
from dataclasses import replace

from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..backends.base import BaseBackend
from ..contract.info import HolderInfo, LockInfo
from .deadlocks import Circle, find_deadlocks
from .names import shorten

# A live process that has lost its subscription renews at least twice a second.
_SIGN_OF_LIFE = 0.7
_LONGEST_CIRCLE = 6  # that is spelled out whole


def diagnose(backend: BaseBackend, locks: list[LockInfo]) -> list[LockInfo]:
    """The same locks, if they are still taken, with `stuck` set on their holders."""
    silent = {one.id: lock.name for lock in locks for one in lock.holders if _is_silent(one)}
    if suspects := set(silent.values()):
        # A dropped connection looks like a death at first, so look twice.
        time.sleep(_SIGN_OF_LIFE)
        others = [lock for lock in locks if lock.name not in suspects]
        locks = others + backend.inspect(sorted(suspects))
    circles = find_deadlocks(backend, locks)

    def judge(holder: HolderInfo) -> HolderInfo:
        if _is_silent(holder) and (
            holder.id not in silent or (holder.renewed_ago or 0) < _SIGN_OF_LIFE
        ):
            holder = replace(holder, alive=None)
        if reason := _why_abandoned(holder):
            return replace(holder, stuck=reason)
        if circle := circles.get(holder.id):
            return replace(holder, stuck=_spell_out(circle), deadlock=circle)
        reason = _why_overdue(holder, backend.config.stuck_after)
        return replace(holder, stuck=reason) if reason else holder

    return [replace(lock, holders=tuple(map(judge, lock.holders))) for lock in locks]


def _is_silent(holder: HolderInfo) -> bool:
    return holder.alive is False and not holder.resting and not holder.in_transit


def _why_abandoned(holder: HolderInfo) -> str | None:
    if holder.expires_in is None:
        return _("it has no expiry")
    if holder.resting or holder.in_transit:  # nobody is meant to renew these
        return None
    if holder.alive is False:
        return _("its process is gone")
    # A renewal is due every third of the lease.
    if holder.ttl and holder.renewed_ago and holder.renewed_ago > holder.ttl / 2:
        return _("its holder stopped renewing %(seconds).0f s ago") % {
            "seconds": holder.renewed_ago
        }
    return None


def _why_overdue(holder: HolderInfo, stuck_after: float) -> str | None:
    if holder.resting:
        return None
    if holder.in_transit:  # the hand-over has set its own time limit
        age, usual_limit = holder.renewed_ago, math.inf
        words = _("it has been in transit longer than %(seconds)g s, and no task has resumed it")
    else:
        age, usual_limit = holder.held_for, holder.max_hold or stuck_after
        words = _("it has been held longer than %(seconds)g s")
    limit = usual_limit if holder.stuck_after is None else holder.stuck_after
    return words % {"seconds": limit} if age and age > limit else None


def _spell_out(circle: Circle) -> str:
    first, *middle, own = map(shorten, circle)
    steps = [_("it is in a deadlock: its holder waits for “%s”") % first]
    steps += [_("whose holder waits for “%s”") % name for name in middle[: _LONGEST_CIRCLE - 2]]
    if more := len(middle[_LONGEST_CIRCLE - 2 :]):
        words = ngettext("and so on through %d more lock", "and so on through %d more locks", more)
        steps.append(words % more)
    return ", ".join([*steps, _("whose holder waits for “%s”") % own])
