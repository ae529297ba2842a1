"""The locks that the tasks keep for themselves: marks, records of runs, and places in line."""

from __future__ import annotations

from ..backends import get_backend
from ..contract.info import HolderInfo
from ..contract.messages import EXCLUSIVE, Terms
from ..core.hold import Hold
from ..core.ports import BLOCKING, run_blocking
from ..core.process import keeper_of
from ..core.ticket import ENDED
from ..leases.options import Options
from ..leases.state import LeaseState
from ..orm.transaction import SUCCEEDED
from ..utils.clock import monotonic

_TTL = 5.0
_PROOF = "queued"  # no token has it, so resume() can't take a claim
_PLAIN = Options()


class Claim:
    """One caller's hold on such a lock. It never waits for it.

    It reports no grant, so it sends no signal and counts in no metric.
    """

    def __init__(self, name: str, using: str) -> None:
        self.name = name
        self.backend = get_backend(using)
        self.is_taken = False
        self._lease: LeaseState | None = None  # of the latest try

    def take(self, label: str, replacing: str | None = None) -> None:
        """Raises `LockBusy` if it is taken.

        `replacing` is the id of a holder that has handed it over. If that holder has gone,
        the error is `LockLost`.
        """
        self.let_go()
        terms = Terms(EXCLUSIVE, _TTL, label)
        hold = Hold(keeper_of(self.backend), self.name, terms)
        self._lease = LeaseState([hold], _PLAIN)
        adopts = [(replacing, _PROOF)] if replacing else ()
        run_blocking(self._lease.take(monotonic(), BLOCKING, adopts))
        self.is_taken = True

    def holder(self) -> HolderInfo | None:
        """Whoever has it now."""
        locks = self.backend.inspect([self.name])
        return next((holder for lock in locks for holder in lock.holders), None)

    def hand_over_at_end(self, within: float) -> None:
        """Have `let_go()` leave it in transit for that long, with no process that holds it.

        Nobody resumes it. A sender replaces it, a worker removes it, or it expires.
        """
        if self._lease and self.is_taken:
            self._lease.hand_over_at_end(within, _PROOF)

    def rest_at_end(self, seconds: float) -> None:
        if self._lease and self.is_taken:
            hold = self._lease.holds[0]
            hold.rest_for(monotonic() - hold.ticket.granted_at + seconds)

    def let_go(self) -> None:
        """Free it, unless it is to be handed over or to rest."""
        lease = self._lease
        self._lease = None
        self.is_taken = False
        if not lease:
            return
        hold = lease.holds[0]
        if hold.ticket.state == ENDED:  # as after a try that was turned away
            return
        try:
            run_blocking(lease.end(SUCCEEDED, BLOCKING))
        finally:
            hold.forget()  # so that a process's memory doesn't grow with its claims
