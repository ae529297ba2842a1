"""One caller's place in one lock's line, as its own process knows it.

Only this module writes a ticket's fields. It has no clock and no I/O: each event comes
with `now`, and `due_at` says when the next request is wanted.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from ..backends.messages import OFFER_LEASE, TIMEOUT, Intent, Terms, Verdict

if TYPE_CHECKING:
    from .contact import Contact, View

WAITING = "waiting"
HOLDING = "holding"  # sure or in doubt
LOST = "lost"  # its caller is still at work
PARKING = "parking"  # released, and to stay taken for `min_hold` or a hand-over
RESTING = "resting"
LEAVING = "leaving"
ENDED = "ended"

ENDING = (LEAVING, PARKING)  # the store has yet to hear of the release
OVER = (ENDED, LOST)  # it needs no request

TRANSITIONS = {
    WAITING: {"granted": HOLDING, "released": LEAVING, "finished": ENDED},
    HOLDING: {"lost": LOST, "released": LEAVING, "parked": PARKING},
    LOST: {"released": LEAVING},
    PARKING: {"confirmed": RESTING, "lost": LEAVING, "finished": ENDED},
    RESTING: {"lost": LEAVING, "finished": ENDED},
    LEAVING: {"lost": LEAVING, "finished": ENDED},
    ENDED: {},
}

CHECK_IN_EVERY = 0.25  # for waiters, and for releases that their callers have left undone
_POLL_EVERY = 0.5  # without messages, only a renewal finds a forced release
_CONFIRM_OFFER_AFTER = 0.05  # most holders are done by then
_LONGEST_DELAY = 120.0  # of a request in the network

# A holder stops believing a little before the server does: clocks run at
# slightly different rates, and the server counts whole milliseconds.
_CLOCK_RATE_MARGIN = 0.995
_ROUNDING_MARGIN = 0.002


class Owner(Protocol):
    def report_loss_soon(self) -> None: ...


FindOwner = Callable[[], Owner | None]  # a weak reference, so that a dropped lease is noticed


@dataclass(slots=True, eq=False)
class Ticket:
    id: str
    name: str
    terms: Terms
    ttl: float
    contact: Contact
    owner: FindOwner

    state: str = WAITING
    lost: bool = False  # for good, also after the release
    fence: int = 0
    wanted_fence: int = 0  # of the names that it was taken with
    revoked_fence: int = -1  # the news can come before the grant does

    # What the store has said, or may have done.
    view: View | None = None  # in which it was last confirmed
    sequence: int = 0  # of the last reply that had it waiting
    asked_at: float = 0.0  # when the last request that confirmed it was sent
    unanswered: int = 0  # requests that could put it into the store, and may still arrive
    endings_sent: int = 0  # requests to end or park it that may have taken effect
    stored: bool = False  # an answered request may have put it there
    queued: bool = False
    offer: tuple[int, int] = (0, 0)  # a fence that came by message, and the sequence it answers

    # Its times.
    granted_at: float = 0.0
    kept_until: float = 0.0  # the store has promised it until then
    deadline: float = 0.0  # it is lost by then. Later than `kept_until` only just after an offer.
    ends_at: float = math.inf  # no renewal goes past this
    released_at: float = 0.0
    sure_at_release: bool = False
    rests_until: float = 0.0
    proof: str = ""  # of a hand-over

    news: int = 0  # counts the changes that its callers may be waiting for
    alarms: tuple[Callable[[], object], ...] = ()

    # Questions.

    @property
    def sure_until(self) -> float:
        """After this, a holder is in doubt."""
        if self.state != HOLDING or not self.view:
            return -math.inf
        return self.kept_until if self.kept_until < self.view.sure_until else self.view.sure_until

    @property
    def is_behind(self) -> bool:
        """Whether it has a grant that the present epoch has not confirmed."""
        return (
            self.view is not None
            and self.view.epoch.id != self.contact.epoch.id
            and self.fence > 0
            and not self.lost
        )

    @property
    def is_unproven(self) -> bool:
        """Whether it was released in doubt. Work that ended sooner needs no word from the store."""
        return not (self.sure_at_release or self.lost) and self.fence > 0

    def interval(self) -> float:
        """The time between its requests."""
        if self.state == HOLDING:
            usual = self.ttl / 3
        elif self.state == RESTING:
            usual = math.inf
        else:
            return CHECK_IN_EVERY
        return usual if self.view and self.view.subscription else min(usual, _POLL_EVERY)

    def due_at(self) -> float:
        """When the keeper should next send a request for it."""
        if self.state in ENDING:
            return self.released_at + CHECK_IN_EVERY  # until then, its caller tries
        if self.state == WAITING and (self.offer[0] or not self.queued):
            return math.inf  # it is its caller's turn
        if self.view is not self.contact.view:
            return 0
        if self.kept_until < self.deadline:
            return min(self.granted_at + _CONFIRM_OFFER_AFTER, self.asked_at + self.interval())
        return self.asked_at + self.interval()

    def over_at(self) -> float:
        """When its time runs out."""
        if self.state == LEAVING:
            timeout = max(self.ttl, TIMEOUT, _LONGEST_DELAY if self.unanswered else 0)
            return self.released_at + timeout
        if self.state == RESTING:
            return self.rests_until
        return math.inf if self.state == WAITING else self.deadline

    # Requests.

    def ask(self) -> Intent:
        self.unanswered += 1
        self.offer = (0, 0)
        return Intent(self.id, self.name, self.terms, WAITING, self.ttl)

    def intent(self, now: float, restore: bool) -> Intent:
        """What to send now, in a renewal or, if it is leaving, in an unlock."""
        state = self.state
        fence = self.fence if self.fence > self.wanted_fence else self.wanted_fence
        if state in ENDING:
            self.endings_sent += 1
        if state == LEAVING:
            tombstone = self.unanswered > 0
            return Intent(self.id, self.name, self.terms, state, 0, fence, 0, restore, tombstone)
        self.unanswered += restore
        lease = min(self.ttl, self.ends_at - now)
        if state in (PARKING, RESTING):
            state, lease = RESTING, self.rests_until - now
        age = now - self.granted_at if fence else 0
        return Intent(
            self.id, self.name, self.terms, state, lease, fence, age, restore, False, self.proof
        )

    # Events: replies.

    def answered(self, intent: Intent, asked: bool, took_effect: bool) -> None:
        """The request that carried this intent will not arrive a second time."""
        if asked or (intent.restore and intent.state != LEAVING):
            self.arrived(took_effect)
        if not took_effect and intent.state in (RESTING, LEAVING):
            self.endings_sent -= 1

    def arrived(self, took_effect: bool) -> None:
        """A request that could put it into the store is accounted for."""
        self.unanswered -= 1
        self.stored |= took_effect

    def stands_in_line(self, view: View | None, sequence: int, sent_at: float) -> None:
        if self.state == WAITING and sequence > self.sequence:
            self.queued, self.view, self.sequence, self.asked_at = True, view, sequence, sent_at

    def turned_away(self, now: float) -> None:
        """The store has no ticket of ours, unless a request is still on its way."""
        if self.state == WAITING:
            self.stored = False
            self.release(now)

    def granted(self, now: float, fence: int, view: View, sent_at: float) -> bool:
        """Become the holder, unless the news is too old to leave time for a renewal."""
        if (
            self.state != WAITING
            or now - sent_at > self.ttl / 2
            or now >= view.sure_until
            or fence <= self.revoked_fence
        ):
            return False
        self.fence, self.view, self.granted_at, self.asked_at = fence, view, now, sent_at
        self.kept_until = self.deadline = _end_of(self.ttl, sent_at)
        self.state = TRANSITIONS[self.state]["granted"]
        return True

    def renewed(
        self, now: float, intent: Intent, verdict: Verdict, view: View | None, sent_at: float
    ) -> None:
        """The verdict on a intent that may be out of date by now."""
        state = RESTING if self.state == PARKING else self.state
        if intent.state != state or intent.fence != max(self.fence, self.wanted_fence):
            return
        if state == WAITING:
            self.should_ask()
        elif verdict != "stands" and self.state == PARKING:
            self._ended(intent, verdict)
        elif verdict != "stands" or (self.state == HOLDING and now >= self.deadline):
            self.lose()
        elif view and sent_at >= self.asked_at:
            self.fence, self.view, self.asked_at = intent.fence, view, sent_at
            if self.state == HOLDING:
                self.kept_until = self.deadline = _end_of(intent.lease, sent_at)
            elif self.state == PARKING:
                self.state = TRANSITIONS[self.state]["confirmed"]
            self.ring()

    def unlocked(self, intent: Intent, verdict: Verdict) -> None:
        if self.state == LEAVING:
            self._ended(intent, verdict)

    def _ended(self, intent: Intent, verdict: Verdict) -> None:
        if verdict == "freed" or not self.fence:
            return self.finish()
        # Not being there is our own doing only if an earlier try can have removed it: in the
        # same epoch, with no note of a revocation, and before the lease can have run out.
        by_earlier_try = (
            verdict == "gone"
            and self.endings_sent > 1
            and not intent.restore
            and self.released_at < self.kept_until
            # A server that won't say who it is can come back from a snapshot in the same epoch.
            and (self.sure_at_release or bool(self.contact.epoch.server))
        )
        if not by_earlier_try:
            self.lose()
            if intent.state == RESTING:
                return  # it is leaving now
        self.finish()

    # Events: messages, failures and the clock.

    def offered(self, fence: int, sequence: int) -> None:
        if self.state == WAITING:
            self.offer = (fence, sequence)
            self.ring()

    def accept_offer(self, now: float) -> bool:
        """Start on the message alone. The store keeps the lock only until it hears from us."""
        fence, sequence = self.offer
        promised = _end_of(min(self.ttl, OFFER_LEASE), self.asked_at)
        # An offer from before the last reply may belong to a queue that is gone.
        if not (fence and sequence >= self.sequence and self.view and now < promised):
            return False
        if accepted := self.granted(now, fence, self.view, self.asked_at):
            self.kept_until = promised
        return accepted

    def should_ask(self) -> None:
        if self.state == WAITING:
            self.queued = False
            self.ring()

    def revoked(self, fence: int) -> None:
        self.revoked_fence = max(fence, self.revoked_fence)
        if self.state == WAITING:
            self.should_ask()
        elif fence >= self.fence > 0:
            self.lose()

    def request_failed(self) -> None:
        """The store may never have heard that an offer was accepted."""
        if self.state == HOLDING:
            self.deadline = self.kept_until

    def time_passed(self, now: float) -> None:
        if now >= self.over_at():
            if self.state != LEAVING:
                self.lose()
                if self.unanswered:  # only an unlock stops a request that is still on its way
                    return
            self.finish()

    def lose(self) -> None:
        if self.state == RESTING and not self.unanswered:
            self.finish()
        elif "lost" in TRANSITIONS[self.state]:
            has_rested = self.rests_until and self.state != PARKING  # by then the work was done
            self.lost = self.lost or not has_rested
            self.state = TRANSITIONS[self.state]["lost"]
            self.ring()

    def finish(self) -> None:
        if "finished" in TRANSITIONS[self.state]:
            self.state = TRANSITIONS[self.state]["finished"]
            self.ring()

    # Events: its caller.

    def start_clock(self, at: float) -> None:
        """All the names of a lease are there. `min_hold` and `max_hold` count from here."""
        self.granted_at = at
        if self.terms.max_hold:
            self.ends_at = at + self.terms.max_hold

    def want_fence(self, fence: int) -> None:
        if self.state == HOLDING and fence > self.fence:
            self.wanted_fence = fence

    def mark_finishing(self) -> None:
        """Its work has committed. The store learns of that with the next renewal."""
        if self.state == HOLDING:
            self.terms = self.terms._replace(finishing=True)

    def stop_renewing(self) -> None:
        self.ends_at = min(self.ends_at, self.deadline)

    def release(self, now: float, rest_until: float = 0, proof: str = "") -> bool:
        """False if it has been released before."""
        if self.state == HOLDING and now >= self.deadline:
            self.lost = True
        elif self.state == HOLDING and self.view:
            self.sure_at_release = now < self.view.vouched_until and now < self.kept_until
        elif self.state not in (WAITING, LOST):
            return False
        self.released_at = now
        if self.state == HOLDING and not self.lost and rest_until > now:
            self.rests_until, self.proof = rest_until, proof
            self.terms = self.terms._replace(finishing=False)
            self.state = TRANSITIONS[self.state]["parked"]
        elif self.state == WAITING and not (self.unanswered or self.stored):
            self.state = TRANSITIONS[self.state]["finished"]  # the store has never had it
        else:
            self.state = TRANSITIONS[self.state]["released"]
        return True

    # Waking its callers.

    def ring(self) -> None:
        self.news += 1
        for alarm in self.alarms:
            alarm()

    def add_alarm(self, alarm: Callable[[], object]) -> None:
        self.alarms += (alarm,)

    def remove_alarm(self, alarm: Callable[[], object]) -> None:
        self.alarms = tuple(other for other in self.alarms if other != alarm)


def _end_of(lease: float, sent_at: float) -> float:
    """Count from before the request was sent: the server's lease began later."""
    return sent_at + lease * _CLOCK_RATE_MARGIN - _ROUNDING_MARGIN
