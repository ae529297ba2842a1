"""Finding and freeing locks: the one source for the command and the admin."""

from __future__ import annotations

import logging
from dataclasses import replace
from fnmatch import fnmatchcase

from django.utils.translation import gettext as _

from . import signals
from .backends import get_backend
from .info import HolderInfo, LockInfo
from .text import printable

logger = logging.getLogger("django_redislock")


def list_locks(pattern: str = "*", *, using: str = "default") -> list[LockInfo]:
    """The locks whose name is `pattern` or matches it as a glob: stuck ones first, then by name."""
    backend = get_backend(using)
    names = backend.find_names(lambda name: name == pattern or fnmatchcase(name, pattern))
    locks = [_diagnose(lock, backend.config.stuck_after) for lock in backend.inspect(names)]
    return sorted(locks, key=lambda lock: (not lock.stuck, lock.name))


def get_lock(name: str, *, using: str = "default") -> LockInfo | None:
    """One lock by its exact name, or None if it is free."""
    backend = get_backend(using)
    found = backend.inspect([name] if name else [])
    return _diagnose(found[0], backend.config.stuck_after) if found else None


def force_release(
    name: str, holder: str | None = None, *, using: str = "default", by: str | None = None
) -> list[HolderInfo]:
    """Take a lock from the holder with that id, or from all who hold it now.

    Returns those who lost it. A newer holder is never touched. `by` names the
    operator, for the log and the signal.
    """
    lock = get_lock(name, using=using)
    backend = get_backend(using)
    freed = []
    for shown in lock.holders if lock else ():
        if holder in (None, shown.id) and backend.force_release(name, shown.id):
            freed.append(shown)
            who = printable(by or "a program")
            logger.warning("Lock %r was taken from %s by %s.", name, shown, who)
            signals.send(signals.lock_force_released, name=name, using=using, holder=shown, by=by)
    return freed


def _diagnose(lock: LockInfo, stuck_after: float) -> LockInfo:
    reasons = [_why_stuck(holder, stuck_after) for holder in lock.holders]
    if not any(reasons):
        return lock
    holders = (replace(h, stuck=reason) for h, reason in zip(lock.holders, reasons, strict=True))
    return replace(lock, holders=tuple(holders))


def _why_stuck(holder: HolderInfo, stuck_after: float) -> str | None:
    if holder.expires_in is None:
        return _("it has no expiry")
    if holder.resting:
        return None
    if holder.alive is False:
        return _("its process is gone")
    # A renewal is due every third of the lease.
    if holder.ttl and holder.renewed_ago and holder.renewed_ago > holder.ttl / 2:
        return _("its holder stopped renewing %(seconds).0f s ago") % {
            "seconds": holder.renewed_ago
        }
    limit = holder.max_hold or stuck_after
    if holder.held_for and holder.held_for > limit:
        return _("it has been held longer than %(seconds)g s") % {"seconds": limit}
    return None
