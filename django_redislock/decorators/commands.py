"""What a decorated management command gets besides its lock."""

from __future__ import annotations

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from ..exceptions import LockLost
from ..leases.options import Options
from ..utils.threads import register_at_fork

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
    held_back: list[logging.LogRecord] = []

    def hold_back_the_first_error(record: logging.LogRecord) -> bool:
        if record.levelno < logging.ERROR or held_back:
            return True
        held_back.append(record)
        return False

    logger.addFilter(hold_back_the_first_error)
    try:
        yield
    except LockLost:
        held_back.clear()
        raise
    finally:
        logger.removeFilter(hold_back_the_first_error)
        for record in held_back:
            logger.handle(record)


@contextlib.contextmanager
def unwind_on_sigterm() -> Iterator[None]:
    """Unless the program handles it, SIGTERM ends Python at once and leaves the lock taken."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    program_handles_it = signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
    if program_handles_it or not in_main_thread:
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
