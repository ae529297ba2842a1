"""A small program that stops a process group when its lease ends.

It is a process of its own, so that it acts even when the one that holds the lease has
been killed or frozen. Its argument is the time between SIGTERM and SIGKILL. Each line of
its input has the group and the lease's deadline, by the clock of `utils/clock.py`.
"""

import contextlib
import os
import runpy
import select
import signal
import sys
from pathlib import Path

# Importing the package would load Django, which takes far longer than all the rest.
monotonic = runpy.run_path(str(Path(__file__).parents[1] / "utils" / "clock.py"))["monotonic"]


def watch(kill_after: float) -> None:
    group = 0
    deadline = 0.0
    terminated = False
    while True:
        timeout = max(deadline - monotonic(), 0) if group else None
        if select.select([sys.stdin], [], [], timeout)[0]:
            # One read empties the pipe, so it ends with the latest whole line.
            words = os.read(sys.stdin.fileno(), 1 << 20).split()
            if not words:  # the holder is gone
                break
            if not terminated:
                group = int(words[-2])
                deadline = float(words[-1])
        elif terminated:
            break
        else:
            os.killpg(group, signal.SIGTERM)
            deadline = monotonic() + kill_after
            terminated = True
    if group:
        os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    with contextlib.suppress(ProcessLookupError):
        watch(float(sys.argv[1]))
