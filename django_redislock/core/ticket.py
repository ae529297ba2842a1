"""One caller's place in one lock's line, as its own process knows it.

A ticket is a state machine, and `TRANSITIONS` is all of it. An event that a state doesn't list
leaves the state as it is, since replies and messages may come late or twice. The other fields are
times, numbers from the store, and counts of requests that are unaccounted for.

A release doesn't end a ticket at once. Its state records whether the holder was sure or in doubt
at that moment, because work that ended in doubt counts only if the store confirms the lock.

Its caller and the keeper may both be trying to tell the store of the release. So a try that finds
the ticket gone has not yet shown a loss. `_explain_absence` weighs that, and names the event.

A `Hold` owns a ticket, and the keeper's mutex guards it. Only this module writes a ticket's
fields. It has no clock and no I/O: each event comes with `now`, and `due_at` says when the next
request is wanted.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from ..contract.messages import LONGEST_DELAY, OFFER_LEASE, TIMEOUT, Intent, Terms, Verdict
from .epoch import SURE_FOR, EpochTracker, Session

WAITING = "waiting"  # its caller is to ask, and no reply says that the store has it
RETRYING = "retrying"  # its caller is to ask again, and the store may have it
QUEUED = "queued"  # it stands in line, and the keeper checks it in
OFFERED = "offered"  # a message says that its turn has come
HOLDING = "holding"  # sure or in doubt
LOST = "lost"  # its caller is still at work
PARKING = "parking"  # released, and to stay taken for `min_hold` or a hand-over
PARKING_IN_DOUBT = "parking in doubt"
RESTING = "resting"  # the store keeps it taken
LEAVING = "leaving"  # released, and to be removed
LEAVING_IN_DOUBT = "leaving in doubt"
LEAVING_LOST = "leaving, lost"
MISSING = "missing"  # released and gone, and a try that is still under way will say why
WITHDRAWING = "withdrawing"  # to be removed, with no work that depends on the verdict
ENDED = "ended"
ENDED_LOST = "ended, lost"

_END_OF_A_WAIT = {"granted": HOLDING, "released": WITHDRAWING, "finished": ENDED}
_END_OF_A_RELEASE = {"lost": LEAVING_LOST, "missed": MISSING, "finished": ENDED}
_ReleaseEvent = Literal["lost", "missed", "finished"]  # the events that end a release
TRANSITIONS = {
    WAITING: {"stored": RETRYING, "queued": QUEUED, "offered": OFFERED, **_END_OF_A_WAIT},
    RETRYING: {"queued": QUEUED, "offered": OFFERED, **_END_OF_A_WAIT},
    QUEUED: {"called": RETRYING, "offered": OFFERED, **_END_OF_A_WAIT},
    OFFERED: {"declined": RETRYING, **_END_OF_A_WAIT},
    HOLDING: {
        "lost": LOST,
        "released": LEAVING,
        "released in doubt": LEAVING_IN_DOUBT,
        "parked": PARKING,
        "parked in doubt": PARKING_IN_DOUBT,
    },
    LOST: {"released": LEAVING_LOST},
    PARKING: {"confirmed": RESTING, **_END_OF_A_RELEASE},
    PARKING_IN_DOUBT: {"confirmed": RESTING, **_END_OF_A_RELEASE},
    RESTING: {"lost": WITHDRAWING, "finished": ENDED},
    LEAVING: _END_OF_A_RELEASE,
    LEAVING_IN_DOUBT: _END_OF_A_RELEASE,
    MISSING: _END_OF_A_RELEASE,
    LEAVING_LOST: {"finished": ENDED_LOST},
    WITHDRAWING: {"finished": ENDED},
    ENDED: {},
    ENDED_LOST: {},
}

UNGRANTED = frozenset({WAITING, RETRYING, QUEUED, OFFERED})
UNRELEASED = UNGRANTED | {HOLDING, LOST}
TO_PARK = frozenset({PARKING, PARKING_IN_DOUBT})
TO_REMOVE = frozenset({LEAVING, LEAVING_IN_DOUBT, LEAVING_LOST, WITHDRAWING})
RELEASE_UNSENT = TO_PARK | TO_REMOVE  # the store has yet to hear of the release
RELEASED_SURE = frozenset({PARKING, LEAVING})
RELEASED_IN_DOUBT = frozenset({PARKING_IN_DOUBT, LEAVING_IN_DOUBT})
NEEDS_NO_REQUEST = frozenset({LOST, MISSING, ENDED, ENDED_LOST})
_AFTER_A_LOSS = frozenset({LOST, LEAVING_LOST, ENDED_LOST})
WITH_A_GRANT = RELEASED_SURE | RELEASED_IN_DOUBT | {HOLDING, RESTING}

RENEWALS_PER_LEASE = 3
CHECK_IN_EVERY = 0.25  # for waiters, and for releases that their callers have left undone
_POLL_EVERY = 0.5  # without messages, only a renewal finds a forced release
_CONFIRM_OFFER_AFTER = 0.05  # most holders are done by then

# A holder stops believing a little before the server does: clocks run at
# slightly different rates, and the server counts whole milliseconds.
_CLOCK_RATE_MARGIN = 0.995
_ROUNDING_MARGIN = 0.002


class Owner(Protocol):
    @property
    def runner(self) -> Callable[[], object] | None:
        """A weak reference to the thread, task or greenlet that asked."""

    def report_loss_soon(self) -> None: ...


FindOwner = Callable[[], Owner | None]  # a weak reference, so that a dropped lease is noticed


@dataclass(slots=True, eq=False)
class Ticket:
    id: str
    name: str
    terms: Terms
    ttl: float
    tracker: EpochTracker  # of its shard
    session: Session  # in which it was last confirmed, or made
    owner: FindOwner

    state: str = WAITING
    lost: bool = False  # follows from the state. It is a field because each write asks.

    # Numbers from the store.
    fence: int = 0
    wanted_fence: int = 0  # the highest of the names that it was taken with
    revoked_fence: int = -1  # the news can come before the grant does
    sequence: int = 0  # of the last request that found it in line
    offer: tuple[int, int] = (0, 0)  # the fence that was offered, and the sequence that it answers

    was_kept_out: bool = False  # for statistics: it has waited for a holder, not just a roll call

    # Requests whose effect is unknown.
    unanswered: int = 0  # those that could put it into the store, and may still arrive
    release_tries_out: int = 0  # tries to remove or park it that are under way
    a_try_may_have_worked: bool = False  # one of those came back, with no proof that it didn't

    # Its times.
    asked_at: float = 0.0  # when the last request that confirmed it was sent
    granted_at: float = 0.0
    kept_until: float = 0.0  # the store has promised it until then
    deadline: float = 0.0  # it is lost by then. Later than `kept_until` only just after an offer.
    ends_at: float = math.inf  # no renewal goes past this
    released_at: float = 0.0
    rests_until: float = 0.0
    proof: str = ""  # of a hand-over

    news: int = 0  # counts the changes that its callers may be waiting for
    alarms: tuple[Callable[[], object], ...] = ()

    # Questions.

    @property
    def was_granted(self) -> bool:
        """It may have been lost or released since."""
        return self.fence > 0

    @property
    def sure_until(self) -> float:
        """After this, a holder is in doubt."""
        return self.alone_until() if self.state == HOLDING and self.session.open else -math.inf

    @property
    def reported_fence(self) -> int:
        """What its requests name: its own, or the higher one that it is to share."""
        return self.fence if self.fence > self.wanted_fence else self.wanted_fence

    def alone_until(self) -> float:
        """Nobody else is granted the lock before this, even if the store forgets."""
        session = self.session
        shown_at = self.asked_at
        if session.checked_at > shown_at and self.id in session.checked:
            shown_at = session.checked_at
        return min(self.kept_until, shown_at + SURE_FOR)

    def is_behind(self) -> bool:
        """Whether it has a grant that the present epoch has not confirmed."""
        return self.state in WITH_A_GRANT and self.session.epoch.id != self.tracker.epoch.id

    def is_unconfirmed(self) -> bool:
        """Whether it relies on a session that has ended, so that a request should not wait."""
        return not self.session.open and self.state in (QUEUED, HOLDING, RESTING)

    def can_be_put_back(self, now: float) -> bool | None:
        """Of a ticket that is behind. None means that the answer is on its way."""
        if self.state != RESTING:
            return self.tracker.can_vouch_for(self.session, self.kept_until)
        # Its token may have been used unheard, and the tombstone that says so may have expired.
        is_on_another_server = bool(self.tracker.epoch.previous)
        tombstone_may_be_gone = now > self.session.heard_at + LONGEST_DELAY
        if self.proof and is_on_another_server and tombstone_may_be_gone:
            return False
        return self.tracker.can_vouch_for(self.session, math.inf)

    def due_at(self) -> float:
        """When the keeper should next send a request for it, if its session lasts."""
        if self.state in RELEASE_UNSENT:
            return self.released_at + CHECK_IN_EVERY  # until then, its caller tries
        interval = self._renewal_interval()
        if interval == math.inf:
            return math.inf
        # Rounded down to a grid, so that tickets come due together and share a request.
        due_at = self.asked_at + interval - self.asked_at % (interval / 2)
        has_only_an_offer = self.state == HOLDING and self.kept_until < self.deadline
        if has_only_an_offer:
            return min(due_at, self.granted_at + _CONFIRM_OFFER_AFTER)
        return due_at

    def _renewal_interval(self) -> float:
        if self.state == QUEUED:
            return CHECK_IN_EVERY
        if self.state not in (HOLDING, RESTING):
            return math.inf
        interval = self.ttl / RENEWALS_PER_LEASE if self.state == HOLDING else math.inf
        return interval if self.session.subscription else min(interval, _POLL_EVERY)

    def over_at(self) -> float:
        """When its time runs out."""
        if self.state in TO_REMOVE:
            timeout = max(self.ttl, TIMEOUT, LONGEST_DELAY if self.unanswered else 0)
            return self.released_at + timeout
        if self.state == RESTING:
            return self.rests_until
        return math.inf if self.state in UNGRANTED else self.deadline

    # Requests.

    def ask(self) -> Intent:
        self.unanswered += 1
        if self.state == OFFERED:
            self._move("declined")
        return Intent(self.id, self.name, self.terms, "waiting", self.ttl)

    def intent(self, now: float, restore: bool) -> Intent:
        """What to send now, in a renewal or, if it is to be removed, in an unlock."""
        state = self.state
        fence = self.reported_fence
        if state in RELEASE_UNSENT:
            self.release_tries_out += 1
        intent = Intent(self.id, self.name, self.terms, "leaving")
        intent.fence = fence
        intent.restore = restore
        if state in TO_REMOVE:
            intent.tombstone = self.unanswered > 0
            intent.has_waited = self.sequence > 0
            return intent
        if restore:
            self.unanswered += 1
        intent.state = self._wanted_state()
        if intent.state == "resting":
            intent.lease = self.rests_until - now
        else:
            intent.lease = min(self.ttl, self.ends_at - now)
        intent.age = now - self.granted_at if fence else 0
        intent.proof = self.proof
        return intent

    def _wanted_state(self) -> str:
        """What a renewal asks the store to keep it as, if anything."""
        if self.state in UNGRANTED:
            return "waiting"
        if self.state == RESTING or self.state in TO_PARK:
            return "resting"
        return "holding" if self.state == HOLDING else ""

    # Events: replies.

    def answered(self, intent: Intent, asked: bool, took_effect: bool) -> None:
        """The request that carried this intent will not arrive a second time."""
        if took_effect:
            self.state = TRANSITIONS[self.state].get("stored", self.state)
        # Last, so that a signal's exception can't make it look as if the store never had it.
        puts_it_back = intent.restore and intent.state != "leaving"
        if asked or puts_it_back:
            self.unanswered -= 1

    def ending_returned(self, intent: Intent, may_have_ended: bool) -> None:
        """A request has come back. If it was to remove or park the ticket, it may have, or not."""
        if intent.state in ("resting", "leaving") and self.release_tries_out:
            self.a_try_may_have_worked |= may_have_ended
            self.release_tries_out -= 1
            self._settle_if_missing()

    def _settle_if_missing(self) -> None:
        if self.state == MISSING:
            self._handle(self._what_other_tries_show())

    def granted(self, now: float, fence: int, session: Session, sent_at: float) -> bool:
        """Become the holder, unless the news is too old to leave time for a renewal."""
        if self.state not in UNGRANTED or fence <= self.revoked_fence:
            return False
        is_too_old = now - sent_at > self.ttl / 2
        session_lasts = session.open and now < session.heard_at + SURE_FOR
        if is_too_old or not session_lasts:
            return False
        self.fence = fence
        self.session = session
        self.granted_at = now
        self.asked_at = sent_at
        self.kept_until = self.deadline = _end_of(self.ttl, sent_at)
        self.state = TRANSITIONS[self.state]["granted"]
        session.add_holder(self.id, self.ttl / RENEWALS_PER_LEASE)
        return True

    def stands_in_line(self, session: Session | None, sequence: int, sent_at: float) -> None:
        """`session` is None if the reply is older than what the process has heard since."""
        if self.state in UNGRANTED and sequence > self.sequence:
            self.sequence = sequence
            self.asked_at = sent_at
            self.session = session or Session(self.session.epoch, None, open=False)
            self._move("queued")

    def kept_out(self) -> None:
        self.was_kept_out = True

    def turned_away(self, now: float) -> None:
        """The store has no ticket of ours, unless a request is still on its way."""
        if self.state in UNGRANTED:
            self.released_at = now
            self._move("released" if self.unanswered else "finished")

    def renewed(
        self, now: float, intent: Intent, verdict: Verdict, session: Session | None, sent_at: float
    ) -> None:
        """The verdict on an intent, which may be out of date by now."""
        is_out_of_date = intent.state != self._wanted_state() or intent.fence != self.reported_fence
        if is_out_of_date:
            return
        came_too_late = self.state == HOLDING and now >= self.deadline
        if self.state in UNGRANTED:
            self.should_ask()
        elif verdict != "stands" and self.state in TO_PARK:
            self._handle(self._explain_absence(intent, verdict))
        elif verdict != "stands" or came_too_late:
            self.lose()
        elif session and sent_at >= self.asked_at:
            if self.state == HOLDING:
                self.kept_until = self.deadline = _end_of(intent.lease, sent_at)
                if session is not self.session:
                    self.session.remove_holder(self.id)
                    session.add_holder(self.id, self.ttl / RENEWALS_PER_LEASE)
            self.fence = intent.fence
            self.session = session
            self.asked_at = sent_at
            self._move("confirmed")
            self._wake_callers()

    def unlocked(self, intent: Intent, verdict: Verdict) -> None:
        if verdict == "freed":
            self.finish()
        else:
            self.ending_returned(intent, may_have_ended=False)
            event = self._explain_absence(intent, verdict)
            self._handle(event)
            if event == "lost":  # and nothing is left to remove
                self.finish()

    def _explain_absence(self, intent: Intent, verdict: Verdict) -> _ReleaseEvent:
        """The store did not have it when it was to be removed or parked."""
        if verdict == "freed":
            return "finished"
        if self._may_be_our_doing(intent, verdict):
            return self._what_other_tries_show()
        return "lost"

    def _may_be_our_doing(self, intent: Intent, verdict: Verdict) -> bool:
        """Whether another try of ours can be why the store lacks it."""
        was_revoked = verdict != "gone"
        was_forgotten = intent.restore
        may_have_expired = self.released_at >= self.kept_until
        if was_revoked or was_forgotten or may_have_expired:
            return False
        if self.state in RELEASED_IN_DOUBT:
            # A server that won't say who it is can come back from a snapshot in the same epoch.
            return bool(self.session.epoch.server)
        return self.state in RELEASED_SURE

    def _what_other_tries_show(self) -> _ReleaseEvent:
        if self.a_try_may_have_worked:
            return "finished"
        return "missed" if self.release_tries_out else "lost"

    def _handle(self, event: _ReleaseEvent) -> None:
        if event == "finished":
            self.finish()
        elif event == "lost":
            self.lose()
        else:
            self._move(event)

    # Events: messages and the clock.

    def offered(self, fence: int, sequence: int) -> None:
        if self.state in UNGRANTED:
            self.offer = (fence, sequence)
            self._move("offered")
            self._wake_callers()

    def accept_offer(self, now: float) -> bool:
        """Start on the message alone. The store keeps the lock only until it hears from us."""
        fence, sequence = self.offer
        promised = _end_of(min(self.ttl, OFFER_LEASE), self.asked_at)
        # An offer from before the last reply may belong to a queue that is gone.
        answers_last_request = sequence >= self.sequence > 0
        if self.state != OFFERED or not answers_last_request or now >= promised:
            return False
        if accepted := self.granted(now, fence, self.session, self.asked_at):
            self.kept_until = promised
        return accepted

    def should_ask(self) -> None:
        if self.state in UNGRANTED:
            self._move("called")
            self._wake_callers()

    def revoked(self, fence: int) -> None:
        self.revoked_fence = max(fence, self.revoked_fence)
        if self.state in UNGRANTED:
            self.should_ask()
        elif fence >= self.fence:
            self.lose()

    def time_passed(self, now: float) -> None:
        if now < self.over_at():
            return
        if self.state in TO_REMOVE:
            if self.state in RELEASED_IN_DOUBT:
                self.lose()
            self.finish()
        else:
            self.lose()
            if not self.unanswered:  # else only an unlock stops the request that is on its way
                self.finish()

    def lose(self) -> None:
        if self.state == RESTING and not self.unanswered:
            self.finish()
        elif state := TRANSITIONS[self.state].get("lost"):
            self.session.remove_holder(self.id)
            self.lost = state in _AFTER_A_LOSS  # first, for those who look without the mutex
            self.state = state
            self._wake_callers()

    def finish(self) -> None:
        if state := TRANSITIONS[self.state].get("finished"):
            self.state = state
            self._wake_callers()

    # Events: its caller.

    def start_clock(self, at: float) -> None:
        """All the names of a lease are there. `min_hold` and `max_hold` count from here."""
        self.granted_at = at
        if self.terms.max_hold:
            self.ends_at = at + self.terms.max_hold

    def want_fence(self, fence: int) -> None:
        if self.state == HOLDING and fence > self.fence:
            self.wanted_fence = fence

    def mark_finishing(self, finishing: bool = True) -> None:
        if self.state == HOLDING:
            self.terms = self.terms._replace(finishing=finishing)

    def stop_renewing(self) -> None:
        self.ends_at = min(self.ends_at, self.deadline)

    def release(self, now: float, rest_until: float = 0, proof: str = "") -> bool:
        """False if it has been released before."""
        if self.state not in UNRELEASED:
            # A release is repeated after an interruption, so a try that is out may never come back.
            self.a_try_may_have_worked |= self.release_tries_out > 0
            self._settle_if_missing()
            return False
        if self.state == HOLDING and now >= self.deadline:
            self.lose()
        event = "released"
        self.released_at = now
        if self.state == HOLDING:
            if rest_until > now:
                event = "parked"
                self.rests_until = rest_until
                self.proof = proof
                worked_for = round(now - self.granted_at, 3) if proof else None
                self.terms = self.terms._replace(finishing=False, worked_for=worked_for)
            if now >= self.alone_until():
                event += " in doubt"
            self.session.remove_holder(self.id)
        elif self.state == WAITING and not self.unanswered:
            event = "finished"  # the store has never had it
        self.state = TRANSITIONS[self.state][event]
        return True

    def _move(self, event: str) -> None:
        self.state = TRANSITIONS[self.state].get(event, self.state)

    # Waking its callers.

    def _wake_callers(self) -> None:
        self.news += 1
        for alarm in self.alarms:
            alarm()

    def add_alarm(self, alarm: Callable[[], object]) -> None:
        """Have it rung when there is news of the ticket or of its shard."""
        self.alarms += (alarm,)
        self.tracker.alarms[alarm] = None

    def remove_alarm(self, alarm: Callable[[], object]) -> None:
        self.alarms = tuple(other for other in self.alarms if other != alarm)
        self.tracker.alarms.pop(alarm, None)


def _end_of(lease: float, sent_at: float) -> float:
    """Count from before the request was sent: the server's lease began later."""
    return sent_at + lease * _CLOCK_RATE_MARGIN - _ROUNDING_MARGIN
