"""A world whose store is a database."""

import itertools
import math

from django_redislock.conf import Config
from django_redislock.contract.messages import EXCLUSIVE

from ..base import BaseWorld
from ..callers import LOCKS
from .checks import Progress, SafetyAndOrder
from .faults import FAULTS
from .host import Host
from .plots import PLOTS
from .server import PREFIX, Server

SELDOM_BUSY = [([f"n{n + k:02}" for k in range(1 + n % 5)], EXCLUSIVE) for n in range(0, 90, 3)]


def simulate(seed, plot=None):
    world = World(seed, plot)
    try:
        return world.run_and_judge()
    finally:
        for server in world.servers:
            server.close()


class World(BaseWorld):
    host_class = Host
    first_calm = (3, 5)  # the first epoch has a grace too
    clean_within = 6  # a request times out, and a grace passes
    leftovers_last = 2.1  # a waiter's row may outlive a request that came late
    refused = ()  # commands, which only a Redis has

    def __init__(self, seed, plot):
        super().__init__(seed)
        chance = self.chance
        self.safety, self.progress = SafetyAndOrder(self), Progress(self)
        self.server_numbers = itertools.count(1)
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

    def _start_hosts(self):
        super()._start_hosts()
        if self.has_far_host:
            self.hosts[0].delay = self.chance.uniform(0.02, 0.06)

    def _deal_faults(self):
        if self.plot:
            self.plot(self)
        for fault in self.faults:
            self.deal(fault)
            self.clockwork.run(self.chance.choice([0.01, 0.3, 1.5, 5, 8]) * self.chance.random())

    def is_at_work(self, host, for_another):
        until = self.clockwork.now + for_another
        return any(one.host is host and one.works_until > until for one in self.callers)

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
