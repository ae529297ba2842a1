"""One seed's run: calm, then faults, then calm again, with the checks that follow."""

import itertools
import logging
import math
import random
import re
from dataclasses import dataclass

from django_redislock.backends.redis import scripts
from django_redislock.conf import Config
from django_redislock.contract.messages import EXCLUSIVE
from django_redislock.core.keeper import Keeper

from .callers import LOCKS, LONGEST_WORK, NAMES, Caller
from .checks.history import History, Trouble, Violation
from .checks.progress import Progress
from .checks.safety import Safety
from .clockwork import Clockwork, Process
from .conditions import CONDITIONS
from .faults import FAULTS, hidden_failover
from .network import Host
from .plots import PLOTS
from .servers import QUICKEST_LUA, REGISTRY, Node

CLEAN_WITHIN = 9  # a half-open connection takes 5 s to find, and a roll call 3 s
REFUSALS = [()] * 17 + [(b"INFO",), (b"PUBSUB",), (b"SUBSCRIBE", b"PUBLISH", b"PUBSUB")]


@dataclass
class Result:
    seed: int
    counts: dict
    lines: list
    violation: Violation | None

    def history(self, name=None):
        """What happened, to all locks or to that one."""
        return [
            f"{at:8.3f}  {text % values}"
            for at, about, text, values in self.lines
            if name is None or about in (None, name)
        ]

    def story(self, lines=40):
        """The faults and the lock in question, up to the violation."""
        name = self.violation.name
        told = self.history(name)
        return "\n".join([f"Seed {self.seed}, lock {name!r}", *told[-lines:], str(self.violation)])


class _Crashes(logging.Filter):
    """The keeper logs its own faults and goes on. Here they fail the run, and the rest is noise."""

    def __init__(self):
        self.found = []

    def filter(self, record):
        if record.exc_info:
            self.found.append(record.exc_info[1])
        return False


def simulate(seed, lua=QUICKEST_LUA, plot=None):
    return run_and_judge(seed, World(seed, lua, plot))


def run_and_judge(seed, world):
    crashes = _Crashes()
    logger = logging.getLogger("django_redislock")
    logger.addFilter(crashes)
    try:
        world.run()
        if crashes.found:
            raise crashes.found[0]
        violation = None
    except Violation as error:
        violation = error.with_traceback(None)
        world.log("a promise is broken")
    finally:
        for host in world.hosts:
            host.process.kill()
        for host in world.all_hosts:
            host.pid = None  # as after a fork, so that no finalizer or exit hook ends its leases
            host.process.close_threads()
        logger.removeFilter(crashes)
    return Result(seed, dict(world.history.counts), world.history.lines, violation)


class World:
    def __init__(self, seed, lua, plot):
        self.chance = chance = random.Random(seed)
        self.lua, self.clockwork = lua, Clockwork()
        self.history = History(self.clockwork)
        self.safety, self.progress = Safety(self), Progress(self)
        self.node_numbers, self._host_numbers = itertools.count(1), itertools.count(1)
        self.hosts, self.callers, self.tokens, self.snapshots = [], [], [], []
        self.all_hosts = []  # the dead too
        self.stopping, self._calm_at = False, 0.0
        self.conditions = []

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
        self.longest_turn = LONGEST_WORK + max(self.ttls)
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

    def deal(self, fault, *args):
        if text := fault(self, *args):
            self.history.counts[f"fault: {fault.__name__}"] += 1
            self.log(f"FAULT {fault.__name__}: {text}")

    def trouble(self, kind, seconds=0.0, host=None):
        """Tell the checks what a fault does to that host, or else to the primary."""
        now = self.clockwork.now
        self._calm_at = max(self._calm_at, now + seconds)
        self.history.troubles.append(trouble := Trouble(kind, host, now, now + seconds))
        return trouble

    def log(self, text):
        self.history.log(None, "%s", text)

    def run(self):
        chance, clockwork = self.chance, self.clockwork
        for _ in range(chance.randint(2, 4)):
            self.start_host()
        clockwork.run(chance.uniform(3, 4))
        if self.plot:
            self.log(f"PLOT {self.plot.__name__}")
            self.plot(self)
        for condition in self.conditions:
            self.deal(condition)
        for fault in self.faults:
            self.deal(fault)
            clockwork.run(chance.choice([0.01, 0.3, 1.5, 5]) * chance.random() * self.mixed)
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

    def kill(self, host, silently=False):
        host.process.kill()
        if not silently:
            host.close()
        self.hosts.remove(host)
        self.callers = [caller for caller in self.callers if caller.host is not host]
        for call in [call for call in self.history.calls if call.host is host]:
            self.history.end(call)
            for turn in call.turns:
                self.safety.stops(turn)
                self.safety.ends(turn, "killed")

    # Servers.

    def for_a_while(self, seconds, then, *args):
        self._calm_at = max(self._calm_at, self.clockwork.now + seconds)
        self.clockwork.later(seconds, then, *args)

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

    def _check_nothing_is_left_behind(self):
        """A server that hides who it is can't always tell that it has gone back in time."""
        before = set(self._unwanted())
        self.clockwork.run(1)
        hides = self.proxied or b"INFO" in self.refused
        if not hides and (left := sorted(before & set(self._unwanted()))):
            text = f"nobody wants {', '.join(left)}"
            raise Violation("nothing is left behind", text, self.history.names[left[0]])

    def _check_progress(self):
        self.stopping = True
        limit = (len(self.callers) + 3) * self.longest_turn
        if not self.clockwork.run(limit, until=lambda: not self.callers):
            waiting = list(self.history.turns.values())
            raise Violation("progress", f"{waiting[0]} is never served", waiting[0].name)
        probe, outcome = Caller(self, self.hosts[0]), []
        self.callers.append(probe)

        async def take_everything():
            outcome.append(await probe.call(NAMES, EXCLUSIVE, wait=self.longest_turn, ttl=30))

        probe.process.start(take_everything())
        self.clockwork.run(2 * self.longest_turn, until=lambda: outcome)
        if outcome != [True]:
            raise Violation("progress", "the locks can't all be had in the end")
