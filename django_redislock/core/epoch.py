"""What a process knows of a shard's epoch, and when it may put a forgotten lock back.

A store can forget: it is flushed, it restarts, or a replica takes its place. An *epoch* is a
stretch in which a shard has forgotten nothing, and a request takes effect only in the epoch that
it names. Each epoch opens with a *roll call*, during which nothing is granted and holders put
their tickets back.

A *session* is a stretch of unbroken contact with one epoch. A holder is sure only while the
session that confirmed it is open, and for `SURE_FOR` after the store last showed that it has the
ticket. So one heartbeat serves all holders, and one break puts them all in doubt.

A holder from an earlier epoch may be put back only if its process can *vouch* that nobody was
granted the lock in between. The store refuses to put a ticket back once the present roll call has
ended, so a rival's grant could only lie in the holder's own epoch or in one between the two.

- **The lease rule** covers its own epoch: the lease lasted until the present epoch began.

One of two rules covers the epochs in between, of which the process may know nothing. Such an epoch
granted nothing unless its roll call ended.

- **The subscription rule.** The process has listened to this server without a break, so it heard
  of each roll call and of its end. None ended.
- **The silence rule.** The server has changed, and a roll call lasts at least `GRACE` on a server
  that is new to a shard. The time that the process can't account for is too short for one. It can
  account for time in which it kept finding the server down, and for time in which the present
  server was running and has since taken over the records of the holder's epoch or an earlier one.

If the server is the same and the subscription broke, neither holds: a roll call that didn't count
this process may have ended at once. Where nobody can subscribe, each roll call lasts `GRACE`, and
the silence rule serves one server too.

The silence rule trusts a replica's records. But its primary may have gone on without it, been
flushed, and granted the lock again. So where locks may go on alone, a failover takes one more rule.

- **The replica rule.** No roll call can have ended on the old primary. It was replaced while one
  would still have waited for this process, or while the process kept finding it down.

This module has no clock, no I/O and no mutex.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable

from ..contract.messages import GRACE, Epoch, Shard, Subscription

_MARGIN = 0.25  # for clocks that run at different rates, and for the age of a look-up
SURE_FOR = GRACE - _MARGIN
HEARTBEAT_EVERY = 1.0
_OLD_WITNESSES = 100  # one would do, if replies always came in the order of the grants


class Session:
    """A stretch of unbroken contact, with one epoch and on one subscription.

    A proxy can hide a failover, so that the epoch seems to go on though its last writes are gone.
    Heartbeats therefore name *witnesses*, holders that the store must still have. A replica lacks
    only the latest writes, so the newest of the holders that were checked before stand for them
    all. Each holder since then is a witness too, as its grant may be from after the failover.
    """

    def __init__(self, epoch: Epoch, subscription: Subscription | None, open: bool = True) -> None:
        self.epoch = epoch
        self.subscription = subscription
        self.open = open
        self.heard_at = -math.inf  # when the last request that was answered in it was sent
        self.checked_at = -math.inf  # the same, for a heartbeat that found all its witnesses
        # The ids of its holders, oldest first.
        self.checked: dict[str, None] = {}
        self.unchecked: dict[str, None] = {}

    def add_holder(self, id_: str, renewed_every: float) -> None:
        if renewed_every > HEARTBEAT_EVERY:  # else its own renewals show that it is there
            self.unchecked[id_] = None

    def remove_holder(self, id_: str) -> None:
        self.unchecked.pop(id_, None)
        self.checked.pop(id_, None)

    def witnesses(self) -> list[str]:
        return [*self.unchecked, *itertools.islice(reversed(self.checked), _OLD_WITNESSES)]

    def check(self, witnesses: Iterable[str], missing: Iterable[str], sent_at: float) -> bool:
        """Take in a heartbeat's reply. False if the store lacks one that is still a holder."""
        if any(id_ in self.checked or id_ in self.unchecked for id_ in missing):
            return False
        for id_ in witnesses:
            if id_ in self.unchecked:
                self.checked[id_] = self.unchecked.pop(id_)
        self.checked_at = max(self.checked_at, sent_at)
        return True


