"""Finding and freeing locks: the one source for the command and the admin."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable
from typing import NamedTuple

from .. import signals
from ..backends import get_backend
from ..backends.base import BaseBackend
from ..contract.info import HolderInfo, LockInfo
from ..exceptions import LockUnavailable
from ..orm.fence import forget_min_hold
from ..utils.text import printable
from .diagnosis import diagnose
from .names import check_text, name_matches

logger = logging.getLogger("django_redislock")


class Found(NamedTuple):
    locks: list[LockInfo]
    complete: bool  # False if there may be more foreign keys


class Release(NamedTuple):
    freed: list[HolderInfo]
    staying: list[HolderInfo]


def list_locks(
    pattern: str = "*", *, using: str = "default", quick: bool = False
) -> list[LockInfo]:
    """The locks whose name is `pattern` or matches it as a glob: stuck ones first, then by name.

    A quick listing takes no longer for a large cache, and may miss foreign keys in one.
    """
    return find_locks(pattern, using=using, quick=quick).locks


def find_locks(pattern: str = "*", *, using: str, quick: bool) -> Found:
    check_text("pattern", pattern)
    found = get_backend(using).find_names(lambda name: name_matches(name, pattern), quick)
    return Found(get_locks(found.names, using=using), found.complete)


def get_lock(name: str, *, using: str = "default") -> LockInfo | None:
    """One lock by its exact name, or None if it is free."""
    check_text("name", name)
    return next(iter(get_locks([name], using=using)), None)


def get_locks(names: Iterable[str], *, using: str = "default") -> list[LockInfo]:
    """Those of the names that are taken: stuck ones first, then by name."""
    backend = get_backend(using)
    locks = backend.inspect([name for name in names if name])
    return sorted(diagnose(backend, locks), key=stuck_first)


def stuck_first(lock: LockInfo) -> tuple[bool, str]:
    return not lock.stuck, lock.name


def force_release(
    name: str,
    holder: str | Collection[str] | None = None,
    *,
    using: str = "default",
    by: str | None = None,
) -> list[HolderInfo]:
    """Take a lock from the holder with that id (or those ids), or from all who hold it now.

    Returns those who lost it. A newer holder is never touched. `by` names the
    operator, for the log, the history and the signal.
    """
    ids = [holder] if isinstance(holder, str) else holder
    return release_holders(name, ids, using=using, by=by).freed


def release_holders(
    name: str, ids: Collection[str] | None, *, using: str, by: str | None
) -> Release:
    check_text("name", name)
    backend = get_backend(using)
    present = _holders_of(backend, name)
    chosen = {one.id for one in present} if ids is None else set(ids)
    leaving = [one for one in present if one.id in chosen]
    if any(one.resting for one in leaving):
        forget_min_hold(name, backend)  # or the next caller would put it back from the database
    freed = [one for one in leaving if _take_from(backend, name, one, by)]
    if present and not freed:  # the lock may have changed hands since it was read
        present = _holders_of(backend, name)
    return Release(freed, staying=[one for one in present if one.id not in chosen])


def _holders_of(backend: BaseBackend, name: str) -> list[HolderInfo]:
    locks = backend.inspect([name] if name else [])
    return [holder for lock in locks for holder in lock.holders]


def _take_from(backend: BaseBackend, name: str, holder: HolderInfo, by: str | None) -> bool:
    """Returns whether it still had the lock."""
    operator = printable(by or "a program")
    try:
        had_it = backend.force_release(name, holder.id)
    except LockUnavailable:
        logger.warning("Lock %r may have been taken from %s by %s.", name, holder, operator)
        raise
    if had_it:
        logger.warning("Lock %r was taken from %s by %s.", name, holder, operator)
        backend.history.record_forced_release(name, holder, by)
        using = backend.config.alias
        signals.send(signals.lock_force_released, name=name, using=using, holder=holder, by=by)
    return had_it
