"""Of the messages for one run, only one does the work.

A message can get stuck, as in a worker that has fetched it and is then stopped or killed. From
outside, that looks like a message in a deep queue. So a request that finds its run late sends a
*spare*. A message and its spares are *twins*, and share the id of their run.

The first twin to start holds a *record*, which is a lock with that id in its name. The record
rests after a success, and is freed by a failure or a death. A later twin steps aside for a record
that rests, comes back later while it is held, and otherwise runs. So a lost record costs a run.

No request is lost by stepping aside, because once a run's mark is removed, no later mark names that
run. So each request that has merged into the run came before its first twin began.
"""

from __future__ import annotations

import contextlib

from ..contract.info import HolderInfo
from ..exceptions import LockBusy, LockError
from .claims import Claim
from .rules import Rules

_REMEMBER_FOR = 600


class TwinAtWork(LockBusy):
    """Another delivery of this run is doing the work, and may yet fail."""


class TwinHasSucceeded(LockError):
    """Another delivery of this run has done the work."""


class RunRecord:
    def __init__(self, mark: str, run: str, task: str, rules: Rules) -> None:
        self._claim = Claim(f"{mark}@run:{run}", rules.options.using)
        self._label = f"run of {task}"
        self._keep_for = rules.expires

    def exists(self) -> bool:
        return self._claim.holder() is not None

    def raise_if_twin_has_started(self) -> None:
        if not self._claim.is_taken and (holder := self._claim.holder()):
            raise self._error_for(holder)

    def begin(self) -> None:
        """Raises if a twin has started first."""
        if self._claim.is_taken:
            return
        try:
            self._claim.take(self._label)
        except LockBusy as busy:
            raise self._error_for(busy.holder) from None

    def end(self, succeeded: bool) -> None:
        if succeeded:
            self._claim.rest_at_end(self._keep_for)
        self._claim.let_go()

    def _error_for(self, holder: HolderInfo | None) -> LockError:
        name = self._claim.name
        if holder and holder.resting:
            return TwinHasSucceeded("Another message has done this run's work.", name=name)
        return TwinAtWork("Another message is doing this run's work.", name=name, holder=holder)


class SecondDelivery:
    """Twins that a broker has made, by delivering a message again while it runs.

    The first delivery doesn't expect a twin, and most have none. So the second leaves a notice,
    and only then does the first leave a record of its success. Without that, a task that outlasts
    the broker's patience would be delivered again in each run, and so run for ever.
    Nothing here raises, since an error only costs a run.
    """

    def __init__(self, key: str, task: str, using: str) -> None:
        self._notice = Claim(f"{task}#delivered-again:{key}", using)
        self._record = Claim(f"{task}#done:{key}", using)
        self._label = f"run of {task}"

    def announce(self) -> None:
        self._leave(self._notice)

    def tell_of_success(self) -> None:
        if _is_there(self._notice):
            self._leave(self._record)

    def is_needless(self) -> bool:
        return _is_there(self._record)

    def _leave(self, claim: Claim) -> None:
        with contextlib.suppress(LockError):
            claim.take(self._label)
            claim.rest_at_end(_REMEMBER_FOR)
        claim.let_go()


def _is_there(claim: Claim) -> bool:
    with contextlib.suppress(LockError):
        return claim.holder() is not None
    return False
