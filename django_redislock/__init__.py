"""Distributed locks for Django, on the django-redis connection."""

from .exceptions import (
    InvalidLock,
    LockBusy,
    LockError,
    LockLost,
    LockMisconfigured,
    LockNameTooLong,
    LockUnavailable,
)
from .info import HolderInfo, LockInfo, WaiterInfo
from .inspection import force_release, get_lock, list_locks
from .lease import Lease
from .lock import Lock, distributed_lock
from .scopes import current_lease

__all__ = [
    "HolderInfo",
    "InvalidLock",
    "Lease",
    "Lock",
    "LockBusy",
    "LockError",
    "LockInfo",
    "LockLost",
    "LockMisconfigured",
    "LockNameTooLong",
    "LockUnavailable",
    "WaiterInfo",
    "current_lease",
    "distributed_lock",
    "force_release",
    "get_lock",
    "list_locks",
]
