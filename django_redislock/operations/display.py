"""Locks in words, the same for the command and the admin."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from django.utils.timezone import localtime
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..contract.info import HolderInfo, LockInfo, WaiterInfo
from ..history.events import Event, Kind
from ..history.store import Tally
from ..leases.labels import is_mark
from ..utils.text import printable
from .contention import Contention
from .names import shorten, spell

UNKNOWN = "-"
_MOST_NAMED = 3


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < 10:
        return f"{max(seconds, 0):.1f}s"
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes}m"
    return f"{minutes}m {seconds}s" if minutes else f"{seconds}s"


def moment(when: datetime | None) -> str:
    return f"{localtime(when):%Y-%m-%d %H:%M:%S %Z}" if when else _("not yet")


def ago(when: datetime | None) -> str:
    return _("%s ago") % duration(time.time() - when.timestamp()) if when else UNKNOWN


def mode(lock: LockInfo) -> str:
    words = mode_name(lock.mode)
    return f"{words} ({lock.limit})" if lock.limit else words


def mode_name(name: str) -> str:
    return {
        "exclusive": _("exclusive"),
        "shared": _("shared"),
        "semaphore": _("semaphore"),
        "foreign": _("foreign"),
    }[name]


def who(one: HolderInfo | WaiterInfo | Event) -> str:
    if one.host is None:
        return _("another program")
    if one.label is None:
        return printable(_("%(host)s (pid %(pid)s)") % vars(one))
    return printable(_("%(label)s on %(host)s (pid %(pid)s)") % vars(one))


def who_all(holders: Sequence[HolderInfo]) -> str:
    first, *others = holders
    if not others:
        return who(first)
    words = ngettext("%(who)s and %(count)d other", "%(who)s and %(count)d others", len(others))
    return words % {"who": who(first), "count": len(others)}


def expiry(holder: HolderInfo) -> str:
    return _("never") if holder.expires_in is None else duration(holder.expires_in)


def state(subject: LockInfo | HolderInfo) -> str:
    if subject.stuck:
        return _("stuck: %(reason)s") % {"reason": subject.stuck}
    holders = subject.holders if isinstance(subject, LockInfo) else (subject,)
    moving = [holder for holder in holders if holder.in_transit]
    if not moving:
        return _("kept by min_hold") if subject.resting else _("held")
    if len(moving) < len(holders):
        return _("held, with %d in transit") % len(moving)
    words = _("queued for %s") if is_mark(moving[0]) else _("in transit for %s")
    return words % duration(max(holder.renewed_ago or 0 for holder in moving))


def foreign_keys_left(count: int) -> str:
    words = ngettext(
        "%d foreign key is left alone: it may be another program's lock, or its data.",
        "%d foreign keys are left alone: they may be another program's locks, or its data.",
        count,
    )
    return words % count


def foreign_key_warning() -> str:
    return _(
        "Releasing a foreign key deletes it, whatever it holds, and its owner is not told. "
        "A newer holder that has set the same value can't be told apart, and would lose it too."
    )


def effects_of_release(locks: Sequence[LockInfo]) -> list[str]:
    """What becomes of each kind of holder that these locks have, but for foreign keys."""
    holders = [holder for lock in locks if not lock.foreign for holder in lock.holders]
    effects = list(dict.fromkeys(map(_effect_of_release, holders)))
    deadlocked = [lock for lock in locks if any(holder.deadlock for holder in lock.holders)]
    if len(deadlocked) > 1:
        effects.append(_("To end a deadlock, it is enough to release one of its locks."))
    return effects


def _effect_of_release(holder: HolderInfo) -> str:
    if is_mark(holder):
        return _(
            "Releasing a queued task's mark doesn't cancel the task, which will still run. The "
            "next request will queue another run, where it would have been dropped."
        )
    if holder.in_transit:
        return _(
            "A lock in transit can't be resumed once it is released. Its task stays in the queue, "
            "and when it starts it will fail with LockLost, without doing its work."
        )
    if holder.resting:
        return _("The work under a lock kept by min_hold is done, and may then run again at once.")
    return _("A holder that is still working will be told, but may overlap with the next one.")


def by_urgency(lock: LockInfo) -> list[HolderInfo]:
    """The holders: stuck ones first, then the oldest."""
    return sorted(lock.holders, key=lambda holder: (not holder.stuck, -(holder.held_for or 0)))


def facts(holder: HolderInfo) -> list[tuple[str, str]]:
    """All that is known of a holder, as captions and values."""

    def if_known(seconds: float | None) -> str | None:
        return None if seconds is None else duration(seconds)

    renewal = _("Handed over") if holder.in_transit else _("Last renewal")
    renewed_ago = if_known(holder.renewed_ago)
    stuck_after = _("never") if holder.stuck_after == math.inf else if_known(holder.stuck_after)
    rows = [
        (_("State"), state(holder)),
        (_("Label"), holder.label),
        (_("Host"), holder.host),
        (_("Process id"), holder.pid),
        (_("Held for"), if_known(holder.held_for)),
        (_("Expires in"), expiry(holder)),
        (renewal, renewed_ago and _("%s ago") % renewed_ago),
        (_("Lease"), if_known(holder.ttl)),
        (_("Longest hold"), if_known(holder.max_hold)),
        (_("Stuck after"), stuck_after),
        (_("Fence"), holder.fence),
        (_("Holder id"), holder.id),
    ]
    return [(caption, printable(str(value))) for caption, value in rows if value]


def awaited(lock: LockInfo) -> str:
    """A lock that a holder is waiting for."""
    words = {"name": shorten(lock.name), "who": who_all(by_urgency(lock))}
    return _("“%(name)s”, held by %(who)s") % words


def event_kinds() -> dict[Kind, str]:
    return {
        "lost": _("lost"),
        "expired": _("expired"),
        "forced": _("forced"),
        "timeout": _("timeout"),
        "skipped": _("skipped"),
        "forgot": _("forgot"),
    }


def event_name(event: Event) -> str:
    return spell(event.name) if event.name else _("(all locks)")


def what_happened(event: Event) -> str:
    """As a sentence about the holder or caller that `who` names."""
    sentence = _words_for(event) % {
        "time": duration(event.seconds),
        "by": event.by or _("a program"),
        "holder": event.holder or _("another holder"),
        "server": event.server,
    }
    if event.count > 1:
        sentence += " " + _("This happened %d times.") % event.count
    return printable(sentence)


def _words_for(event: Event) -> str:
    was_foreign_key = event.kind == "forced" and event.seconds is None
    if was_foreign_key:
        return _("The key was deleted by %(by)s.")
    if event.kind == "expired" and event.in_transit:
        return _("It handed the lock to a task, which didn't resume it in time.")
    return {
        "lost": _("It lost its lease, %(time)s after it took the lock."),
        "expired": _("It died or stalled, and its lease ran out after %(time)s."),
        "forced": _("The lock was taken from it by %(by)s, after %(time)s."),
        "timeout": _("It gave up after waiting %(time)s for %(holder)s."),
        "skipped": _("Its run was skipped, as %(holder)s had the lock."),
        "forgot": _(
            "It found that the server at %(server)s had lost track of its locks, as in a flush, "
            "a restart or a failover."
        ),
    }[event.kind]


class Figures(NamedTuple):
    waited: str
    turned_away: str
    total_wait: str
    longest_wait: str


def figures(tally: Tally) -> Figures:
    return Figures(
        waited=f"{tally.waited:,}",
        turned_away=f"{tally.turned_away:,}",
        total_wait=_wait(tally.total_wait),
        longest_wait=_wait(tally.longest_wait),
    )


def busiest_names(row: Contention) -> dict[str, str]:
    """Words for each of a row's most wanted names. A row of one lock needs none."""
    if row.subject.name:
        return {}
    busiest = row.names.most_common(_MOST_NAMED)
    return {name: f"{shorten(name)} ({callers:,})" for name, callers in busiest}


def functions(row: Contention) -> str:
    """Those that contended, unless the row's title says it."""
    keys = [key for key in row.keys if key != row.subject.title]
    if not keys:
        return ""
    words = {"functions": ", ".join(keys[:_MOST_NAMED]), "more": len(keys) - _MOST_NAMED}
    if len(keys) > _MOST_NAMED:
        return _("Wanted by %(functions)s and %(more)d more") % words
    return _("Wanted by %(functions)s") % words


def _wait(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}ms" if 0 < seconds < 0.1 else duration(seconds)


def no_history(using: str) -> str:
    return _("The alias “%s” keeps no history, since its HISTORY is 0.") % printable(using)
