"""The one rule for whether a lease's work has succeeded. `min_hold`, skips and tasks all ask it.

Work succeeds if it returns, is read to its end, or ends in an exception that means "done".
It fails if it answers with 400 or more, raises anything else, is cancelled or is closed early.
Work that never says how it went, such as one still open when its process exits, has failed too.

When in doubt it is a failure, since that only lets the work run again.
"""

from __future__ import annotations

import inspect
import itertools
import traceback
from types import FrameType

from django.core.management.base import CommandError
from django.http import HttpResponseBase

from ..orm.transaction import FAILED, FAILED_QUIETLY, SUCCEEDED, Ending

# By package and name, so that none has to be installed. django-click and django-typer pass the
# first two on. An `Exit` means "done" only if its status is 0.
_MEAN_DONE = {
    ("click", "Exit"),
    ("typer", "Exit"),
    ("channels", "StopConsumer"),
    ("celery", "Ignore"),
}


def has_succeeded(error: BaseException | None = None, result: object = None) -> bool:
    """Give the exception that the work ended in, or else what it returned."""
    if error is not None:
        return _means_done(error) and not _comes_from_a_signal_handler(error)
    return not (isinstance(result, HttpResponseBase) and result.status_code >= 400)


def ending_of(error: BaseException | None = None, result: object = None) -> Ending:
    """For a scope. A loss never replaces the exception of work that has failed."""
    has_nothing_to_judge = error is None and result is None  # as at the end of most blocks
    if has_nothing_to_judge or has_succeeded(error, result):
        return SUCCEEDED
    return FAILED_QUIETLY if error is None else FAILED


def ending_at_release(being_handled: BaseException | None) -> Ending:
    """For `release()`, which can't tell `finally` from an `except` after which the caller goes on.

    So it reports a loss, unless the task or the process is being stopped.
    """
    if has_succeeded(being_handled):
        return SUCCEEDED
    return FAILED_QUIETLY if isinstance(being_handled, Exception) else FAILED


def _means_done(error: BaseException) -> bool:
    if isinstance(error, SystemExit):
        return error.code in (0, None)
    if isinstance(error, CommandError):
        return error.returncode == 0
    kinds = {(str(kind.__module__).partition(".")[0], kind.__name__) for kind in type(error).mro()}
    return bool(kinds & _MEAN_DONE) and getattr(error, "exit_code", 0) == 0


def _comes_from_a_signal_handler(error: BaseException) -> bool:
    """Many programs answer SIGTERM with `sys.exit(0)`, however far their work has got.

    A handler is known by its arguments, among which is the frame that it has interrupted.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        argument is caller
        for caller, callee in itertools.pairwise(frames)
        for argument in _arguments_of(callee)
    )


def _arguments_of(frame: FrameType) -> list[object]:
    names, star, _, values = inspect.getargvalues(frame)
    starred = values.get(star) if star else None
    named = [values.get(name) for name in names]
    return [*named, *starred] if isinstance(starred, tuple) else named
