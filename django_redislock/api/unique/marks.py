"""The mark that says that a task's run is queued, and has not started.

A request is dropped on the strength of a mark, so a wrong one loses work, while a missing one
only costs a run. Three rules keep a mark from being wrong:

- Its sender holds it while it publishes, and hands it over once the queue has the message.
  Only a mark in transit counts, so a publish that fails or is killed misleads nobody.
- The message names it, and the run removes it before its body starts.
- It counts only in the epoch in which it was granted. Whatever a snapshot, a replica or its
  sender has brought back may have been removed since.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import time
from collections.abc import Callable, Iterator

from ...backends import get_backend
from ...backends.info import HolderInfo
from ...backends.messages import EXCLUSIVE, Terms
from ...core.hold import Hold
from ...core.ports import BLOCKING, run_blocking
from ...core.process import keeper_of
from ...exceptions import LockBusy, LockLost, LockUnavailable
from ...orm.transaction import SUCCEEDED
from ...utils.clock import monotonic
from ..labels import is_mark, label_for_mark
from ..names import Names
from ..options import Options
from ..state import LeaseState

logger = logging.getLogger("django_redislock")

_TTL = 5.0  # while its sender publishes
_PUBLISH_TAKES = 2.0  # another sender that needs longer is not waited for
_LONGEST_PAUSE = 0.1
_PROOF = "queued"  # no token has it, so resume() can't take a mark


def mark_name(names: Names, task: str) -> str:
    """Tasks that share a lock have a mark each, since neither does the other's work."""
    if len(names) == 1:
        return f"{names[0]}#queued:{task}"
    digest = hashlib.sha256(json.dumps(names).encode()).hexdigest()[:32]
    return f"{names[0]}+{digest}#queued:{task}"


class Mark:
    """For one caller. It reports no grant, so it sends no signal and counts in no metric."""

    def __init__(self, name: str, task: str, using: str) -> None:
        self.name = name
        self._terms = Terms(EXCLUSIVE, _TTL, label_for_mark(task))
        self._backend = get_backend(using)
        self._hold: Hold | None = None  # of the latest try

    def publish_once(self, publish: Callable[[], object], lasts: float) -> None:
        """Publish, unless a run is queued."""
        with self._letting_go():
            if not self._take_unless(self._counts):
                publish()
                self._hand_over(lasts)

    def publish_again(self, publish: Callable[[], object], lasts: float) -> None:
        """For a run that comes back. Were its mark to lapse, runs would pile up behind it."""
        with self._letting_go():
            self._take_unless(lambda holder: False)
            publish()
            self._hand_over(lasts)

    def remove(self) -> None:
        """Raises `LockUnavailable` if it may still be there."""
        with self._letting_go():
            # Not inspect(), which would not wait for a sender that is putting its mark back.
            if holder := self._ask():
                self._backend.force_release(self.name, holder.id)

    def _take_unless(self, will_do: Callable[[HolderInfo], bool]) -> bool:
        """Returns whether the mark that is there will do. If not, ours replaces it if it can."""
        give_up_at, pause = monotonic() + 2 * _PUBLISH_TAKES, 0.002
        try:
            while (holder := self._ask()) and not will_do(holder):
                if monotonic() > give_up_at:
                    return False
                if holder.in_transit:
                    with contextlib.suppress(LockLost, LockBusy):  # someone was quicker
                        self._take(_PROOF, holder.id)  # in one step, so no request comes between
                        return False
                elif (holder.held_for or 0) > _PUBLISH_TAKES:
                    self._backend.force_release(self.name, holder.id)
                else:
                    time.sleep(pause := min(pause * 2, _LONGEST_PAUSE))
        except LockUnavailable as error:
            logger.warning("%r can't be set, so the task may run once more: %s", self.name, error)
            return False
        return holder is not None

    def _ask(self) -> HolderInfo | None:
        """Take the name if it is free. Returns the mark that is there instead, if it is one."""
        try:
            self._take()
        except LockBusy as busy:
            return busy.holder if busy.holder and is_mark(busy.holder) else None
        return None

    def _take(self, proof: str = "", *ids: str) -> None:
        self._hold = Hold(keeper_of(self._backend), self.name, self._terms)
        self._lease = LeaseState([self._hold], Options())
        run_blocking(self._lease.take(monotonic(), BLOCKING, [(id_, proof) for id_ in ids]))

    def _counts(self, holder: HolderInfo) -> bool:
        # An epoch's id and a fence are both the server's time, in microseconds.
        epoch = self._hold.ticket.contact.epoch.id if self._hold else 0
        return holder.in_transit and 0 < epoch <= (holder.fence or 0)

    def _hand_over(self, within: float) -> None:
        if self._hold:
            self._hold.hand_over(within, _PROOF)

    @contextlib.contextmanager
    def _letting_go(self) -> Iterator[None]:
        try:
            yield
        finally:
            if hold := self._hold:
                try:
                    run_blocking(self._lease.end(SUCCEEDED, BLOCKING))
                finally:
                    hold.forget()  # so that a sender's memory doesn't grow with its marks
