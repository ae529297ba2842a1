"""Threads of our own, which application code cannot fill up. They start on first use."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

THREAD_PREFIX = "redislock"

# Windows has no fork.
register_at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **hooks: None)

calls: ThreadPoolExecutor  # async callers' round trips
reports: ThreadPoolExecutor  # users' receivers and log handlers, kept away from renewals


def start_daemon(job: str, run: Callable[[], None]) -> None:
    pid = os.getpid()

    def target() -> None:
        run()
        if os.getpid() != pid:
            # Only gevent's threads outlive a fork, and there they can't end without an error.
            threading.Event().wait()

    threading.Thread(target=target, name=f"{THREAD_PREFIX}-{job}", daemon=True).start()


def _start_afresh() -> None:
    global calls, reports
    calls = ThreadPoolExecutor(4, f"{THREAD_PREFIX}-call")
    reports = ThreadPoolExecutor(1, f"{THREAD_PREFIX}-report")


_start_afresh()
register_at_fork(after_in_child=_start_afresh)
