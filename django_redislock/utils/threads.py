"""Threads of our own, which application code cannot fill up. They start on first use."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from ..exceptions import LockUnavailable
from .clock import monotonic

logger = logging.getLogger("django_redislock")

_THREAD_PREFIX = "redislock"

# Windows has no fork. uWSGI forks without these hooks, so safety rests on the pid.
register_at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **hooks: None)
yield_cpu: Callable[[], None] = getattr(os, "sched_yield", lambda: None)  # not on Windows


class NoThread(LockUnavailable, RuntimeError):
    """The process has as many threads as it may."""


def start_daemon(job: str, run: Callable[[], None]) -> None:
    pid = os.getpid()

    def target() -> None:
        contextvars.Context().run(run)  # some builds of Python would give it a copy of the caller's
        if os.getpid() != pid:
            # Only gevent's threads outlive a fork, and there they can't end without an error.
            threading.Event().wait()

    thread = threading.Thread(target=target, name=f"{_THREAD_PREFIX}-{job}", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise NoThread(f"Locks need the thread {thread.name!r}: {error}.") from error


def is_ours(thread: threading.Thread) -> bool:
    return thread.name.startswith(_THREAD_PREFIX)


class Mutex:
    """A lock for `with`, which a signal's exception can't leave locked.

    From Python 3.14, signals are handled between a lock's own `__enter__` and the block. They
    are not after a step of a `for` loop, nor after a return from Python code.
    """

    __slots__ = ("__exit__", "_acquisitions", "lock")
    __exit__: Callable[..., None]  # the lock's own, so that no Python code runs before it

    def __init__(self, lock: Any) -> None:
        self.lock = lock
        self._acquisitions = iter(lock.acquire, None)
        self.__exit__ = lock.__exit__

    def __enter__(self) -> None:
        for _ in self._acquisitions:
            return


class Once:
    """Something that only the first of several threads may do. Asking never blocks."""

    __slots__ = ("_unclaimed",)

    def __init__(self) -> None:
        self._unclaimed = [True]  # a list, because popping it is one atomic step

    @property
    def claimed(self) -> bool:
        return not self._unclaimed

    def claim(self) -> bool:
        """True for the first to ask."""
        try:
            return self._unclaimed.pop()
        except IndexError:
            return False


class Counter:
    """A count that threads, finalizers and signal handlers can change without a mutex."""

    __slots__ = ("_marks",)

    def __init__(self) -> None:
        self._marks: list[None] = []  # a list, because appending and popping are atomic steps

    @property
    def value(self) -> int:
        return len(self._marks)

    def add(self) -> None:
        self._marks.append(None)

    def subtract(self) -> None:
        self._marks.pop()


class Daemon:
    """A thread that the first of many callers starts."""

    def __init__(self, job: str, run: Callable[[], None]) -> None:
        self.is_started = False
        self._job = job
        self._run = run
        self._first = Once()

    def start(self) -> None:
        """Once this has returned, the thread exists. After `NoThread`, a later call tries again."""
        if not self.is_started:
            # Callers that race each start one, as none may wait for another or rely on its luck.
            start_daemon(self._job, self._run_if_first)
            self.is_started = True

    def _run_if_first(self) -> None:
        if self._first.claim():
            self._run()


class ThreadAlarm:
    """Wakes one sleeping thread. A ring never blocks, and is kept if nobody sleeps yet.

    Before Python 3.13, `SimpleQueue.get` can sleep for ever when its timeout is nearly
    up. `Event` has a mutex, which a signal's exception can leave locked.
    """

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self) -> None:
        if self._silent.locked():
            with contextlib.suppress(RuntimeError):  # another thread has just rung it
                self._silent.release()

    def wait(self, seconds: float) -> bool:
        return self._silent.acquire(timeout=max(seconds, 0))


class _Pool:
    """Unlike ThreadPoolExecutor, it takes work from finalizers and after the main thread ends."""

    def __init__(self, job: str, size: int) -> None:
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._threads = [Daemon(job, self._work) for _ in range(size)]
        self.unfinished = Counter()

    def secure_a_thread(self) -> None:
        self._threads[0].start()

    def submit(self, call: Callable[[], object]) -> None:
        self.secure_a_thread()
        with contextlib.suppress(NoThread):  # then the call waits for one of those that there are
            for thread in self._threads[1 : self.unfinished.value + 1]:
                thread.start()
        self.unfinished.add()
        self._calls.put(call)

    def _work(self) -> None:
        while True:
            try:
                self._calls.get()()
            except BaseException:  # also a receiver's sys.exit(), which would end this thread
                logger.exception("A background call failed.")
            self.unfinished.subtract()


_pools: dict[tuple[int, str], _Pool] = {}


def _pool(job: str, size: int) -> _Pool:
    key = (os.getpid(), job)
    return _pools.get(key) or _pools.setdefault(key, _Pool(job, size))


def call_soon(call: Callable[[], object]) -> None:
    """Make a call for a caller that must not block."""
    _pool("call", 16).submit(call)


def exchange_soon(call: Callable[[], object]) -> None:
    """Make an event loop's round trip. Each server that hangs takes up a few threads."""
    _pool("exchange", 64).submit(call)


def secure_renewals() -> None:
    """After this, `renew_soon` can't fail for lack of threads."""
    _pool("renew", 64).secure_a_thread()


def renew_soon(call: Callable[[], object]) -> None:
    """Make a keeper's round trips, which must never queue behind callers."""
    _pool("renew", 64).submit(call)


def report_soon(call: Callable[[], object]) -> None:
    """Run users' receivers and log handlers, away from renewals and round trips."""
    _pool("report", 1).submit(call)


def finish_calls(seconds: float) -> None:
    """As the process exits. The last call may be the release of a cancelled task."""
    give_up_at = monotonic() + seconds
    for (pid, job), pool in list(_pools.items()):
        if pid != os.getpid() or job == "renew":
            continue
        while pool.unfinished.value and monotonic() < give_up_at:
            time.sleep(0.005)
