"""Threads of our own, which application code cannot fill up. They start on first use."""

import os
from concurrent.futures import ThreadPoolExecutor

THREAD_PREFIX = "redislock"

calls: ThreadPoolExecutor  # async callers' round trips
reports: ThreadPoolExecutor  # users' receivers and log handlers, kept away from renewals


def _start_afresh() -> None:
    global calls, reports
    calls = ThreadPoolExecutor(4, f"{THREAD_PREFIX}-call")
    reports = ThreadPoolExecutor(1, f"{THREAD_PREFIX}-report")


_start_afresh()
os.register_at_fork(after_in_child=_start_afresh)
