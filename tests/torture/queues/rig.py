"""Real workers under a seeded stream of work and faults, in rounds.

A round deals faults for a while. Then requests for queued-once work go on until each has had a
run, which must not depend on messages that a dead worker holds. Then all requests stop, the queue
delivers what it still holds, and every request must have had its run. Last comes one lone request
for each such job, which a mark that was left behind would swallow, with no later one to mend that.
"""

import collections
import itertools
import random
import time

from .history import UNANSWERED, History
from .sites import BROKERS, CelerySite, DjangoSite

FAULTS_LAST = 40  # seconds of each round
WITHIN = 90  # seconds, for each of the waits after them
STUCK = f"jobs with no run within {WITHIN} s of the last fault, though requests went on"
_POOLS = [("prefork", 2), ("threads", 3)]
_MERGING = list(itertools.product(["unique", "delayed"], "ab", [False, True]))


class Rig:
    def __init__(self, site, seed):
        self._site = site
        self._chance = random.Random(seed)
        self._faults = self._deal()
        pools = _POOLS if isinstance(site, CelerySite) else _POOLS * 2  # db_worker has no pool
        self._serving = [(pool, site.start_worker(*pool)) for pool in pools]
        self.dealt = collections.Counter()
        self.stuck = []
        self.lost_by_queue = 0
        self.longest_recovery = 0

    # The faults.

    def deploy(self):
        self._replace_a_worker().terminate()

    def kill(self):
        self._replace_a_worker().crash()

    def second_delivery(self):
        self._site.sender.call("deliver_again", 8)

    def flush(self):
        self._site.locks.client.flushall()

    def broker_restart(self):
        self._site.restart_broker()

    def _replace_a_worker(self):
        pool, worker = self._serving.pop(self._chance.randrange(len(self._serving)))
        self._serving.append((pool, self._site.start_worker(*pool)))
        return worker

    def _revive_workers(self):
        """As a supervisor would. A db_worker exits when its database goes away."""
        self._serving = [
            (pool, worker if worker.poll() is None else self._site.start_worker(*pool))
            for pool, worker in self._serving
        ]

    def _deal(self):
        """Each kind comes up in each deck."""
        deck = [self.deploy, self.kill, self.second_delivery] * 2
        deck += [self.flush, self.broker_restart]
        while True:
            yield from self._chance.sample(deck, len(deck))

    # A round.

    def play_a_round(self, seconds):
        site = self._site
        site.await_workers()
        site.sender.call("start_stream", self._chance.random())
        stop_at = time.monotonic() + seconds
        while time.monotonic() < stop_at:
            time.sleep(self._chance.uniform(0.05, 0.15) * seconds)
            fault = next(self._faults)
            self.dealt[fault.__name__.replace("_", " ")] += 1
            fault()
            self._revive_workers()
        site.sender.call("stop_stream")
        calm_since = time.monotonic()
        self._ask_until_each_has_run(calm_since)
        self._drain()
        self.longest_recovery = max(self.longest_recovery, time.monotonic() - calm_since)
        self._ask_for(_MERGING)
        self._drain()

    def _ask_for(self, jobs):
        for kind, name, special in jobs:
            self._site.request(kind, name, seconds=0.2, special=special)

    def _ask_until_each_has_run(self, calm_since):
        waiting = _MERGING
        while waiting and time.monotonic() < calm_since + WITHIN:
            self._ask_for(waiting)
            begun = self._wait_a_little().jobs_begun_since(calm_since)
            waiting = [one for one in waiting if _job(*one) not in begun]
        self.stuck += [_job(*one) for one in waiting]

    def _drain(self):
        give_up_at = time.monotonic() + WITHIN
        for turn in itertools.count():
            if not self._wait_a_little().unanswered() or time.monotonic() > give_up_at:
                return
            if turn % 15 == 0:
                self.lost_by_queue += self._site.deliver_what_is_held()

    def _wait_a_little(self):
        time.sleep(2)
        self._revive_workers()
        return History(self._site.history())


def _job(kind, name, special):
    return f"{kind} {name} special" if special else f"{kind} {name}"


def torture(site, seed, seconds):
    """Returns figures, the violations by their kind, and the faults. It stops at a violation."""
    rig = Rig(site, seed)
    stop_at = time.monotonic() + seconds
    while True:
        rig.play_a_round(min(seconds, FAULTS_LAST))
        history = History(site.history())
        violations = {**history.violations(), STUCK: rig.stuck}
        if any(violations.values()) or time.monotonic() > stop_at:
            break
    assert history.count("ended"), "nothing has run"
    figures = {
        "requests": history.count("asked"),
        "requests that raised an error": history.count("refused"),
        "deliveries": history.count("received"),
        "runs": history.count("began"),
        "tasks that failed": history.count("failed"),
        "messages that the queue lost, and the check sent again": rig.lost_by_queue,
        "seconds at most from the last fault until all was done": round(rig.longest_recovery),
    }
    return figures, violations, rig.dealt


def main(queue, broker, seed, seconds, code=None):
    """Returns whether anything was violated."""
    sites = {"db_worker": DjangoSite(code)}
    if queue == "celery":
        sites = {kind: CelerySite(kind, code) for kind in ([broker] if broker else BROKERS)}
    has_failed = False
    for name, site in sites.items():
        with site:
            figures, violations, faults = torture(site, seed, seconds or 600)
            if violations[UNANSWERED] or violations[STUCK]:
                print(site.stacks())
        print(f"{name}, seed {seed}. Faults:", ", ".join(f"{n} {f}" for f, n in faults.items()))
        for what, figure in figures.items():
            print(f"{figure:>9,}  {what}")
        for what, events in violations.items():
            print(f"{len(events):>9,}  {what}", *events[:3], sep="\n           ")
        has_failed |= any(violations.values())
    return has_failed
