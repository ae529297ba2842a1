"""What the tasks of both queues do. Each reports to the history, on the board.

A *job* is the text by which the history knows a piece of work. Requests that may merge have
the same. A task that is given no `seconds` stays in its body until the test lets its job go.
"""

import faulthandler
import signal
import time

from django_redislock import LockLost, LockUnavailable, current_lease, distributed_lock, resume
from django_redislock.tasks import unique

from ...support.board import await_go, board, report

TTL = 10  # so that the lock of a killed worker is soon free
LIMITS = {"limited": 2}

faulthandler.register(signal.SIGUSR2)


def record(event, **details):
    report("history", event=event, **details)


def _run(job, seconds, seen):
    lease = current_lease()
    record("began", job=job, run=lease.id, lock=lease.name, seen=seen)
    if seconds is None:
        await_go(job)
    else:
        time.sleep(seconds)
    record("ended", job=job, run=lease.id, lost=lease.lost)
    return job


def define(register, options_seen):
    """The tasks by their kind. `options_seen()` gives the running message's options."""

    def run(name, job, seconds, payload=None):
        return _run(job, seconds, {"payload": repr(payload), **options_seen()})

    def handed(name, job, seconds, payload=None, token=None):
        try:
            lease = resume(token)
        except LockLost:
            lease = distributed_lock(f"handed:{name}", ttl=TTL, wait=60).acquire()
        with lease:
            if board().delete(f"fail once {job}"):
                raise LockUnavailable("The test has asked for a retry.")
            return run(name, job, seconds, payload)

    locks = {
        "retry": distributed_lock("retry:{name}", ttl=TTL, on_busy="retry"),
        "limited": distributed_lock("limited:{name}", ttl=TTL, on_busy="retry", limit=2),
        "waits": distributed_lock("waits:{name}", ttl=TTL, wait=600),
        "impatient": distributed_lock("impatient:{name}", ttl=TTL, on_busy="retry", wait=0),
        "skip": distributed_lock("skip:{name}", ttl=TTL, on_busy="skip"),
        "unique": unique("unique:{name}", ttl=TTL),
        "delayed": unique("delayed:{name}", ttl=TTL, delay=1, max_delay=3),
        # Its name has all its arguments, so its mark has the same name in release 0.3.
        "whole": unique("whole:{name}:{job}:{seconds}", ttl=TTL, wait=0),
    }
    tasks = {kind: register(kind, lock(run)) for kind, lock in locks.items()}
    return {**tasks, "handed": register("handed", handed)}
