"""What one process knows of one server: which it is, and whether we are subscribed there.

A link turns requests into commands, and their results into outcomes. Each outcome names the
subscription that was in force when its request ran, on which the core's vouching rests.

It has no sockets and no threads. The backend brings the connections for requests, and the
listener the one for the subscription. Only one thread at a time may change the channels.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...conf import Config
from ...contract.messages import (
    EARLY,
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
from ...redis_client.wire import GREETING, Identity, Wire, read_greeting
from . import protocol
from .presence import Channels, Presence

_TIME = (b"TIME",)
_HEAD_START = 0.05  # of a round trip
_LONGEST_HEAD_START = 0.005


class _Context(NamedTuple):
    """A cache of `protocol.context`, with the values that it was built from."""

    identity: Identity | None
    undercount_until: float
    process: str
    text: bytes


@dataclass
class _Joining:
    """A process that had left has sent SUBSCRIBE, and the server has yet to confirm it.

    An ask need not wait for that. It names the channel, and does nothing unless that is joined.
    """

    channel: bytes
    subscription: Subscription
    was_overtaken: bool = False  # by an ask, so the next had better wait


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
        self.has_listener = False  # the listener has a connection to this server
        self.subscription: Subscription | None = None  # while the server is known to count us
        self.refused = False  # the server allows us no subscription
        self.identity: Identity | None = None
        self.woke_a_waiter = False  # in the last exchange
        # How long an ask stays behind its join. It is 0 until one has overtaken, as a proxy or
        # another route lets it. That costs a whole round trip, and this only a little of one.
        self.head_start = 0.0
        self._config = config
        self._pid = os.getpid()
        self._shard_of = shard_of
        self._clock = clock
        self._grace = grace
        self._on_expiry = on_expiry
        self._replicas = Replicas(config.replicas, clock)
        self._latest = Subscription()  # messages belong to this one, also before it is confirmed
        self._latest.open = False
        self._joining: _Joining | None = None
        # Until then, holders that are still sure may not have subscribed again.
        self._undercount_until = -math.inf
        self._was_cut_off = False
        # A process that is restored from a snapshot finds its connections broken, and can tell
        # no more than that.
        self._may_be_a_copy = False
        self._context = _Context(None, 0, "", b"")

    # Connections.

    async def greet(self, wire: Wire, *more: Command) -> list[Any]:
        """Find out which server a new connection has reached. Returns the results of `more`."""
        server, replication, *results = await wire.call([*GREETING, *more], TIMEOUT)
        identity = read_greeting(server, replication, self._clock())
        known = self.identity
        if known and not identity.run_id and self.subscription:
            # A server that won't say who it is can still show that it has our subscription.
            [reply] = await wire.call([(b"PUBSUB", b"NUMSUB", self.presence.own_channel)], TIMEOUT)
            counts = unless_refused(reply)
            if counts and counts[1]:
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
        return results

    def forget(self) -> None:
        """Nothing that is known of a server outlives a change of server."""
        self.identity = None
        self.refused = False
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

    async def greet_listener(self, wire: Wire) -> None:
        """A new listener then subscribes to what `presence.join` gives, and calls `subscribed`."""
        sent_at = self._clock()
        [time] = await self.greet(wire, _TIME)
        self.presence.read_clock(unless_refused(time), sent_at)
        self.presence.used_at = self._clock()

    def subscribed(self, identity: Identity | None) -> None:
        """If the server has changed meanwhile, `has_listener` stays false."""
        self._latest = Subscription()
        self.refused = False
        self.has_listener = self._latest.open = self._is_current(identity)
        if self.has_listener:
            if self._was_cut_off:  # so may others have been, who are not back yet
                self._expect_undercount(self._clock())
            self.channels_confirmed()
            self.observer.hear(Message("gap", self._latest))

    def join(self) -> Channels | None:
        """For a request, if the process has left."""
        return self._change(self.presence.join) if self.presence.has_left else None

    def leave(self) -> Channels | None:
        return self._change(self.presence.leave)

    def keep_up(self) -> Channels | None:
        return self._change(self.presence.keep_up)

    def _change(self, decide: Callable[[float], Channels | None]) -> Channels | None:
        """What to change to, if anything. Call `channels_confirmed` when no change is under way.

        The observer isn't told of the gap while the process has left, as it has no tickets then.
        """
        presence = self.presence
        had_left = presence.has_left
        channels = decide(self._clock())
        if presence.has_left and not had_left:
            self._close_subscription()
            if self._may_be_a_copy:
                self._may_be_a_copy = False
                self.observer.draw_new_process_id()
        elif had_left and not presence.has_left:
            self._latest = Subscription()
            presence.describe(self._latest)
            if presence.deadline_channel:
                self._joining = _Joining(presence.deadline_channel, self._latest)
        return channels

    def channels_confirmed(self) -> None:
        if self._latest.open:
            self.subscription = self._latest
        self.presence.confirmed(self._latest)
        self._joining = None  # last, so that a request always finds this or the subscription

    def unsubscribed(self) -> None:
        latest = self._latest
        was_subscribed = latest.open
        if self.has_listener:
            self._was_cut_off = self._may_be_a_copy = True
        self.has_listener = False
        self._close_subscription()
        self.presence.disconnected()
        if was_subscribed:
            self.observer.hear(Message("gap", latest))

    def _close_subscription(self) -> None:
        self._latest.open = False
        self.subscription = None
        self._joining = None

    def can_go_with_the_join(self, requests: Sequence[Request]) -> bool:
        """Whether these may be sent though `presence.good_until` has passed."""
        joining = self._joining
        if not joining or joining.was_overtaken:
            return False
        return _are_asks(requests) and self._clock() < joining.subscription.deadline - GRACE

    def needs_no_wait(self) -> bool:
        """Of a request for which the process has joined. Either a roll call would count it, or it
        has left again, which shows that the request is about no ticket that it still has.
        """
        is_counted = self.subscription is not None and self._clock() < self.presence.good_until
        return is_counted or self.presence.has_left

    def require_presence(self) -> None:
        """The listener has had its time to join or renew. If it hasn't, its connection hangs."""
        if self._clock() >= self.presence.good_until and not self.presence.has_left:
            self.unsubscribed()
            raise Slow(f"Redis at {self.address} is not answering: no reply to SUBSCRIBE.")

    def hear(self, text: bytes) -> None:
        message = protocol.message(text, self._latest, self._shard_of)
        if not message:
            return
        if message.kind == "offer" and (self._replicas.needed or self._is_paused(self.identity)):
            # This grant doesn't count yet. Asking for it waits for the replicas, or the pause.
            message = message._replace(kind="ask")
        self.observer.hear(message)

    # Requests.

    def commands(
        self, requests: Sequence[Request], identity: Identity, listening: bool = True
    ) -> list[Command]:
        built_for, until, process, context = self._context
        is_current = (
            built_for is identity
            and until == self._undercount_until
            and process is self.observer.process
        )
        if not is_current:
            context = self._make_context(identity).text
        server = identity.name
        return [protocol.command(one, server, context, self._pid, listening) for one in requests]

    def _make_context(self, identity: Identity) -> _Context:
        until = self._undercount_until
        process = self.observer.process
        min_pause = max(until - self._clock(), 0)
        text = protocol.context(min_pause, identity, self._config.ttl, process, self.channels)
        context = _Context(identity, until, process, text)
        if not min_pause:  # else it is out of date in a moment
            self._context = context
        return context

    async def exchange(
        self, wire: Wire, requests: Sequence[Request], timeout: float
    ) -> list[Outcome]:
        """The wire must have been greeted, and `presence.good_until` must not have passed, unless
        the requests can go with the join.
        """
        identity = self.identity
        if not (identity and wire.identity and wire.identity.run_id == identity.run_id):
            raise Unreachable(f"Another Redis server has taken the place of {self.address}.")
        is_paused = not identity.run_id and self._is_paused(identity)
        if is_paused and any(map(_may_be_granted, requests)):
            return await self._exchange_all_but_asks(wire, requests, timeout)

        joining = self._joining
        if joining and _are_asks(requests):
            subscription: Subscription | None = joining.subscription
            commands = [(*ask, joining.channel) for ask in self.commands(requests, identity)]
        else:
            subscription = self.subscription
            commands = self.commands(requests, identity, subscription is not None)

        now = self.presence.used_at = self._clock()
        replicas = self._replicas
        replicas_matter = replicas.needed or now >= replicas.count_at
        try:
            if replicas_matter or now >= self.presence.read_clock_at:
                results, unacknowledged = await self._call_with_extras(
                    wire, requests, commands, timeout
                )
            else:
                results = await wire.call(commands, timeout)
                unacknowledged = None
        except Demoted:
            self.forget()
            raise

        outcomes: list[Outcome] = []
        for request in requests:
            result = results[len(outcomes)]
            if type(result) is int and not unacknowledged:  # the usual case
                self.woke_a_waiter = result == protocol.OFFERED_TO_A_WAITER
                outcomes.append(protocol.success(request, result, subscription))
            elif joining and result == b"early":
                joining.was_overtaken = True
                round_trip = self._clock() - request.sent_at
                self.head_start = min(round_trip * _HEAD_START, _LONGEST_HEAD_START)
                outcomes.append(Reply(None, EARLY))
            else:
                result = self._pass_on_news(request, result)
                outcome = self._outcome(request, result, identity, subscription, unacknowledged)
                outcomes.append(outcome)
        return outcomes

    async def _exchange_all_but_asks(
        self, wire: Wire, requests: Sequence[Request], timeout: float
    ) -> list[Outcome]:
        paused = Reply(self.subscription, PAUSED)
        others = [request for request in requests if not _may_be_granted(request)]
        outcomes = iter(await self.exchange(wire, others, timeout) if others else ())
        return [paused if _may_be_granted(request) else next(outcomes) for request in requests]

    async def _call_with_extras(
        self, wire: Wire, requests: Sequence[Request], commands: list[Command], timeout: float
    ) -> tuple[list[Any], LockUnavailable | None]:
        """Also read the server's clock and wait for its replicas, as far as those are due.

        Returns the commands' results, and why their writes don't count, if they don't.
        """
        now = self._clock()
        reads_clock = now >= self.presence.read_clock_at
        if reads_clock:
            commands.append(_TIME)
        unacknowledged = None
        if any(map(_must_reach_replicas, requests)):
            results, unacknowledged = await self._replicas.call(wire, commands, timeout)
        else:
            results = await wire.call(commands, timeout)
        if reads_clock:
            self.presence.read_clock(results[-1], now)
        return results, unacknowledged

    def _pass_on_news(self, request: Request, result: Any) -> Any:
        """A result can bring expiries, and offers to our own waiters. Returns the rest of it."""
        result = protocol.report_expiries(result, request.shard, self._on_expiry)
        if request.kind == "unlock" and type(result) is bytes:
            result, *offers = result.split(b"\n")
            for offer in offers:
                self.hear(offer)
        return result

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
            epoch.announced &= not self.refused
            epoch.may_have_lagged = identity.promoted and not self._config.replicas
            return Reply(subscription, epoch=epoch)
        if unacknowledged and _makes_sure(request, result):
            return unacknowledged
        if isinstance(result, int):
            return protocol.success(request, result, subscription)
        return protocol.reply(request, result, subscription)


def _are_asks(requests: Sequence[Request]) -> bool:
    return all(request.kind == "ask" for request in requests)


def _must_reach_replicas(request: Request) -> bool:
    return request.kind != "unlock" or request.proves


def _may_be_granted(request: Request) -> bool:
    """An ask that names no epoch only finds one, or begins its roll call."""
    return request.kind == "ask" and request.epoch.id > 0


def _makes_sure(request: Request, result: int | bytes) -> bool:
    """Whether a holder would rely on it. Waiters keep their places while replicas are away."""
    if request.kind == "ask":
        return isinstance(result, int)
    return _must_reach_replicas(request)
