"""A small program that stops a process group when its lease ends.

It is a process of its own, so that it acts even when the one that holds the lease has
been killed or frozen. Its argument is the time between SIGTERM and SIGKILL. Each line of
its input has the group and the lease's deadline, by `time.monotonic()`.
"""

import contextlib
import os
import select
import signal
import sys
import time


def watch(kill_after: float) -> None:
    group, deadline, terminated = 0, 0.0, False
    while True:
        timeout = max(deadline - time.monotonic(), 0) if group else None
        if select.select([sys.stdin], [], [], timeout)[0]:
            # One read empties the pipe, so it ends with the latest whole line.
            words = os.read(sys.stdin.fileno(), 1 << 20).split()
            if not words:  # the holder is gone
                break
            if not terminated:
                group, deadline = int(words[-2]), float(words[-1])
        elif terminated:
            break
        else:
            os.killpg(group, signal.SIGTERM)
            deadline, terminated = time.monotonic() + kill_after, True
    if group:
        os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    with contextlib.suppress(ProcessLookupError):
        watch(float(sys.argv[1]))
