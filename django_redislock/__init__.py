"""Distributed locks for Django, on the django-redis connection."""

from .contract.info import HolderInfo, LockInfo, WaiterInfo
from .exceptions import (
    InvalidLock,
    LockBusy,
    LockError,
    LockLost,
    LockMisconfigured,
    LockNameTooLong,
    LockUnavailable,
)
from .history.events import Event
from .leases.lease import Lease, current_lease
from .lock import Lock, aresume, distributed_lock, resume
from .names import lock_name
from .operations.history import list_events
from .operations.inspection import force_release, get_lock, list_locks

__all__ = [
    "Event",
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
    "aresume",
    "current_lease",
    "distributed_lock",
    "force_release",
    "get_lock",
    "list_events",
    "list_locks",
    "lock_name",
    "resume",
]
