"""A world whose store is Redis."""

import itertools
import math
import re

from django_redislock.backends.redis import scripts
from django_redislock.conf import Config

from .base import BaseWorld
from .callers import LOCKS, NAMES
from .checks.progress import Progress
from .checks.safety import Safety
from .conditions import CONDITIONS
from .faults import FAULTS, hidden_failover
from .network import Host
from .plots import PLOTS
from .servers import QUICKEST_LUA, REGISTRY, Node

REFUSALS = [()] * 17 + [(b"INFO",), (b"PUBSUB",), (b"SUBSCRIBE", b"PUBLISH", b"PUBSUB")]


def simulate(seed, lua=QUICKEST_LUA, plot=None):
    return World(seed, lua, plot).run_and_judge()


class World(BaseWorld):
    host_class = Host
    names = NAMES
    first_calm = (3, 4)
    clean_within = 9  # a half-open connection takes 5 s to find, and a roll call 3 s
    leftovers_last = 1

    def __init__(self, seed, lua, plot):
        super().__init__(seed)
        chance, self.lua = self.chance, lua
        self.safety, self.progress = Safety(self), Progress(self)
        self.node_numbers, self.snapshots, self.conditions = itertools.count(1), [], []

        self.latency = chance.choice([0.0002, 0.002, 0.02])
        self.sentinel, self.replicated = chance.random() < 0.5, chance.random() < 0.5
        self.may_evict, self.proxied = chance.random() < 0.5, False
        self.waits = [0, 0, 0.02, 1, 10, math.inf]
        names = [name for name, one in PLOTS.items() if one.drawn]
        drawn = chance.choice(names) if chance.random() < 0.3 else None
        self.plot = PLOTS.get(plot or drawn)
        if self.plot:
            self._set_the_stage()
        else:
            self._leave_it_to_chance()
        self.placeholder = self.proxied and chance.random() < 0.5  # for a replica, in its INFO
        self.config = Config("default", "", "", "lock:", self.default_ttl, 10, 600, None)
        self.primary = Node(self, age=1000, may_evict=self.may_evict)
        self._replicate()
        self._save()
        self.log(f"refused: {self.refused}, sentinel: {self.sentinel}, ttls: {self.ttls}")

    def _leave_it_to_chance(self):
        chance = self.chance
        self.mixed = chance.random() < 0.75  # else all leases must last
        self.refused = chance.choice(REFUSALS) if self.mixed else ()
        self.ttls = chance.choice([[30], [30], [30, 10, 2]]) if self.mixed else [30]
        # Busy worlds find races. In quiet ones, a lock is often free just when that matters.
        self.pace, self.long_turns = chance.choice([(0.02, 0.002), (0.1, 0.1), (1, 0.7), (1, 0.7)])
        self.others_work, self.others_long_turns = self.pace, self.long_turns / 20
        self.locks = chance.sample(LOCKS, chance.choice([1, 2, 4, len(LOCKS)]))
        self.default_ttl = chance.choice([3, 10]) if self.mixed else 10  # a roll call's longest
        deck = chance.sample(FAULTS, chance.choice([3, 4, 6, len(FAULTS)]))
        self.faults = chance.choices(deck, k=chance.randint(2, 14) if self.mixed else 1)
        if self.mixed and not self.refused and chance.random() < 0.1:
            self.proxied, self.replicated = True, False
            self.faults += [hidden_failover] * chance.randint(1, 3)
            chance.shuffle(self.faults)
        self.conditions = chance.sample(CONDITIONS, chance.choice([0, 1, 2, 3]) * self.mixed)

    def _set_the_stage(self):
        """The victim works long on one lock, which the others take only for a moment."""
        self.refused, self.ttls, self.locks = (), [30], [self.chance.choice(LOCKS)]
        self.pace, self.long_turns, self.others_work, self.others_long_turns = 1, 0.7, 0.02, 0
        self.default_ttl = 3 if self.plot.traits["mixed"] else 10
        vars(self).update(self.plot.traits)
        self.faults = self.chance.choices(FAULTS, k=self.chance.choice([0, 0, 2]) * self.mixed)

    def _deal_faults(self):
        chance, clockwork = self.chance, self.clockwork
        if self.plot:
            self.log(f"PLOT {self.plot.__name__}")
            self.plot(self)
        for condition in self.conditions:
            self.deal(condition)
        for fault in self.faults:
            self.deal(fault)
            clockwork.run(chance.choice([0.01, 0.3, 1.5, 5]) * chance.random() * self.mixed)

    def kill(self, host, silently=False):
        host.process.kill()
        if not silently:
            host.close()
        super().kill(host)

    # Servers.

    def replace_primary(self, node, stranded=()):
        self.log(f"{node.name} is the primary")
        self.safety.saw_new_primary(self.primary, node)
        self.primary = node
        self.route([host for host in self.hosts if host not in stranded])

    def route(self, hosts):
        for host in hosts:
            if host.node.address != self.primary.address:
                lag = self.chance.random()
                self.for_a_while(lag, lambda host=host: host.switch_to(self.primary))
            else:
                host.node = self.primary

    def _replicate(self):
        node = self.primary
        if self.replicated and node.running and not node.replica and self.chance.random() < 0.3:
            node.attach(Node(self, age=self.chance.choice([0, 1000])))
        node.replicate()
        self.clockwork.later(self.chance.random() * 0.6, self._replicate)

    def _save(self):
        if self.primary.running:
            self.snapshots = [*self.snapshots[-8:], self.primary.snapshot()]
        self.clockwork.later(self.chance.random() * 2, self._save)

    def operate(self, script, name, *args):
        """As the management command does."""
        server = b"?" if b"INFO" in self.refused else self.primary.name.encode()
        keys = (REGISTRY, REGISTRY + name.encode())
        self.primary.execute(script.call(keys, (b"0 " + server, b"0 0 0 - lock:0:", *args)))

    # Once the faults have stopped.

    def _unwanted(self):
        for name in NAMES:
            self.operate(scripts.INSPECT, name)
        alive = {host.process.name for host in self.hosts}
        for id_, state in self.primary.live_tickets().items():
            process = re.split("[-.]", id_)[0]
            if state != "resting" and process in alive and id_ not in self.history.turns:
                yield id_

    def _can_tell_what_is_left(self):
        """A server that hides who it is can't always tell that it has gone back in time."""
        return not (self.proxied or b"INFO" in self.refused)
