"""The errors of django_redislock."""

from __future__ import annotations

from typing import TYPE_CHECKING

from django.core.exceptions import BadRequest, ImproperlyConfigured
from django.core.management.base import CommandError

if TYPE_CHECKING:
    from .contract.info import HolderInfo


class LockError(CommandError):
    """Base of all our errors.

    It is a `CommandError` so that any management command ends with one line and
    an exit status, while `call_command` still raises the error itself.
    """

    exit_status = 1

    def __init__(self, message: str = "", *, name: str | None = None) -> None:
        super().__init__(message, returncode=self.exit_status)
        self.name = name


class LockBusy(LockError):
    """The wait ran out. `holder` is None when another program holds the key."""

    exit_status = 75  # EX_TEMPFAIL

    def __init__(
        self, message: str = "", *, name: str | None = None, holder: HolderInfo | None = None
    ) -> None:
        super().__init__(message, name=name)
        self.holder = holder


class LockUnavailable(LockError):
    """The locks' server can't be reached, or refuses."""

    exit_status = 69  # EX_UNAVAILABLE


class LockLost(LockError):
    """The lease ended while the work was still running."""


class InvalidLock(LockError, ValueError):
    """A name, an option or a use of a lock that cannot work."""


class LockNameTooLong(InvalidLock, BadRequest):
    """Such a name is nearly always a client's input, so Django answers with 400."""


class LockMisconfigured(LockError, ImproperlyConfigured):
    """A fault in `REDISLOCK`, or in the cache that it names."""