class _RollCalls:
    """The roll calls that this process has heard of."""

    def __init__(self) -> None:
        self.latest = 0  # the id of its epoch
        self.subscription: Subscription | None = None  # on which the latest was heard
        self.ended_earlier = 0  # the last one before the latest that came to its end
        self._has_ended = False

    def hear_start(self, subscription: Subscription, epoch_id: int) -> bool:
        """False for a repeat, which the store sends for those who have only just subscribed."""
        if epoch_id != self.latest:
            if self._has_ended:
                self.ended_earlier = self.latest
            self.latest = epoch_id
            self._has_ended = False
        elif subscription is self.subscription:
            return False
        self.subscription = subscription
        return True

    def hear_end(self, subscription: Subscription) -> None:
        self._has_ended |= subscription is self.subscription

    def ended_between(self, old_id: int, new_id: int) -> bool:
        """Whether the roll call of an epoch between those two was heard to end."""
        last = self.latest if self._has_ended and self.latest < new_id else self.ended_earlier
        return old_id < last < new_id


class _Downtime:
    """The latest stretch in which a server was found down too often to have granted anything."""

    def __init__(self) -> None:
        self.address = ""
        self.since = self.until = -math.inf

    def extend(self, now: float, address: str, sent_at: float) -> None:
        if address != self.address or now - self.until >= SURE_FOR:
            self.address = address
            self.since = now
        self.until = sent_at


