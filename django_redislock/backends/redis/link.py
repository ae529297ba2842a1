"""What one process knows of one server: which it is, and whether we are subscribed there.

It has no sockets and no threads. Whoever drives it brings the connections.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence

from ...conf import Config
from ...contract.messages import (
    GRACE,
    PAUSED,
    TIMEOUT,
    Message,
    Observer,
    Outcome,
    Reply,
    Request,
    Shard,
    Slow,
    Subscription,
    Unreachable,
)
from ...exceptions import LockUnavailable
from ...redis_client.errors import Demoted, unless_refused
from ...redis_client.replicas import Replicas
from ...redis_client.script import Command
from ...redis_client.wire import Identity, Wire, identify
from . import protocol
from .presence import Channels, Presence

_TIME = (b"TIME",)


class Link:
    def __init__(
        self,
        config: Config,
        address: str,
        channels: bytes,
        observer: Observer,
        shard_of: Callable[[bytes], Shard | None],
        clock: Callable[[], float],
        grace: float = GRACE,
        on_expiry: protocol.OnExpiry = lambda name, holder: None,
    ) -> None:
        self.address = address
        self.channels = channels  # what their names start with
        self.observer = observer
        self.presence = Presence(channels, observer, config.ttl)
        self.listening = False  # the listener has a connection to this server
        self.subscription: Subscription | None = None  # while it listens, unless it is idle
        self.refused = False  # the server allows us no subscription
        self.identity: Identity | None = None
        self.handed_over = False  # the last exchange woke a waiter
        self._config = config
        self._pid = os.getpid()
        self._shard_of = shard_of
        self._clock = clock
        self._grace = grace
        self._on_expiry = on_expiry
        self._replicas = Replicas(config.replicas, clock)
        self._latest = Subscription()  # messages belong to this one, also before it is confirmed
        # Until then, holders that are still sure may not have subscribed again.
        self._undercount_until = -math.inf
        self._was_cut_off = False
        # A cache of `protocol.context`, with the values that it was built from.
        self._context: tuple[Identity | None, float, bytes] = (None, 0, b"")

    # Connections.

    async def greet(self, wire: Wire) -> None:
        """Find out which server a new connection has reached."""
        identity, known = await identify(wire, self._clock), self.identity
        if known and not identity.run_id and self.subscription:
            # A server that won't say who it is can still show that it has our subscription.
            [counts] = await wire.call([(b"PUBSUB", b"NUMSUB", self.presence.own_channel)], TIMEOUT)
            if (counts := unless_refused(counts)) and counts[1]:
                identity = known
            elif counts:
                self.forget()
        if self.identity and self.identity.run_id != identity.run_id:
            self.forget()
        if not (self.identity and identity.run_id):
            self._expect_undercount(identity.primary_since)
            self._replicas = Replicas(self._config.replicas, self._clock)
            self.identity = identity
        wire.identity = identity

    def forget(self) -> None:
        """Nothing that is known of a server outlives a change of server."""
        self.identity, self.refused = None, False
        self.unsubscribed()

    def _expect_undercount(self, since: float) -> None:
        self._undercount_until = max(self._undercount_until, since + self._grace)

    def _is_current(self, identity: Identity | None) -> bool:
        return bool(identity and self.identity and identity.run_id == self.identity.run_id)

    def _is_paused(self, identity: Identity | None) -> bool:
        """A server that won't say who it is may have just come back from a snapshot."""
        return not identity or (
            not identity.run_id and self._clock() < identity.primary_since + self._grace
        )

    # The subscription.

    async def first_channels(self, wire: Wire) -> Channels:
        """What a new listener on this wire subscribes to, before it calls `subscribed`."""
        self.presence.used_at = now = self._clock()
        [time] = await wire.call([_TIME], TIMEOUT)
        self.presence.read_clock(unless_refused(time), now)
        return self.presence.join(self._clock())

    def subscribed(self, identity: Identity | None) -> None:
        """If the server has changed meanwhile, `listening` stays false."""
        self._latest, self.refused = Subscription(), False
        self.listening = self._latest.open = self._is_current(identity)
        if self.listening:
            if self._was_cut_off:  # so may others have been, who are not back yet
                self._expect_undercount(self._clock())
            self.channels_confirmed()
            self.observer.hear(Message("gap", self._latest))

    def next_channels(self) -> Channels | None:
        """What the listener should change to, if anything, before `channels_confirmed`.

        The observer isn't told of the gap while the process is idle, as it has no tickets then.
        """
        was_idle = self.presence.idle
        channels = self.presence.next_channels(self._clock())
        if self.presence.idle:
            self._latest.open, self.subscription = False, None
        elif was_idle:
            self._latest = Subscription()
        return channels

    def channels_confirmed(self) -> None:
        if self._latest.open:
            self.subscription = self._latest
        self.presence.confirmed(self._latest)

    def unsubscribed(self) -> None:
        subscription, was_listening = self.subscription, self.listening
        self.listening = self._latest.open = False
        self.subscription = None
        self.presence.disconnected()
        self._was_cut_off |= was_listening
        if subscription:
            self.observer.hear(Message("gap", subscription))

    def is_counted(self) -> bool:
        """Whether a roll call would wait for this process."""
        return self.subscription is not None and self._clock() < self.presence.good_until

    def require_presence(self) -> None:
        """The listener has had its time to join or renew. If it hasn't, its connection hangs."""
        if self._clock() >= self.presence.good_until:
            self.unsubscribed()
            raise Slow(f"Redis at {self.address} is not answering: no reply to SUBSCRIBE.")

    def hear(self, text: bytes) -> None:
        if message := protocol.message(text, self._latest, self._shard_of):
            if message.kind == "offer" and (
                self._replicas.needed or self._is_paused(self.identity)
            ):
                # This grant doesn't count yet. Asking for it waits for the replicas, or the pause.
                message = message._replace(kind="ask")
            self.observer.hear(message)

    # Requests.

    def commands(self, requests: Sequence[Request], identity: Identity) -> list[Command]:
        built_for, until, context = self._context
        if built_for is not identity or until != self._undercount_until:
            until = self._undercount_until
            min_pause = max(until - self._clock(), 0)
            process, ttl = self.observer.process, self._config.ttl
            context = protocol.context(min_pause, identity, ttl, process, self.channels)
            self._context = None if min_pause else identity, until, context
        server, pid, listening = identity.name, self._pid, self.subscription is not None
        return [protocol.command(one, server, context, pid, listening) for one in requests]

    async def exchange(
        self, wire: Wire, requests: Sequence[Request], timeout: float
    ) -> list[Outcome]:
        """The wire must have been greeted, and `presence.good_until` must not have passed."""
        identity, subscription = self.identity, self.subscription
        if not (identity and wire.identity and wire.identity.run_id == identity.run_id):
            raise Unreachable(f"Another Redis server has taken the place of {self.address}.")
        if not identity.run_id and self._is_paused(identity):
            others = [request for request in requests if not _may_be_granted(request)]
            if len(others) < len(requests):
                rest = iter(await self.exchange(wire, others, timeout) if others else ())
                return [
                    Reply(subscription, PAUSED) if _may_be_granted(r) else next(rest)
                    for r in requests
                ]
        commands = self.commands(requests, identity)
        replicas, unacknowledged, presence = self._replicas, None, self.presence
        presence.used_at = now = self._clock()
        if reads_clock := now >= presence.read_clock_at:
            commands.append(_TIME)
        replicas_matter = replicas.needed or now >= replicas.count_at
        try:
            if replicas_matter and any(one.kind != "unlock" or one.proves for one in requests):
                results, unacknowledged = await replicas.call(wire, commands, timeout)
            else:
                results = await wire.call(commands, timeout)
        except Demoted:
            self.forget()
            raise
        if reads_clock:
            presence.read_clock(results[-1], now)
        outcomes: list[Outcome] = []
        for request in requests:
            result = results[len(outcomes)]
            if type(result) is int and not unacknowledged:
                self.handed_over = result == protocol.HANDED_OVER
                outcomes.append(protocol.success(request, result, subscription))
            else:
                result = protocol.report_expiries(result, request.shard, self._on_expiry)
                if request.kind == "unlock" and type(result) is bytes:
                    result, *offers = result.split(b"\n")
                    for offer in offers:
                        self.hear(offer)
                outcomes.append(
                    self._outcome(request, result, identity, subscription, unacknowledged)
                )
        return outcomes

    def _outcome(
        self,
        request: Request,
        result: int | bytes | LockUnavailable,
        identity: Identity,
        subscription: Subscription | None,
        unacknowledged: LockUnavailable | None,
    ) -> Outcome:
        if isinstance(result, LockUnavailable):
            return result
        if isinstance(result, bytes) and result.startswith(b"epoch "):
            epoch = protocol.epoch(result, self._clock(), identity, self.address)
            epoch.announced &= not self.refused  # to us, which is what vouching needs
            epoch.may_have_lagged = identity.promoted and not self._config.replicas
            return Reply(subscription, epoch=epoch)
        if unacknowledged and _makes_sure(request, result):
            return unacknowledged
        if isinstance(result, int):
            return protocol.success(request, result, subscription)
        return protocol.reply(request, result, subscription)


def _may_be_granted(request: Request) -> bool:
    """An ask that names no epoch only finds one, or begins its roll call."""
    return request.kind == "ask" and request.epoch.id > 0


def _makes_sure(request: Request, result: int | bytes) -> bool:
    """Whether a holder would rely on it. Waiters keep their places while replicas are away."""
    return (
        isinstance(result, int)
        if request.kind == "ask"
        else request.kind == "renew" or request.proves
    )
