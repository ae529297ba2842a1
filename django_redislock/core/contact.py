"""What a process knows of one place in the store: its epoch, and how fresh that is."""

from __future__ import annotations

import math

from ..backends.messages import GRACE, Epoch, Shard, Subscription
from .ticket import RESTING, Ticket

SURE_FOR = GRACE - 0.25  # without a reply. The rest is for clocks that run at different rates.
TOUCH_EVERY = 1.0
_PAUSE_PER_TICKET = 30e-6  # between reviews that can send nothing


class View:
    """A stretch of unbroken contact, with one epoch and on one subscription.

    The tickets that were confirmed in it are sure for as long as it lasts, so one reply
    serves them all, and one break puts them all in doubt.
    """

    __slots__ = ("epoch", "heard_at", "subscription", "sure_until", "vouched_until")

    def __init__(self, epoch: Epoch, subscription: Subscription | None) -> None:
        self.epoch = epoch
        self.subscription = subscription
        self.heard_at = -math.inf  # when the last request that it answered was sent
        self.sure_until = -math.inf
        # A store that forgets grants nothing before this, even once the view is broken.
        self.vouched_until = -math.inf


class Contact:
    def __init__(self, shard: Shard, number: int) -> None:
        self.shard = shard
        self.number = number  # to sort by
        self.tickets: dict[str, Ticket] = {}
        self.epoch = Epoch()
        self.view = View(self.epoch, None)
        self.seen_fence = 0
        self.owes_answer = False
        self.wants_touch = False
        self.touched_at = -math.inf
        self.due_at = math.inf  # no ticket needs the keeper before this
        self.reviewed_at = -math.inf
        self.backlog = False  # some were due while their server was busy or failing
        self.failed = False  # since the last renewal
        self.one_by_one_until = -math.inf
        self._epoch_subscription: Subscription | None = None  # on the server that told us the epoch
        self._last_known = 0
        # The last roll call that was heard, and the last one before it that ended.
        self._roll, self._roll_subscription, self._roll_ended, self._ended_before = (
            0,
            Subscription(),
            False,
            0,
        )
        # A stretch in which the server was found down too often to have granted anything.
        self._down_address, self._down_from, self._down_until = "", -math.inf, -math.inf

    def doubt(self) -> None:
        """Every ticket must be confirmed anew."""
        self.view.sure_until = -math.inf
        self.view = View(self.epoch, None)
        self.due_at = 0

    def ring(self) -> None:
        """Wake every caller that waits on a ticket here."""
        for ticket in list(self.tickets.values()):
            ticket.ring()

    def confirmed(
        self, now: float, epoch: Epoch, subscription: Subscription | None, sent_at: float
    ) -> View | None:
        """A request took effect. Returns its view, or None if there is later news."""
        if epoch is not self.epoch or (subscription and not subscription.open):
            return None
        view = self.view
        if view.subscription is not subscription or now >= view.sure_until:
            self.doubt()
            view = self.view
            view.subscription = subscription
        if sent_at > view.heard_at:
            view.heard_at = sent_at
            view.sure_until = view.vouched_until = sent_at + SURE_FOR
        return view

    def learn(self, named: Epoch, epoch: Epoch, subscription: Subscription | None) -> None:
        """A request named one epoch, and the store says that it is in another."""
        if named is self.epoch:
            if epoch.id != self._last_known:
                self.seen_fence = 0
                self.owes_answer |= self._last_known > 0
            self.owes_answer |= epoch.calling
            self.epoch, self._epoch_subscription, self._last_known = epoch, subscription, epoch.id
            self.wants_touch = False
            self.doubt()
            self.ring()

    def heard_roll(self, subscription: Subscription, epoch_id: int) -> None:
        if epoch_id and epoch_id != self._roll:
            if self._roll_ended:
                self._ended_before = self._roll
            self._roll, self._roll_ended = epoch_id, False
        if epoch_id:
            self._roll_subscription = subscription
        if epoch_id and epoch_id == self.epoch.id:
            self.owes_answer, self.due_at = True, 0
        else:
            self.epoch, self.wants_touch = Epoch(), True
            self.doubt()
        self.ring()

    def heard_open(self, subscription: Subscription) -> None:
        self._roll_ended |= subscription is self._roll_subscription
        self.ring()

    def subscription_changed(self, subscription: Subscription) -> None:
        if self.view.subscription is (None if subscription.open else subscription):
            self.doubt()
            # A new subscription may be on a new server, where our answer is wanted.
            self.wants_touch |= subscription.open and self.epoch.id > 0
        self.ring()

    def found_down(self, now: float, address: str, sent_at: float) -> None:
        if address != self._down_address or now - self._down_until >= SURE_FOR:
            self._down_address, self._down_from = address, now
        self._down_until = sent_at

    def can_vouch_for(self, ticket: Ticket) -> bool | None:
        """Whether nobody can have been granted its lock between its epoch and this one.

        None means that the answer is on its way.
        """
        assert ticket.view
        old, subscription, new = ticket.view.epoch, ticket.view.subscription, self.epoch
        if not new.id:
            return None
        if ticket.kept_until <= new.began and ticket.state != RESTING:
            return False
        if (
            new.announced
            and subscription
            and subscription is self._epoch_subscription
            and subscription.open
        ):
            # Every roll call since has been announced to us. Did one end without us?
            if self._roll_subscription is not subscription or self._roll < new.id:
                return None
            return self._ended_before <= old.id
        if new.announced and new.server and new.server == old.server:
            return False  # a roll call may have ended at once, for not counting us
        # Any other server that was in between has paused for the grace, at least.
        accounted_for = ticket.view.heard_at
        seen_down = old.address == new.address == self._down_address
        if seen_down and self._down_from < accounted_for + SURE_FOR:
            accounted_for = max(accounted_for, self._down_until)
        quiet_since = new.began
        if 0 < new.previous <= old.id:  # this server has only just taken our records over
            quiet_since = min(quiet_since, new.server_started)
        return new.traceable and quiet_since < accounted_for + SURE_FOR

    def review_at(self, can_send: bool) -> float:
        """When the keeper should next walk its tickets.

        While nothing can be sent, that only finds those whose time is up. With many tickets
        one is always due, and the walks would leave no time to renew them.
        """
        if can_send:
            return 0 if self.backlog else self.due_at
        return max(self.due_at, self.reviewed_at + len(self.tickets) * _PAUSE_PER_TICKET)

    def touch_at(self) -> float:
        """When to show that the epoch goes on, if no other request does."""
        if self.wants_touch:
            return 0
        if not self.tickets:
            return math.inf
        return max(self.view.heard_at, self.touched_at) + TOUCH_EVERY
