"""How the tasks that want one busy lock share their workers with all other tasks.

If every task waited in its worker, one name could fill all the workers. If none did, the lock
would lie idle between their visits, and callers that do wait would always be first. So one task
for each name stands in line, for a short while. The others come back later, after pauses that
grow and are spread out, so that one of them soon takes its place.
"""

from __future__ import annotations

import random

from ..contract.info import HolderInfo
from ..exceptions import LockBusy, LockError
from .claims import Claim

PAUSE_IN_OUTAGE = 2.0
LONGEST_PAUSE = 30.0
FIRST_PATIENCE = 5.0
_FIRST_PAUSE = 2.0
_GROWTH = 1.12  # any faster, and the lock idles while the last of a backlog are away
_MOST_GROWTHS = 25  # by then, both have reached their limit
_JITTER = 0.4
_SHARE_OF_TIME_LIMIT = 0.1

_chance = random.SystemRandom()  # forked workers would share the state of any other


def pause_after(error: LockError, returns: int) -> float:
    """Work that has gone on for long will probably go on for long, and so will a backlog."""
    pause = _grown(_FIRST_PAUSE, returns) * _chance.uniform(1 - _JITTER, 1 + _JITTER)
    holder = error.holder if isinstance(error, LockBusy) else None
    if holder and holder.resting:
        rest = holder.expires_in or 0
        pause = max(pause, rest) if returns else rest
    elif holder:
        pause = max(pause, (holder.held_for or 0) / 10)
    return min(pause, LONGEST_PAUSE)


def patience_for(holder: HolderInfo | None, returns: int, time_limit: float) -> float:
    """How long to stand in line behind this holder. It is 0 where that would probably be in vain.

    It grows, so that a task also gets its turn among callers that hold the lock for long. It grows
    more slowly than time passes, so it doesn't catch up with a single long holder.
    """
    patience = min(_grown(FIRST_PATIENCE, returns), time_limit * _SHARE_OF_TIME_LIMIT)
    if not holder or holder.in_transit:  # the task that will resume it may need this worker
        return 0
    if holder.resting:  # its end is known, so the first pause is timed to meet it
        is_worth_it = returns > 0 and (holder.expires_in or 0) < patience
    else:
        is_worth_it = (holder.held_for or 0) < patience
    return patience if is_worth_it else 0


def take_place_in_line(name: str, using: str, label: str) -> Claim | None:
    """None if another task has it."""
    place = Claim(f"{name}#next", using)
    try:
        place.take(label)
    except LockError:
        place.let_go()
        return None
    return place


def _grown(first: float, returns: int) -> float:
    return min(first * _GROWTH ** min(returns, _MOST_GROWTHS), LONGEST_PAUSE)
