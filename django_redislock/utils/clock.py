"""The clock of every deadline. Like Redis's, it runs on when this process or machine does not.

`time.monotonic` stops while a Linux or macOS machine sleeps, so a holder would wake up sure of a
lease that ended long ago. Linux counts sleep in `CLOCK_BOOTTIME`, macOS in `CLOCK_MONOTONIC`, and
Windows in `time.monotonic`. Never compare this clock's times with those of another.
"""

import functools
import time
from collections.abc import Callable

_CLOCK = getattr(time, "CLOCK_BOOTTIME", getattr(time, "CLOCK_MONOTONIC", None))

# freezegun replaces each module's attribute that is `time.monotonic`, and can't see into a partial.
monotonic: Callable[[], float] = (
    functools.partial(time.monotonic)
    if _CLOCK is None
    else functools.partial(time.clock_gettime, _CLOCK)
)
