"""One seed's run on a database: calm, then faults, then calm again, with the checks that follow."""

import itertools
import math
import random

from django_redislock.conf import Config
from django_redislock.contract.messages import EXCLUSIVE
from django_redislock.core.keeper import Keeper

from .. import world as on_redis
from ..callers import LOCKS, LONGEST_WORK, Caller
from ..checks.history import History, Trouble, Violation
from ..clockwork import Clockwork, Process
from .checks import Progress, SafetyAndOrder
from .faults import FAULTS
from .host import Host
from .plots import PLOTS
from .server import PREFIX, Server

SELDOM_BUSY = [([f"n{n + k:02}" for k in range(1 + n % 5)], EXCLUSIVE) for n in range(0, 90, 3)]
CLEAN_WITHIN = 6  # a request times out, and a grace passes


def simulate(seed, plot=None):
    world = World(seed, plot)
    try:
        return on_redis.run_and_judge(seed, world)
    finally:
        for server in world.servers:
            server.close()


class World:
    refused = ()  # commands, which only a Redis has

    def __init__(self, seed, plot):
        self.chance = chance = random.Random(seed)
        self.clockwork = Clockwork()
        self.history = History(self.clockwork)
        self.safety, self.progress = SafetyAndOrder(self), Progress(self)
        self.server_numbers, self._host_numbers = itertools.count(1), itertools.count(1)
        self.hosts, self.all_hosts, self.callers, self.tokens = [], [], [], []
        self.stopping, self._calm_at = False, 0.0
        self.config = Config("default", "", "", PREFIX, 30, 10, 600, None)

        self.latency = chance.choice([0.0005, 0.002, 0.01])
        self.has_short_cut = chance.random() < 0.8  # MySQL has none for a grant
        self.has_pooler = chance.random() < 0.3
        self.has_hints = self.has_short_cut and not self.has_pooler
        self.has_far_host = chance.random() < 0.25
        self.mixed = chance.random() < 0.7  # else there is one fault, and all leases must last
        self.waits = [0, 0, 0.02, 1, 10, math.inf]
        self.ttls = chance.choice([[30], [30], [30, 10, 2]]) if self.mixed else [30]
        # Busy worlds find races. In quiet ones, a lock is often free just when that matters.
        self.pace, self.long_turns = chance.choice(
            [(0.005, 0.0005), (0.02, 0.002), (0.1, 0.1), (1, 0.7)]
        )
        self.others_work, self.others_long_turns = self.pace, self.long_turns / 20
        self.locks = chance.sample(LOCKS, chance.choice([1, 2, 4, len(LOCKS), len(LOCKS)]))
        if chance.random() < 0.1:  # most locks are free, so faults meet short cuts and lists
            self.locks, self.latency, self.long_turns = SELDOM_BUSY, 0.0005, 0.0005
            self.pace = self.others_work = 0.01
            self.others_long_turns = 0
        self.faults = chance.choices(FAULTS, k=chance.randint(2, 10) if self.mixed else 1)
        self._set_the_stage(plot or chance.choice([*PLOTS, *[None] * 30]))

        self.names = sorted({name for names, _ in self.locks for name in names})
        self.primary = Server(self)
        self.servers = [self.primary]
        self._replicate()

    def _set_the_stage(self, plot):
        """The victim works long on one lock, which the others take only for a moment."""
        self.plot = PLOTS.get(plot)
        if self.plot:
            self.locks, self.ttls, self.faults = [(["a"], EXCLUSIVE)], [30], []
            self.pace, self.long_turns, self.others_work, self.others_long_turns = 1, 0.7, 0.02, 0
            vars(self).update(self.plot.traits)

    def deal(self, fault, **how):
        if text := fault(self, **how):
            self.history.counts[f"fault: {fault.__name__}"] += 1
            self.log(f"FAULT {fault.__name__}: {text}")

    def trouble(self, kind, seconds=0.0, host=None):
        """Tell the checks what a fault does to that host, or else to the server."""
        now = self.clockwork.now
        self._calm_at = max(self._calm_at, now + seconds)
        self.history.troubles.append(Trouble(kind, host, now, now + seconds))

    def for_a_while(self, seconds, then):
        self._calm_at = max(self._calm_at, self.clockwork.now + seconds)
        self.clockwork.later(seconds, then)

    def log(self, text):
        self.history.log(None, "%s", text)

    def run(self):
        chance, clockwork = self.chance, self.clockwork
        for _ in range(chance.randint(2, 4)):
            self.start_host()
        if self.has_far_host:
            self.hosts[0].delay = chance.uniform(0.02, 0.06)
        clockwork.run(chance.uniform(3, 5))  # the first epoch has a grace too
        if self.plot:
            self.plot(self)
        for fault in self.faults:
            self.deal(fault)
            clockwork.run(chance.choice([0.01, 0.3, 1.5, 5, 8]) * chance.random())
        while clockwork.now < self._calm_at:
            clockwork.run(self._calm_at - clockwork.now + 0.001)
        self.log("the faults have stopped")
        clockwork.run(CLEAN_WITHIN)
        self._check_nothing_is_left_behind()
        self._check_progress()

    # Processes.

    def start_host(self):
        process = Process(self.clockwork, self.chance, f"p{next(self._host_numbers)}")
        host = Host(self, process)
        host.attach(Keeper(host, process.name, process.clock, process, self.chance))
        host.start()
        self.hosts.append(host)
        self.all_hosts.append(host)
        self.callers += [Caller(self, host) for _ in range(self.chance.randint(1, 3))]
        return host

    def is_at_work(self, host, for_another):
        until = self.clockwork.now + for_another
        return any(one.host is host and one.works_until > until for one in self.callers)

    def kill(self, host):
        host.process.kill()
        self.hosts.remove(host)
        self.callers = [caller for caller in self.callers if caller.host is not host]
        for call in [call for call in self.history.calls if call.host is host]:
            self.history.end(call)
            for turn in call.turns:
                self.safety.stops(turn)
                self.safety.ends(turn, "killed")

    # Servers.

    def replace_primary(self, server):
        self.log(f"{server.name} is the primary")
        self.safety.saw_change_of_server()
        self.primary = server
        self.servers.append(server)

    def _replicate(self):
        if self.primary.running:
            self.primary.replicate()
        self.clockwork.later(self.chance.random() * 0.6, self._replicate)

    # Once the faults have stopped.

    def _unwanted(self):
        alive = {host.process.name for host in self.hosts}
        for lock in self.primary.locks(self.names):
            for id_, ticket in (lock.holders | lock.waiters).items():
                is_of_the_living = id_.split("-")[0] in alive
                if ticket.state != "resting" and is_of_the_living and id_ not in self.history.turns:
                    yield id_

    def _check_nothing_is_left_behind(self):
        before = set(self._unwanted())
        self.clockwork.run(2.1)  # a waiter's row may outlive a request that came late
        if left := sorted(before & set(self._unwanted())):
            text = f"nobody wants {', '.join(left)}"
            raise Violation("nothing is left behind", text, self.history.names[left[0]])

    def _check_progress(self):
        self.stopping = True
        longest_turn = LONGEST_WORK + max(self.ttls)
        limit = (len(self.callers) + 3) * longest_turn
        if not self.clockwork.run(limit, until=lambda: not self.callers):
            waiting = list(self.history.turns.values())
            raise Violation("progress", f"{waiting[0]} is never served", waiting[0].name)
        probe, outcome = Caller(self, self.hosts[0]), []
        self.callers.append(probe)

        async def take_everything():
            outcome.append(await probe.call(self.names, EXCLUSIVE, wait=longest_turn, ttl=30))

        probe.process.start(take_everything())
        self.clockwork.run(2 * longest_turn, until=lambda: outcome)
        if outcome != [True]:
            raise Violation("progress", "the locks can't all be had in the end")
