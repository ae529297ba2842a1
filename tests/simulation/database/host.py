"""One process's way to the database: the product's `Link`, on a simulated network.

The link blocks while a statement is out. So it runs in a greenlet, which hands each wait to a
thread of the simulation.
"""

from greenlet import getcurrent, greenlet

from django_redislock.backends.base import BaseBackend
from django_redislock.backends.database.link import Link
from django_redislock.backends.database.poller import PAUSE_FOR_HOLDERS
from django_redislock.backends.database.sql import Access
from django_redislock.contract.messages import TIMEOUT, Down, NoReply, Reply, TimedOut
from django_redislock.exceptions import LockUnavailable

from ..clockwork import Promise
from .server import PREFIX, SimulatedTable


async def blocking(function, *args):
    task = greenlet(function)
    result = task.switch(*args)
    while not task.dead:
        result = task.switch(await result)
    return result


def _wait_for(awaitable):
    return getcurrent().parent.switch(awaitable)


class _Table(SimulatedTable):
    """It has the short cuts and the hints of the database that its world stands for."""

    def __init__(self, access, host):
        super().__init__(access, PREFIX)
        self._host, self._world = host, host.world

    def take_if_free(self, *args):
        return super().take_if_free(*args) if self._world.has_short_cut else 0

    def free_if_alone(self, intents):
        freed = super().free_if_alone(intents)
        if freed and self._world.has_hints and self._world.primary.running:
            sql, line = self._first_in_line("%s"), self.key(intents[0].name).line
            self.hint([id_ for [id_] in self._world.primary.execute(sql, [line]).rows])
        return freed

    def listen(self, process):
        return self._world.has_hints

    def hint(self, ids):
        for id_ in ids if self._world.has_hints else ():
            for host in self._world.hosts:
                if id_.startswith(f"{host.process.name}-"):
                    host.clockwork.later(host.latency(), host.hear_hint, id_)


class Host(BaseBackend):
    limit = 2  # of the semaphore
    resting = False
    had_ticket_at = 0.0

    def __init__(self, world, process):
        super().__init__(world.config)
        self.world, self.process = world, process
        self.chance, self.clockwork = world.chance, world.clockwork
        self.delay = 0.0  # of each packet, on top of the world's latency
        self.cut_until = self.unlucky_until = 0.0
        self._connected_to = None
        self._alarm = process.alarm()

    def start(self):
        clock, wake = self.process.clock, self._alarm.ring
        self.link = Link(self._run, self.observer, clock, wake, lambda lock: None, "default")
        self.process.start(self._poll())

    @property
    def round_trip(self):
        return 2 * (self.delay + self.world.latency)

    def latency(self):
        if self.clockwork.now < self.unlucky_until and self.chance.random() < 0.1:
            return self.chance.choice([0.1, 0.5, 6]) * self.chance.random()
        return 0.0001 + self.delay + self.chance.random() * self.world.latency

    def hear_hint(self, id_):
        is_deaf = self.clockwork.now < max(self.cut_until, self.process.stalled_until)
        if self.process.alive and not is_deaf:
            self.link.poller.hear_hint(id_)

    async def _poll(self):
        poller = self.link.poller
        while True:
            await self._alarm.wait(min(poller.due_at - self.process.clock(), PAUSE_FOR_HOLDERS))
            if self.process.clock() >= poller.due_at:
                await blocking(self._poll_once)

    def _poll_once(self):
        try:
            self.link.poller.poll()
        except LockUnavailable:
            self.world.history.counts["polls that failed"] += 1

    async def exchange(self, requests, timeout=TIMEOUT):
        """On a thread of its own, which goes on if its caller is cancelled."""

        async def run():
            outcomes.settle(await blocking(self.link.exchange, requests, timeout))

        outcomes = Promise()
        self.process.start(run())
        for request, outcome in zip(requests, await outcomes.wait(), strict=True):
            if self.world.safety.releasing:
                self._report(request, outcome)
        return outcomes.result

    def _report(self, request, outcome):
        ending = [one.id for one in request.intents if one.state in ("leaving", "resting")]
        if not isinstance(outcome, Reply):
            how = "no reply" if isinstance(outcome, NoReply) else "failure"
            self.world.safety.saw_exchange(self, ending, how)
        elif not outcome.epoch:
            self.world.safety.saw_exchange(self, ending, "verdict")

    def _run(self, job, timeout, urgent=False):
        deadline = self.process.deadline(timeout)
        if not self._connected_to:
            self._connect(deadline)
        access = Access(lambda sql, values: self._execute(sql, values, deadline), "server()")
        return job(_Table(access, self))

    def _connect(self, deadline):
        ready_at = max(self.cut_until, self.clockwork.now) + 3 * self.round_trip
        _wait_for(Promise().wait(min(ready_at, deadline)))
        if ready_at > deadline:
            raise TimedOut("no connection in time")
        if not self.world.primary.running:
            raise Down("connection refused")
        self._connected_to = self.world.primary

    def _execute(self, sql, values, deadline):
        if self.clockwork.now > deadline:
            raise TimedOut("no time left")
        reply = Promise()
        arrives_at = max(self.cut_until, self.clockwork.now) + self.latency()
        self.clockwork.at(arrives_at, self._arrive, self._connected_to, sql, values, reply)
        result = _wait_for(reply.wait(deadline)) or TimedOut("no reply in time")
        if isinstance(result, LockUnavailable):
            if type(result) in (NoReply, TimedOut):
                self._connected_to = None
            raise result
        return result

    def _arrive(self, server, sql, values, reply):
        if self.world.has_pooler or not server:  # which moves a connection to the new server
            server = self.world.primary
        try:
            result = server.execute(sql, values) if server.running else NoReply("it has closed")
        except LockUnavailable as error:
            result = error
        if not (self.clockwork.now < self.unlucky_until and self.chance.random() < 0.04):
            returns_at = max(self.cut_until, self.clockwork.now) + self.latency()
            self.clockwork.at(returns_at, reply.settle_and_wake, result)

    def close(self):
        pass

    find_names = inspect = force_release = None
