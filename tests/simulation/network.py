"""Hosts and their connections. This stands in for sockets, and for the backend's threads."""

import collections
import math

from django_redislock.backends.base import BaseBackend
from django_redislock.backends.redis.link import Link
from django_redislock.contract.messages import (
    EARLY,
    TIMEOUT,
    Down,
    NoReply,
    Shard,
    Slow,
    TimedOut,
    Unreachable,
)
from django_redislock.exceptions import LockUnavailable
from django_redislock.redis_client.errors import Demoted

from .clockwork import Promise
from .listener import Listener
from .servers import REGISTRY, ReadOnly, refusal

SHARD = Shard(REGISTRY)


def _ending(request):
    return [intent.id for intent in request.intents if intent.state in ("leaving", "resting")]


class Connection:
    """It delivers in order, or not at all. It is the link's `Wire`."""

    identity = None
    held_until, loses_a_reply = 0.0, False

    def __init__(self, host, node):
        self.host, self.node, self.clockwork = host, node, host.world.clockwork
        self.open_here = self.open_there = True
        self.channels, self.inbox = (), collections.deque()
        self.waiting = None
        self.free_at = [0.0, 0.0]  # towards the server, and back
        node.connections[self] = host.connections[self] = None

    def _carry(self, back, function, *args):
        host, clockwork = self.host, self.clockwork
        at = max(clockwork.now + host.latency(), host.cut_until, self.free_at[back] + 1e-9)
        self.free_at[back] = at
        if back:
            clockwork.at(at, function, *args)
        else:
            clockwork.at(at, self._reach_server, function, args)

    def _reach_server(self, function, args):
        if (until := max(self.held_until, self.node.stalled_until)) > self.clockwork.now:
            self.clockwork.at(until, self._reach_server, function, args)
        else:
            function(*args)

    def post(self, commands, promise=None, answer=None):
        self._carry(False, self._serve, list(commands), [], promise)
        if answer:
            self._carry(False, lambda: self.open_there and self.push(answer))

    async def call(self, commands, timeout):
        if self.open_here:
            self.waiting = promise = Promise()
            self.post(commands, promise)
            results = await promise.wait(self.host.process.deadline(timeout))
            if results is ReadOnly:
                raise Demoted("READONLY")
            if results is not None:
                return results
            if self.open_here:
                raise TimedOut("no reply in time")
        raise NoReply("no reply")

    async def look_up(self):
        host, process = self.host, self.host.process
        await process.sleep(min(max(host.cut_until - self.clockwork.now, 0), TIMEOUT))
        there, back = 3 * host.latency(), host.latency()
        await process.sleep(min(there, TIMEOUT))
        in_time = self.clockwork.now >= host.cut_until and max(there, back) < TIMEOUT
        found = in_time and host.primary_by_look_up()
        await process.sleep(min(back, TIMEOUT))
        [reply] = await self.call([(b"INFO", b"replication")], TIMEOUT)
        if not found or isinstance(reply, LockUnavailable):
            return False
        if found is not self.node or found.state[b"replica"]:
            raise Demoted("another primary")
        if found.superseded:
            host.misled_at = self.clockwork.now
        return True

    def _serve(self, commands, results, promise):
        node, host = self.node, self.host
        while self.open_there and commands:
            command = commands.pop(0)
            host.heard_at = self.clockwork.now
            if self.clockwork.now < node.busy_until:
                results.append(refusal("BUSY Redis is busy running a script.", command))
                if command[0] in (b"SUBSCRIBE", b"PING"):  # a subscriber hangs up at any error
                    self.reset()
            elif command[0] == b"WAIT":
                results.append(node.wait(command))
                if results[-1] == 0:
                    pause = int(command[2]) / 1e3
                    return self.clockwork.later(pause, self._serve, commands, results, promise)
            elif command[0] == b"SUBSCRIBE":  # it leaves all other channels, as `change_to` does
                left, self.channels = set(self.channels) - set(command[1:]), command[1:]
                node.subscribe(self, self.channels, True)
                node.subscribe(self, left, False)
            elif command[0] != b"PING":
                if node.superseded and command[0] == b"EVALSHA" and not node.state[b"replica"]:
                    host.world.safety.saw_second_primary(node, host)
                try:
                    results.append(node.execute(command))
                except ReadOnly:
                    commands, results = [], ReadOnly
        if self.open_there and promise:
            if self.loses_a_reply or host.loses_a_reply():
                self.reset(silently=host.chance.random() < 0.5)
            else:
                self._carry(True, promise.settle_and_wake, results)

    def push(self, text):
        self._carry(True, self._arrive, text)

    def _arrive(self, text):
        self.inbox.append(text)
        self._wake()

    def _wake(self):
        if self.waiting:
            self.waiting.settle()

    def reset(self, silently=False):
        """The server's end goes. Silently, that leaves the connection half open."""
        self._close_there()
        if not silently:
            self._carry(True, self._notice_reset)

    def _notice_reset(self):
        self.open_here = False
        self._wake()

    def close(self):
        self.open_here = False
        self.host.connections.pop(self, None)
        self._wake()
        self._carry(False, self._close_there)

    def _close_there(self):
        if self.open_there:
            self.open_there = False
            self.node.connections.pop(self, None)
            if self.channels:
                self.node.subscribe(self, self.channels, False)


