"""One seed's run: calm, then faults, then calm again, with the checks that follow."""

import itertools
import logging
import random
from dataclasses import dataclass

from django_redislock.contract.messages import EXCLUSIVE
from django_redislock.core.keeper import Keeper

from .callers import LONGEST_WORK, Caller
from .checks.history import History, Trouble, Violation
from .clockwork import Clockwork, Process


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


class BaseWorld:
    """A subclass brings the store, its hosts, its faults, and `_unwanted()`."""

    def __init__(self, seed):
        self.seed, self.chance, self.clockwork = seed, random.Random(seed), Clockwork()
        self.history = History(self.clockwork)
        self.hosts, self.callers, self.tokens = [], [], []
        self.all_hosts = []  # the dead too
        self.stopping, self._calm_at = False, 0.0
        self._host_numbers = itertools.count(1)

    @property
    def longest_turn(self):
        return LONGEST_WORK + max(self.ttls)

    def run_and_judge(self):
        crashes = _Crashes()
        logger = logging.getLogger("django_redislock")
        logger.addFilter(crashes)
        try:
            self._run()
            if crashes.found:
                raise crashes.found[0]
            violation = None
        except Violation as error:
            violation = error.with_traceback(None)
            self.log("a promise is broken")
        finally:
            for host in self.hosts:
                host.process.kill()
            for host in self.all_hosts:
                host.pid = None  # as after a fork, so no finalizer or exit hook ends its leases
                host.process.close_threads()
            logger.removeFilter(crashes)
        return Result(self.seed, dict(self.history.counts), self.history.lines, violation)

    def _run(self):
        clockwork = self.clockwork
        self._start_hosts()
        clockwork.run(self.chance.uniform(*self.first_calm))
        self._deal_faults()
        while clockwork.now < self._calm_at:
            clockwork.run(self._calm_at - clockwork.now + 0.001)
        self.log("the faults have stopped")
        clockwork.run(self.clean_within)
        self._check_nothing_is_left_behind()
        self._check_progress()

    def log(self, text):
        self.history.log(None, "%s", text)

    # Faults.

    def deal(self, fault, *args, **how):
        if text := fault(self, *args, **how):
            self.history.counts[f"fault: {fault.__name__}"] += 1
            self.log(f"FAULT {fault.__name__}: {text}")

    def trouble(self, kind, seconds=0.0, host=None):
        """Tell the checks what a fault does to that host, or else to the primary."""
        now = self.clockwork.now
        self._calm_at = max(self._calm_at, now + seconds)
        self.history.troubles.append(trouble := Trouble(kind, host, now, now + seconds))
        return trouble

    def for_a_while(self, seconds, then, *args):
        self._calm_at = max(self._calm_at, self.clockwork.now + seconds)
        self.clockwork.later(seconds, then, *args)

    # Processes.

    def _start_hosts(self):
        for _ in range(self.chance.randint(2, 4)):
            self.start_host()

    def start_host(self):
        process = Process(self.clockwork, self.chance, f"p{next(self._host_numbers)}")
        host = self.host_class(self, process)
        host.attach(Keeper(host, process.name, process.clock, process, self.chance))
        host.start()
        self.hosts.append(host)
        self.all_hosts.append(host)
        self.callers += [Caller(self, host) for _ in range(self.chance.randint(1, 3))]
        return host

    def kill(self, host):
        host.process.kill()
        self.hosts.remove(host)
        self.callers = [caller for caller in self.callers if caller.host is not host]
        for call in [call for call in self.history.calls if call.host is host]:
            self.history.end(call)
            for turn in call.turns:
                self.safety.stops(turn)
                self.safety.ends(turn, "killed")

    # Once the faults have stopped.

    def _can_tell_what_is_left(self):
        return True

    def _check_nothing_is_left_behind(self):
        before = set(self._unwanted())
        self.clockwork.run(self.leftovers_last)
        if self._can_tell_what_is_left() and (left := sorted(before & set(self._unwanted()))):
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
            outcome.append(await probe.call(self.names, EXCLUSIVE, wait=self.longest_turn, ttl=30))

        probe.process.start(take_everything())
        self.clockwork.run(2 * self.longest_turn, until=lambda: outcome)
        if outcome != [True]:
            raise Violation("progress", "the locks can't all be had in the end")
