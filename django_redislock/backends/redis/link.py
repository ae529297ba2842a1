"""One process's standing with one server: who that is, and whether we hear from it.

It has no sockets and no threads. Whoever drives it brings the connections.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ...conf import Config
from ...exceptions import LockUnavailable
from ..messages import (
    GRACE,
    PAUSED,
    TIMEOUT,
    Message,
    Observer,
    Outcome,
    Reply,
    Request,
    Shard,
    Subscription,
    Unreachable,
)
from . import protocol
from .servers.errors import Demoted, unless_refused
from .servers.replicas import Replicas
from .servers.script import Command
from .servers.wire import Identity, Wire, identify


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
        self.channel_names = (channels + b"all", channels + observer.process.encode())
        self.subscription: Subscription | None = None
        self.refused = False  # the server allows us no subscription
        self.identity: Identity | None = None
        self.handed_over = False  # the last exchange woke a waiter
        self._config = config
        self._address = address
        self._channels = channels
        self._observer = observer
        self._shard_of = shard_of
        self._clock = clock
        self._grace = grace
        self._on_expiry = on_expiry
        self._replicas = Replicas(config.replicas, clock)
        # Until then, the server's count of listeners may be missing some that are still sure.
        self._wary_until = -math.inf
        self._was_cut_off = False
        # Kept with what it was made from, since another thread can change that meanwhile.
        self._context: tuple[Identity | None, float, bytes] = (None, 0, b"")

    # Connections.

    async def greet(self, wire: Wire) -> None:
        """Find out which server a new connection has reached."""
        identity, known = await identify(wire, self._clock), self.identity
        if known and not identity.run_id and self.subscription:
            # A server that won't say who it is can still show that it has our subscription.
            [counts] = await wire.call([(b"PUBSUB", b"NUMSUB", self.channel_names[1])], TIMEOUT)
            if (counts := unless_refused(counts)) and counts[1]:
                identity = known
            elif counts:
                self.forget()
        if self.identity and self.identity.run_id != identity.run_id:
            self.forget()
        if not (self.identity and identity.run_id):
            self._wary_until = max(self._wary_until, identity.primary_since + self._grace)
            self._replicas = Replicas(self._config.replicas, self._clock)
            self.identity = identity
        wire.identity = identity

    def forget(self) -> None:
        """Nothing that is known of a server outlives a change of server."""
        self.identity = None
        self.unsubscribed()

    def _is_current(self, identity: Identity | None) -> bool:
        return bool(identity and self.identity and identity.run_id == self.identity.run_id)

    def _is_paused(self, identity: Identity | None) -> bool:
        """A server that won't say who it is may have just come back from a snapshot."""
        return not identity or (
            not identity.run_id and self._clock() < identity.primary_since + self._grace
        )

    # The subscription.

    def subscribed(self, identity: Identity | None) -> Subscription:
        """The subscription is closed already if the server has changed meanwhile."""
        subscription, self.refused = Subscription(), False
        subscription.open = self._is_current(identity)
        if subscription.open:
            if self._was_cut_off:  # so may others have been, who are not back yet
                self._wary_until = max(self._wary_until, self._clock() + self._grace)
            self.subscription = subscription
            self._observer.hear(Message("gap", subscription))
        return subscription

    def unsubscribed(self) -> None:
        if subscription := self.subscription:
            subscription.open, self.subscription, self._was_cut_off = False, None, True
            self._observer.hear(Message("gap", subscription))

    def hear(self, subscription: Subscription, text: bytes) -> None:
        if message := protocol.message(text, subscription, self._shard_of):
            if message.kind == "offer" and (
                self._replicas.needed or self._is_paused(self.identity)
            ):
                message = message._replace(kind="ask")  # such as that no replica has it yet
            self._observer.hear(message)

    # Requests.

    def commands(self, requests: Sequence[Request], identity: Identity) -> list[Command]:
        met, until, context = self._context
        if met is not identity or until != self._wary_until:
            until = self._wary_until
            wary = max(until - self._clock(), 0)
            process, ttl = self._observer.process, self._config.ttl
            context = protocol.context(wary, identity, ttl, process, self._channels)
            self._context = None if wary else identity, until, context
        listening = self.subscription is not None
        return [protocol.command(one, identity.name, context, listening) for one in requests]

    async def exchange(
        self, wire: Wire, requests: Sequence[Request], timeout: float
    ) -> list[Outcome]:
        """On a wire that was greeted."""
        identity, subscription = self.identity, self.subscription
        if not (identity and wire.identity and wire.identity.run_id == identity.run_id):
            raise Unreachable(f"Another Redis server has taken the place of {self._address}.")
        if not identity.run_id and self._is_paused(identity):
            others = [request for request in requests if not _may_be_granted(request)]
            if len(others) < len(requests):
                rest = iter(await self.exchange(wire, others, timeout) if others else ())
                return [
                    Reply(subscription, PAUSED) if _may_be_granted(r) else next(rest)
                    for r in requests
                ]
        commands = self.commands(requests, identity)
        replicas, unacknowledged = self._replicas, None
        try:
            if replicas.matter() and any(one.kind != "unlock" or one.proves for one in requests):
                results, unacknowledged = await replicas.call(wire, commands, timeout)
            else:
                results = await wire.call(commands, timeout)
        except Demoted:
            self.forget()
            raise
        outcomes: list[Outcome] = []
        for request in requests:
            result = results[len(outcomes)]
            if type(result) is int and not unacknowledged:
                self.handed_over = result == protocol.HANDED_OVER
                outcomes.append(protocol.success(request, result, subscription))
            else:
                result = protocol.report_expiries(result, request.shard, self._on_expiry)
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
            epoch = protocol.epoch(result, self._clock(), identity, self._address)
            epoch.announced &= not self.refused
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
    """Whether a holder would rely on it. Waiters keep their shards while replicas are away."""
    return (
        isinstance(result, int)
        if request.kind == "ask"
        else request.kind == "renew" or request.proves
    )
