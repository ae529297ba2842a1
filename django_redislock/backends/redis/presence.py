"""Which channels a process subscribes to, so that a roll call waits for it only when it must.

A flush removes every key, but no subscription. So subscriptions are how the server knows
who may have held a lock, and two rules keep a frozen process from holding the others up:

- A process without tickets *leaves* the channels that a roll call counts, and *joins* them again
  for its next request. It leaves along with its last release, since it may be frozen right after.
  If its locks come in quick succession it lingers instead, which saves their time.
- A process with tickets also subscribes to a channel whose name has a deadline, and moves that
  on each second. Once the deadline has passed, no roll call waits for the process.

This is safe because a request is sent only until `good_until`, a grace before the deadline that
the server has confirmed. Whatever that request makes sure is in doubt again by the deadline.
"""

from __future__ import annotations

import math
import os
import socket
from typing import NamedTuple

from ...contract.messages import GRACE, Observer, Subscription
from ...utils.text import to_bytes

Channels = tuple[bytes, ...]

LINGER_FOR = 0.5  # after its last request
QUICK_RETURNS = 8  # in a row, each within that time of the last request, make a process linger
_RENEW_EVERY = 1.0
_SHORTEST_LEASE = GRACE + 2 * _RENEW_EVERY
_READ_CLOCK_EVERY = 60.0
_FASTEST_CLOCK = 1.005  # the server's rate against ours, so that no deadline is too early


class _ClockReading(NamedTuple):
    server_time: float
    our_time: float  # just before


class Presence:
    """It has no clock and no I/O. Only one thread at a time may change its channels."""

    def __init__(self, prefix: bytes, observer: Observer, ttl: float) -> None:
        # From then on, a request waits for the listener. Without a subscription, none does.
        self.good_until = math.inf
        self.used_at = -math.inf  # when a request was last sent or wanted
        self.has_left = False
        self.lingers = False
        self.is_fixed = False  # the server refuses UNSUBSCRIBE, so neither rule can be followed
        self.own_channel = b""  # as last joined
        self.deadline_channel = b""  # of the last join, if it had one. No two joins have the same.
        self.read_clock_at = -math.inf
        self._prefix = prefix
        self._observer = observer
        self._lease = max(ttl, _SHORTEST_LEASE)
        self._longest_roll_call = max(ttl, GRACE) / _FASTEST_CLOCK
        self._joined_at = -math.inf
        self._deadline_ms = 0  # by the server's clock
        self._clock_reading: _ClockReading | None = None
        self._quick_returns = 0
        self._quick_until = -math.inf

    def read_clock(self, reply: object, sent_at: float) -> None:
        """The reply to TIME. If a server never gives one, it waits for us without a deadline."""
        if isinstance(reply, list):
            seconds, microseconds = map(int, reply)
            self._clock_reading = _ClockReading(seconds + microseconds / 1e6, sent_at)
        self.read_clock_at = sent_at + _READ_CLOCK_EVERY

    # Changes. Each returns the channels to change to. Call `confirmed` once the server has them.

    def join(self, now: float) -> Channels:
        """Or move the deadline on."""
        if self.has_left:
            self._quick_returns = self._quick_returns + 1 if now < self._quick_until else 0
            self.lingers = self._quick_returns >= QUICK_RETURNS
        self.has_left = False
        self._joined_at = now
        self.own_channel = self._prefix + self._observer.process.encode()
        self.deadline_channel = self._name_deadline(now)
        counted = (self._prefix + b"all", self.own_channel)
        return (*counted, self.deadline_channel) if self.deadline_channel else counted

    def _name_deadline(self, now: float) -> bytes:
        reading = self._clock_reading
        if self.is_fixed or not reading:
            return b""
        deadline = reading.server_time + (now + self._lease - reading.our_time) * _FASTEST_CLOCK
        self._deadline_ms = max(math.ceil(deadline * 1e3), self._deadline_ms + 1)
        where = to_bytes(f"{socket.gethostname()} (pid {os.getpid()})")
        return b"%b %d %b" % (self.own_channel, self._deadline_ms, where)

    def leave(self, now: float) -> Channels | None:
        """None if it has left already, or may not."""
        if self.has_left or self.is_fixed or not self._is_idle():
            return None
        # A caller files its ticket and then reads `good_until`. We write that and then look
        # for tickets again. So either the caller joins, or we see its ticket.
        self.good_until = -math.inf
        if not self._is_idle():
            return self.join(now)
        self.has_left = True
        self._quick_until = self.used_at + LINGER_FOR
        return (self._prefix + b"idle",)  # so that the server keeps the connection open

    def keep_up(self, now: float) -> Channels | None:
        """What the passing of time asks for, if anything."""
        if self.has_left:
            return None if self._is_idle() else self.join(now)
        if now >= self.used_at + LINGER_FOR and (channels := self.leave(now)):
            return channels
        is_due = now >= self._joined_at + _RENEW_EVERY and not self.is_fixed
        return self.join(now) if is_due else None

    def _is_idle(self) -> bool:
        return self._observer.is_idle()

    # The subscription.

    def describe(self, subscription: Subscription) -> None:
        """Say how long a roll call waits for us, if the server has the last join."""
        subscription.longest_roll_call = self._longest_roll_call
        if not (self.has_left or self.is_fixed):
            subscription.deadline = self._joined_at + self._lease

    def confirmed(self, subscription: Subscription) -> None:
        self.describe(subscription)
        if not (self.has_left or self.is_fixed):
            self.good_until = subscription.deadline - GRACE

    def is_overdue(self, now: float) -> bool:
        """Whether callers wait for a deadline that should have been confirmed by now.

        With a short TTL that happens before a ping finds that the connection hangs.
        """
        return -math.inf < self.good_until < now and now > self._joined_at + _RENEW_EVERY

    def disconnected(self) -> None:
        self.good_until = math.inf
        self.has_left = False
        self._clock_reading = None
        self._deadline_ms = 0  # the next server has a clock of its own
