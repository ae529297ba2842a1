"""What a decorated management command gets besides its lock."""

from __future__ import annotations

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from ..exceptions import LockLost
from ..utils.threads import register_at_fork
from .options import Options

logger = logging.getLogger("django_redislock")


@contextlib.contextmanager
def running_a_command(options: Options) -> Iterator[None]:
    with unwind_on_sigterm(), _print_each_problem_once(options):
        yield


@contextlib.contextmanager
def _print_each_problem_once(options: Options) -> Iterator[None]:
    """With no handler, logging prints a loss, and then Django prints it again as `LockLost`."""
    if logger.hasHandlers() or options.on_lost == "log":
        yield
        return
    handler = _ErrorsLast(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    except LockLost:
        handler.errors.clear()
        raise
    finally:
        logger.removeHandler(handler)
        for record in handler.errors:
            _print(record)


class _ErrorsLast(logging.Handler):
    def __init__(self, level: int) -> None:
        super().__init__(level)
        self.errors: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR or self.errors:  # only the first can come again
            _print(record)
        else:
            self.errors.append(record)


def _print(record: logging.LogRecord) -> None:
    if logging.lastResort:
        logging.lastResort.handle(record)


@contextlib.contextmanager
def unwind_on_sigterm() -> Iterator[None]:
    """Unless the program handles it, SIGTERM ends Python at once and leaves the lock taken."""
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
    ):
        yield
        return
    signal.signal(signal.SIGTERM, _exit)
    try:
        yield
    finally:
        _restore_default()


def _restore_default() -> None:
    if signal.getsignal(signal.SIGTERM) is _exit:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


# A forked child holds no lock, and must not unwind its parent's stack.
register_at_fork(after_in_child=_restore_default)


def _exit(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)
