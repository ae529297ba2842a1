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
# Without subscriptions, a process gives a sign of life each second. One that keeps the GIL, or
# can't reach the database for a while, misses some and is not dead.
_LONGEST_SILENCE = 25.0
_LONGEST_CIRCLE = 6  # that is spelled out whole


def diagnose(backend: BaseBackend, locks: list[LockInfo]) -> list[LockInfo]:
    """The same locks, if they are still taken, with `stuck` set on their holders."""
    # A dropped connection looks like a death at first, so look twice.
    suspects = {one.id: lock.name for lock in locks for one in lock.holders if _seems_dead(one)}
    if names := set(suspects.values()):
        time.sleep(_SIGN_OF_LIFE)
        others = [lock for lock in locks if lock.name not in names]
        locks = others + backend.inspect(sorted(names))
    circles = find_deadlocks(backend, locks)

    def judge(holder: HolderInfo) -> HolderInfo:
        has_just_renewed = (holder.renewed_ago or 0) < _SIGN_OF_LIFE
        if _seems_dead(holder) and (has_just_renewed or holder.id not in suspects):
            holder = replace(holder, alive=None, silent_for=None)
        if reason := _why_abandoned(holder):
            return replace(holder, stuck=reason)
        if circle := circles.get(holder.id):
            return replace(holder, stuck=_spell_out(circle), deadlock=circle)
        if reason := _why_overdue(holder, backend.config.stuck_after):
            return replace(holder, stuck=reason)
        return holder

    return [replace(lock, holders=tuple(map(judge, lock.holders))) for lock in locks]


def _seems_dead(holder: HolderInfo) -> bool:
    return holder.is_at_work and (holder.alive is False or _is_silent(holder))


def _is_silent(holder: HolderInfo) -> bool:
    return holder.silent_for is not None and holder.silent_for >= _LONGEST_SILENCE


def _why_abandoned(holder: HolderInfo) -> str | None:
    if holder.expires_in is None:
        return _("it has no expiry")
    if not holder.is_at_work:
        return None
    if holder.alive is False:
        return _("its process is gone")
    # A renewal is due every third of the lease.
    if holder.ttl and holder.renewed_ago and holder.renewed_ago > holder.ttl / 2:
        return _("its holder stopped renewing %(seconds).0f s ago") % {
            "seconds": holder.renewed_ago
        }
    if _is_silent(holder):
        return _("its process has been silent for %(seconds).0f s") % {"seconds": holder.silent_for}
    return None


def _why_overdue(holder: HolderInfo, stuck_after: float) -> str | None:
    if holder.resting:
        return None
    if holder.in_transit:
        age = holder.renewed_ago
        usual_limit = math.inf  # the hand-over has set its own
        words = _("it has been in transit longer than %(seconds)g s, and no task has resumed it")
    else:
        age = holder.held_for
        usual_limit = holder.max_hold or stuck_after
        words = _("it has been held longer than %(seconds)g s")
    limit = usual_limit if holder.stuck_after is None else holder.stuck_after
    if age is None or age <= limit:
        return None
    return words % {"seconds": limit}


def _spell_out(circle: Circle) -> str:
    first, *middle, own = map(shorten, circle)
    named = middle[: _LONGEST_CIRCLE - 2]
    steps = [_("it is in a deadlock: its holder waits for “%s”") % first]
    steps += [_("whose holder waits for “%s”") % name for name in named]
    if more := len(middle) - len(named):
        words = ngettext("and so on through %d more lock", "and so on through %d more locks", more)
        steps.append(words % more)
    steps.append(_("whose holder waits for “%s”") % own)
    return ", ".join(steps)
