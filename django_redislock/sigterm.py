"""By default SIGTERM ends Python at once, which would leave the lock to expire."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def unwind_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `SystemExit`, unless the program handles it."""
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
os.register_at_fork(after_in_child=_restore_default)


def _exit(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)
