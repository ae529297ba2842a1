"""Random histories of requests, runs and faults, checked against the promise of `@unique`.

Each run has a thread, which stays in the body until the history says how the run ends.
TASK_SEEDS=500 tries more of them.
"""

import contextvars
import functools
import os
import random
from collections import Counter
from queue import SimpleQueue

import pytest
from celery.signals import before_task_publish
from django.db import transaction

from django_redislock import current_lease, list_locks
from django_redislock.tasks import enqueue_once, unique
from django_redislock.testing import lose_lease

SEEDS = int(os.environ.get("TASK_SEEDS", "12"))
STEPS = 80
TENANTS, KEYS = ("acme", "zenith"), (1, 2)
MOST_LOSSES = 4  # so that no run is given up

tenant = contextvars.ContextVar("tenant", default="")


def current_tenant():
    return tenant.get()


def note_tenant(headers, **signal):
    """As the libraries do that carry a tenant to the worker."""
    headers["tenant"] = tenant.get()


class Run:
    def __init__(self):
        self.events, self.endings = SimpleQueue(), SimpleQueue()
        self.fails_before_body = False
        self.lease = self.name = None


class World:
    def __init__(self, seed, queue, threads, server):
        self.chance, self.queue, self.threads = random.Random(seed), queue, threads
        self.server = server
        self.owed = set()  # the tenants and keys for which a run has yet to start
        self.running, self.seen = [], Counter()
        self.this_run = contextvars.ContextVar("run")

        def outer(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                if self.this_run.get().fails_before_body:
                    raise ConnectionError
                return function(*args, **kwargs)

            return wrapper

        @queue.task(name="sync", max_retries=2)
        @outer
        @unique("sync:{row[id]}")
        def sync(row):
            run = self.this_run.get()
            run.lease, run.name = current_lease(), (tenant.get(), row["id"])
            run.events.put("started")
            ending = run.endings.get(timeout=60)
            if ending == "raises":
                raise KeyError
            if ending == "retries":
                sync.retry(countdown=15)

        self.task = sync

    def ask(self, row):
        """It passes the same dict each time, and leaves its tenant at once."""
        name = self.chance.choice(TENANTS), self.chance.choice(KEYS)
        token, row["id"] = tenant.set(name[0]), name[1]
        enqueue_once(self.task, row)
        tenant.reset(token)
        return name

    # The steps.

    def request(self):
        self.owed.add(self.ask({}))

    def commit(self):
        row = {}
        with transaction.atomic():
            self.owed.update([self.ask(row) for _ in range(3)])
            self.roll_back()

    def roll_back(self):
        with transaction.atomic():
            enqueue_once(self.task, {"id": "rolled back"})
            transaction.set_rollback(True)

    def flush(self):
        self.server.client.flushall()

    def deliver(self, fates=("runs",) * 6 + ("fails before its body", "expires")):
        if not self.queue:
            return
        self.queue.rotate(self.chance.randrange(len(self.queue)))
        message, fate, run = self.queue.popleft(), self.chance.choice(fates), Run()
        self.seen[fate] += 1
        if fate != "runs":  # the queue reports that, so it answers the requests so far
            self.owed.discard((message["tenant"], message["args"][0]["id"]))
        if fate == "expires":
            return self.queue.expire(message)
        run.fails_before_body = fate != "runs"
        run.thread = self.threads.submit(contextvars.Context().run, self.work, run, message)
        if run.events.get(timeout=60) == "started":
            assert run.name[1] in KEYS
            assert run.lease.name == "{}:sync:{}".format(*run.name)
            assert not [one for one in self.running if one.name == run.name and not one.lease.lost]
            self.owed.discard(run.name)
            self.running.append(run)

    def work(self, run, message):
        self.this_run.set(run)
        tenant.set(message["tenant"])
        try:
            self.queue.run(message)
        finally:
            run.events.put("ended")

    def lose_a_lock(self):
        if self.running and self.seen["loss"] < MOST_LOSSES:
            self.seen["loss"] += 1
            lose_lease(self.chance.choice(self.running).lease)

    def finish(self, endings=("returns", "returns", "raises", "retries")):
        if self.running:
            run = self.running.pop(self.chance.randrange(len(self.running)))
            run.endings.put(ending := self.chance.choice(endings))
            run.thread.result(60)
            if ending == "returns" and run.lease.lost:
                self.owed.add(run.name)

    def drain(self):
        while self.running or self.queue:
            while self.running:
                self.finish(["returns"])
            self.deliver(["runs"])


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_run_starts_after_each_request_and_none_overlap(
    seed, queue, threads, server, use_redis, cleanup
):
    use_redis(server.url, {"NAMESPACE": f"{__name__}.current_tenant"})
    before_task_publish.connect(note_tenant)
    cleanup.callback(before_task_publish.disconnect, note_tenant)
    world = World(seed, queue, threads, server)
    weights = {
        world.request: 12,
        world.commit: 4,
        world.roll_back: 1,
        world.deliver: 20,
        world.finish: 12,
        world.lose_a_lock: 2,
        world.flush: seed % 2,  # a flush also clears the marks that are wrong
        world.drain: 1,
    }
    for step in [*world.chance.choices(list(weights), weights.values(), k=STEPS), world.drain]:
        step()
        if step == world.drain:
            assert world.owed == set()
            assert list_locks() == []
