"""Which channels a process subscribes to, so that a roll call waits for it only when it must.

A flush removes every key, but no subscription. So subscriptions are how the server knows
who may have held a lock, and two rules keep a frozen process from holding the others up:

- A process without tickets leaves the channels that a roll call counts. It joins them again
  before its next request.
- A process with tickets also subscribes to a channel whose name has a deadline, and moves that
  on each second. Once the deadline has passed, no roll call waits for the process.

This is safe because a request is sent only until `good_until`, a grace before the deadline that
the server has confirmed. Whatever that request makes sure is in doubt again by the deadline.
"""

from __future__ import annotations

import math
import os
import socket

from ...contract.messages import GRACE, Observer, Subscription
from ...utils.text import to_bytes

Channels = tuple[bytes, ...]

IDLE_AFTER = 0.5  # without a request
_RENEW_EVERY = 1.0
_SHORTEST_LEASE = GRACE + 2 * _RENEW_EVERY
_READ_CLOCK_EVERY = 60.0
_FASTEST_CLOCK = 1.005  # the server's rate against ours, so that no deadline is too early


class Presence:
    """It has no clock and no I/O. Only the listener's thread changes its channels."""

    def __init__(self, prefix: bytes, observer: Observer, ttl: float) -> None:
        self.own_channel = prefix + observer.process.encode()
        # From then on, a request waits for the listener. Without a subscription, none does.
        self.good_until = math.inf
        self.used_at = -math.inf  # when a request was last sent or wanted
        self.idle = False
        self.is_fixed = False  # the server refuses UNSUBSCRIBE, so neither rule can be followed
        self.read_clock_at = -math.inf
        self._prefix = prefix
        self._observer = observer
        self._lease = max(ttl, _SHORTEST_LEASE)
        self._longest_roll_call = max(ttl, GRACE) / _FASTEST_CLOCK
        self._renewed_at = -math.inf
        self._server_clock: tuple[float, float] | None = None  # its time, and ours just before

    def read_clock(self, reply: object, sent_at: float) -> None:
        """The reply to TIME. If a server never gives one, it waits for us without a deadline."""
        if isinstance(reply, list):
            self._server_clock = (int(reply[0]) + int(reply[1]) / 1e6, sent_at)
        self.read_clock_at = sent_at + _READ_CLOCK_EVERY

    def join(self, now: float) -> Channels:
        self.idle, self._renewed_at = False, now
        counted = (self._prefix + b"all", self.own_channel)
        if self.is_fixed or not (reading := self._server_clock):
            return counted
        server_time, our_time = reading
        deadline = server_time + (now + self._lease - our_time) * _FASTEST_CLOCK
        where = to_bytes(f"{socket.gethostname()} (pid {os.getpid()})")
        return (*counted, b"%b %d %b" % (self.own_channel, math.ceil(deadline * 1e3), where))

    def next_channels(self, now: float) -> Channels | None:
        """None if they stay as they are. Otherwise call `confirmed` once the server has them."""
        if self.is_fixed:
            return None
        if self._may_leave(now):
            if self.idle:
                return None
            # A caller files its ticket and then reads `good_until`. We write that and then look
            # for tickets again. So either the caller waits, or we see its ticket.
            self.good_until = -math.inf
            if self._may_leave(now):
                self.idle = True
                return (self._prefix + b"idle",)  # so that the server keeps the connection open
        elif not self.idle and now < self._renewed_at + _RENEW_EVERY:
            return None
        return self.join(now)

    def confirmed(self, subscription: Subscription) -> None:
        subscription.longest_roll_call = self._longest_roll_call
        if not (self.idle or self.is_fixed):
            subscription.deadline = self._renewed_at + self._lease
            self.good_until = subscription.deadline - GRACE

    def is_overdue(self, now: float) -> bool:
        """Whether callers wait for a deadline that should have been confirmed by now.

        With a short TTL that happens before a ping finds that the connection hangs.
        """
        return -math.inf < self.good_until < now and now > self._renewed_at + _RENEW_EVERY

    def disconnected(self) -> None:
        self.good_until, self.idle, self._server_clock = math.inf, False, None

    def _may_leave(self, now: float) -> bool:
        return now >= self.used_at + IDLE_AFTER and self._observer.is_idle()