class EpochTracker:
    """Follows one shard's epochs, from replies and from messages."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.epoch = Epoch()  # its id is 0 while it is unknown
        self.last_id = 0  # of the last epoch that was known
        self.session = Session(self.epoch, None, open=False)
        self.seen_fence = 0  # the highest that was granted to this process in the epoch
        self.round_trip = 0.0  # how long the last request took that was confirmed
        self.owes_answer = False  # to the roll call
        # The roll call goes on, perhaps because a hidden failover has undone our answer.
        self.is_called_again = False
        self.wants_heartbeat = False  # the epoch may have changed, and only the store can say
        self.failing = False  # a request has failed since the last renewal
        self.changes = 0  # counts what may put a holder in doubt, or change what can be vouched for
        self.news = 0  # counts what callers may be waiting for
        self.alarms: dict[Callable[[], object], None] = {}
        self._learned_on: Subscription | None = None  # of the server that told us the epoch
        self._roll_calls = _RollCalls()
        self._downtime = _Downtime()

    # Replies and failures.

    def confirmed(
        self,
        now: float,
        epoch: Epoch,
        subscription: Subscription | None,
        sent_at: float,
        fence: int,
    ) -> Session | None:
        """A request took effect. Returns its session, or None if there is later news."""
        subscription_has_closed = subscription and not subscription.open
        if epoch is not self.epoch or subscription_has_closed:
            return None
        session = self.session
        is_unbroken = session.open and session.subscription is subscription
        if not is_unbroken or now >= session.heard_at + SURE_FOR:
            self.end_session()
            session = self.session = Session(epoch, subscription)
        if sent_at > session.heard_at:
            session.heard_at = sent_at
        if fence > self.seen_fence:
            self.seen_fence = fence
        self.wants_heartbeat = False
        self.round_trip = now - sent_at
        return session

    def learn(self, named: Epoch, epoch: Epoch, subscription: Subscription | None) -> None:
        """A request named one epoch, and the store says that it is in another."""
        if named is self.epoch:
            if epoch.id != self.last_id:
                self.seen_fence = 0
                self.owes_answer |= self.last_id > 0
            self.owes_answer |= epoch.calling
            self._learned_on = subscription
            self.last_id = epoch.id
            self._enter(epoch)

    def found_down(self, now: float, address: str, sent_at: float) -> None:
        self._downtime.extend(now, address, sent_at)

    def recovered(self) -> None:
        """A renewal got through, which is what callers wait for in an outage."""
        if self.failing:
            self.failing = False
            self._wake_callers()

    def end_session(self) -> None:
        """Every ticket must be confirmed anew."""
        if self.session.open:
            self.session.open = False
            self.changes += 1

    # Messages.

    def heard_roll_call(self, subscription: Subscription, epoch_id: int) -> None:
        """An id of 0 says that the store has forgotten, and that no epoch has begun yet."""
        if epoch_id:
            is_news = self._roll_calls.hear_start(subscription, epoch_id)
        else:
            is_news = self.epoch.id != 0
        if not is_news:
            # The reply that is on its way still counts, or a slow process would never get one.
            self.is_called_again = 0 < epoch_id == self.epoch.id
            self.wants_heartbeat |= not self.is_called_again
        elif epoch_id == self.epoch.id:
            self.owes_answer = True
            self.changes += 1
            self._wake_callers()
        else:
            self._enter(Epoch())

    def heard_roll_call_end(self, subscription: Subscription) -> None:
        self._roll_calls.hear_end(subscription)
        self.is_called_again = False
        self._wake_callers()

    def subscription_changed(self, subscription: Subscription) -> None:
        """It has opened or closed. It may be that of another shard's server."""
        session = self.session
        # An idle process leaves its subscription without a message, so the session outlives that.
        is_subscribed = session.open and session.subscription and session.subscription.open
        if subscription.open and not is_subscribed:
            self.end_session()
            # It may be on a new server, where our answer is wanted.
            self.wants_heartbeat |= self.epoch.id > 0
        elif not subscription.open and subscription in (session.subscription, self._learned_on):
            if subscription is session.subscription:
                self.end_session()
            self.changes += 1
        self._wake_callers()

    def _enter(self, epoch: Epoch) -> None:
        self.end_session()
        self.epoch = epoch
        self.wants_heartbeat = not epoch.id
        self.changes += 1
        self._wake_callers()

    def _wake_callers(self) -> None:
        self.news += 1
        for alarm in list(self.alarms):
            alarm()

    # Vouching. The module's docstring says why these rules are enough.

    def can_vouch_for(self, session: Session, kept_until: float) -> bool | None:
        """Whether nobody can have had a lock between that session's epoch and the present one.

        None means that the answer is on its way.
        """
        old = session.epoch
        new = self.epoch
        subscription = session.subscription
        if not new.id:
            return None
        if not self._lease_rule(kept_until):
            return False
        if not new.announced:
            return self._silence_rule(session)
        if subscription and subscription.open and subscription is self._learned_on:
            return self._subscription_rule(session)
        same_server = bool(new.server) and new.server == old.server
        return not same_server and self._silence_rule(session)

    def _lease_rule(self, kept_until: float) -> bool:
        return kept_until > self.epoch.began

    def _subscription_rule(self, session: Session) -> bool | None:
        heard = self._roll_calls
        if self.epoch.id < session.epoch.id:
            return False  # a hidden failover has gone back, so no announcement will come
        if heard.subscription is not session.subscription or heard.latest < self.epoch.id:
            return None  # a reply has overtaken the announcements
        return heard.ended_earlier <= session.epoch.id

    def _silence_rule(self, session: Session) -> bool:
        old = session.epoch
        new = self.epoch
        down = self._downtime
        unknown_from = session.heard_at
        unknown_until = new.began
        if old.address == new.address == down.address and down.since < unknown_from + SURE_FOR:
            unknown_from = max(unknown_from, down.until)
        if 0 < new.previous <= old.id and self._replica_rule(session):
            unknown_until = min(unknown_until, new.server_started)
        return unknown_until < unknown_from + SURE_FOR

    def _replica_rule(self, session: Session) -> bool:
        # No roll call waits for a process without a subscription, so this rule would cost it
        # every failover. It trusts the replica, which the guarantees list as a limit.
        subscription = session.subscription
        if not subscription or not self.epoch.may_have_lagged:
            return True
        # The subscription's deadline may have passed and been moved on since, which the times
        # below don't show. But then the process has read the end of any roll call that it missed.
        if self._roll_calls.ended_between(session.epoch.id, self.epoch.id):
            return False
        ends_at = min(subscription.deadline, session.heard_at + subscription.longest_roll_call)
        held_back_until = ends_at - _MARGIN
        down = self._downtime
        if down.address == session.epoch.address and down.since < held_back_until:
            held_back_until = max(held_back_until, down.until + SURE_FOR)
        return self.epoch.began < held_back_until
