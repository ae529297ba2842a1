"""Servers and workers, and the dealing of faults to them."""

import contextlib
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from django_redislock.backends.redis import scripts
from django_redislock.contract.messages import GRACE

from ..support.children import Child
from ..support.databases import LOCK_TABLES, database_settings
from ..support.deployments import FAST_SYNC
from ..support.locks import leftovers
from ..support.postgres import Postgres, connect, create_tables
from ..support.proxy import Proxy
from ..support.servers import RedisServer
from ..support.waiting import wait_until
from . import history
from .faults import ON_POSTGRESQL, ON_REDIS, can_hide_a_holder
from .shortages import deal_shortages
from .workers import SLOW_TTL, TTL, list_taken, sweep, work

FAILURES = (
    "overlaps",
    "overtaken and not told",
    "fences that fell",
    "lost fenced updates",
    "left behind",
    "healthy holders lost",
)
KINDS = ("sync", "sync", "async", "async")
DURATIONS = (0.1, TTL * 1.2, GRACE * 1.2)  # a moment, or longer than a lease, or than the grace


def torture(seed, grants, seconds, on="redis", faults=None, kinds=KINDS, durations=DURATIONS):
    """Deal every fault at least once, and go on until `grants` or `seconds` is reached."""
    with contextlib.ExitStack() as stack:
        rig, dealt = RIGS[on](stack, seed, kinds, durations), Counter()
        faults = faults or rig.faults
        give_up_at = time.monotonic() + seconds
        while not dealt or (rig.grants() < grants and time.monotonic() < give_up_at):
            deck = rig.chance.sample(faults, len(faults))
            while deck:
                size = rig.chance.randint(2, 4)
                hand, deck = deck[:size], deck[size:]
                rig.deal(hand)
                dealt.update(fault.__name__ for fault in hand)
            if faults is rig.faults:
                rig.deal_shortages(dealt)
        return rig.finish(), dealt


class Rig:
    """A subclass brings the server that has the locks. The fenced counters are on a Redis."""

    healthy_holders_lost = 0

    def __init__(self, stack, seed, kinds, durations):
        self.durations = durations
        self.stack, self.kinds, self.chance = stack, kinds, random.Random(seed)
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.server, self.store = self.start_server(), self.start_redis()
        self.proxies = [stack.enter_context(Proxy(self.server.port)) for _ in kinds]
        self.workers = [self.start_worker(n) for n in range(len(kinds))]
        self.unsafe_periods = []

    def start_redis(self, *config):
        return self.stack.enter_context(RedisServer(*config))

    def start_worker(self, n):
        long_turn = TTL * 1.5 if max(self.durations) > GRACE else 0.2  # they slow a short run
        args = (self.kinds[n], self.chance.random(), self.folder, self.store.port, long_turn)
        worker = Child(work, *args, **self.settings_for(self.proxies[n]))
        self.stack.callback(worker.kill)
        return worker

    def grants(self):
        return int(self.store.client.get("grants") or 0)

    def deal(self, faults):
        """Each begins while those before it last."""
        self.take_snapshot()
        self.make_progress()
        started = time.monotonic()
        with contextlib.ExitStack() as until:
            for fault in faults:
                fault(self, until)
                self.pause()
            self.last()
        if can_hide_a_holder(faults):
            self.unsafe_periods.append((started, time.monotonic() + GRACE))

    def deal_shortages(self, dealt):
        """Only Redis's rig has them."""

    def make_progress(self):
        goal = self.grants() + self.chance.randint(300, 600)
        wait_until(lambda: self.grants() >= goal, 60)

    def some_proxies(self):
        return self.chance.sample(self.proxies, self.chance.randint(1, len(self.proxies)))

    def pause(self):
        time.sleep(self.chance.choice([0, 0.01, 0.1]))

    def last(self):
        time.sleep(self.chance.choice(self.durations))

    def finish(self):
        self.make_progress()
        for worker in self.workers:
            worker.send()
        for worker in self.workers:
            assert worker.recv() == "stopped"
        turns = history.read_turns(self.folder)
        assert len(turns) >= self.grants(), "turns are missing from the history"
        found = history.check_turns(turns, self.unsafe_periods)
        names = {name for turn in turns for name in turn["key"]}
        writes = [self.store.client.lrange(f"{name}:writes", 0, -1) for name in names]
        return {
            "grants": len(turns),
            "leases lost": sum(turn["ending"] == "lost" for turn in turns),
            "fenced writes": sum(map(len, writes)),
            "fenced writes refused": sum(turn["refused"] for turn in turns),
            "overtaken and told": found["overtaken and told"],
            "overlaps with a hidden holder": found["overlaps with a hidden holder"],
            "hidden holders not told": found["hidden holders not told"],
            "overlaps": found["overlaps"],
            "overtaken and not told": found["overtaken and not told"],
            "fences that fell": found["fences that fell"],
            "lost fenced updates": sum(map(history.lost_updates, writes)),
            "left behind": len(self.left_behind()),
            "healthy holders lost": self.healthy_holders_lost,
        }


class RedisRig(Rig):
    faults = ON_REDIS
    requests = (scripts.ACQUIRE.sha, scripts.RENEW.sha, scripts.UNLOCK.sha)

    def start_server(self):
        return self.start_redis(FAST_SYNC)

    def settings_for(self, proxy):
        return {"CACHES": proxy.caches, "REDISLOCK": {"default": {"TTL": TTL}}}

    def take_snapshot(self):
        self.server.client.save()

    def deal_shortages(self, dealt):
        self.healthy_holders_lost += deal_shortages(self, dealt)

    def make_progress(self):
        """All workers are back, and work goes on."""
        listeners = sum(kind != "plain" for kind in self.kinds)
        wait_until(lambda: self.server.client.pubsub_numsub("lock:0:all")[0][1] == listeners, 60)
        super().make_progress()

    def left_behind(self):
        """A killed worker's tickets expire, and the next caller sweeps them away."""

        sweeper = Child(sweep, CACHES=self.server.caches, REDISLOCK={})
        self.stack.callback(sweeper.kill)

        def clean():
            sweeper.send()
            sweeper.recv()
            return not leftovers(self.server.client)

        with contextlib.suppress(AssertionError):
            wait_until(clean, 2 * SLOW_TTL)
        return leftovers(self.server.client)


class PostgresRig(Rig):
    faults = ON_POSTGRESQL
    requests = (b"old.tickets = ''", b"old.version = ", b"tickets = '', holder", b"SELECT 'clock'")
    # A crash then undoes each commit that did not itself ask to wait.
    options = ("synchronous_commit=off", "wal_writer_delay=10s")

    def start_server(self):
        server = self.stack.enter_context(Postgres(*self.options))
        create_tables(server.entry, *LOCK_TABLES)
        with connect(server.port) as admin:
            admin.execute("CHECKPOINT")
        return server

    def settings_for(self, proxy):
        return database_settings({**self.server.entry, "PORT": proxy.port}, TTL=TTL)

    def take_snapshot(self):
        """No fault goes back to one."""

    def left_behind(self):
        lister = Child(list_taken, **database_settings(self.server.entry))
        self.stack.callback(lister.kill)
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not lister.ask(), 2 * SLOW_TTL)
        return lister.ask()


RIGS = {"redis": RedisRig, "postgresql": PostgresRig}