class Host(BaseBackend):
    """One process's way to Redis: the product's `Link`, on simulated connections."""

    def __init__(self, world, process):
        super().__init__(world.config)
        self.world, self.process, self.chance = world, process, world.chance
        self.clockwork = world.clockwork
        self.limit = 2  # of the semaphore, in its release of the program
        self.resting = False  # its callers ask for nothing
        self.delay = 0.0  # of each packet, on top of the world's latency
        self.round_trip = 2 * world.latency  # the longest so far, but for passing faults
        self.heard_at = self.had_ticket_at = self.met_server_at = world.clockwork.now
        self._last_met = None
        self.misled_at = -math.inf  # by a look-up that found a primary that had been replaced
        self.node = world.primary  # where its new connections go
        self.cut_until = self.unlucky_until = 0.0
        self.connections = {}
        self.just_sent = {}  # the connection of the last request of each kind
        self.told_of_an_epoch = False
        self._idle = []

    def start(self):
        address, clock = self.node.address, self.process.clock
        self.link = Link(self.config, address, b"lock:0:", self.observer, lambda key: SHARD, clock)
        self._listener = Listener(self)

    def latency(self):
        if self.clockwork.now < self.unlucky_until and self.chance.random() < 0.1:
            return self.chance.choice([0.1, 0.5, 6]) * self.chance.random()
        return 0.0001 + self.delay + self.chance.random() * self.world.latency

    def loses_a_reply(self):
        return self.clockwork.now < self.unlucky_until and self.chance.random() < 0.04

    def switch_to(self, node):
        """As when Sentinel names another primary."""
        if self.node is not node and self.process.alive:
            self.node, self.link.address = node, node.address
            self.link.forget()
            for connection in list(self.connections):
                connection.close()

    def primary_by_look_up(self):
        """None if it can't be told, as while Sentinels fail over or are out of its reach."""
        node = self.node
        return node if node.running and not (self.world.sentinel and node.failing_over) else None

    def shard_of(self, name):
        return SHARD

    async def open(self, timeout):
        wait = self.cut_until - self.clockwork.now
        await self.process.sleep(min(max(wait, 0) + self.world.latency + 2 * self.delay, timeout))
        if self.clockwork.now < self.cut_until:
            raise Slow("no connection in time")
        if not self.node.running:
            down, primary = Down("connection refused"), self.world.primary
            has_moved = primary.running and primary.address == self.node.address
            down.address = "an address that was given up" if has_moved else self.node.address
            raise down
        return Connection(self, self.node)

    def note_server(self, connection):
        if connection.node is not self._last_met:
            self._last_met, self.met_server_at = connection.node, self.clockwork.now

    async def exchange(self, requests, timeout=TIMEOUT):
        connection = None
        try:
            link, listener = self.link, self._listener
            listener.start()
            connection = self._idle.pop() if self._idle else await self.open(timeout)
            if not connection.identity:
                await link.greet(connection)
                self.note_server(connection)
                if not link.has_listener:
                    await listener.catch_up()
            if self.process.clock() >= link.presence.good_until:
                listener.join()
                if not link.can_go_with_the_join(requests):
                    await listener.catch_up()
                elif link.head_start:
                    await self.process.sleep(link.head_start)
            self.just_sent[requests[0].kind] = connection
            outcomes = await self.link.exchange(connection, requests, timeout)
        except BaseException as error:
            if not self.process.alive:
                raise
            if connection and not isinstance(error, LockUnavailable):  # its caller was cancelled
                self._idle.insert(0, connection)
                raise
            doomed = [connection] if connection else []
            if isinstance(error, Unreachable):
                doomed, self._idle = doomed + self._idle, []
            for connection in doomed:
                connection.close()
            if not isinstance(error, LockUnavailable):
                raise
            outcomes = [error] * len(requests)
        else:
            self._idle.append(connection)
        if getattr(outcomes[0], "verdicts", ()) == EARLY:
            self.world.history.counts["asks that overtook their subscription"] += 1
        self.told_of_an_epoch |= bool(getattr(outcomes[0], "epoch", None))
        if self.world.safety.releasing:
            for request, outcome in zip(requests, outcomes, strict=True):
                self._report_outcome(request, outcome)
        return outcomes

    def _report_outcome(self, request, outcome):
        if isinstance(outcome, LockUnavailable):
            how = "no reply" if isinstance(outcome, NoReply) else "failure"
            self.world.safety.saw_exchange(self, _ending(request), how)
        elif not outcome.epoch:
            self.world.safety.saw_exchange(self, _ending(request), "verdict")

    def post(self, shard, make_requests):
        if self._idle and self.process.clock() < self.link.presence.good_until:
            connection = self._idle[-1]
            if connection.identity:
                listening = self.link.subscription is not None
                commands = self.link.commands(make_requests(), connection.identity, listening)
                if commands and connection.open_here:
                    connection.post(commands)

    def note_no_tickets(self):
        if not self.link.presence.lingers:
            self._listener.leave()

    def close(self):
        for connection in list(self.connections):
            connection.close()

    find_names = inspect = force_release = None
