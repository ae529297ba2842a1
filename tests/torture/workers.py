"""Processes that take locks in every mode, and write down what they believed."""

import asyncio
import contextlib
import itertools
import json
import logging
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import redis
from django_redis import get_redis_connection

from django_redislock import LockBusy, LockLost, LockUnavailable, distributed_lock, list_locks
from django_redislock.leases.lease import Lease, state_of

TTL = 1.5
SLOW_TTL = 6  # outlasts a pause in grants
# The threads or tasks of each process. The slow one is at work when a fault comes.
CALLERS = ("quick", "quick", "quick", "slow")
LOCKS = [
    {"key": ["a"]},
    {"key": ["b"]},
    {"key": ["b", "a"]},
    {"key": ["book"]},
    {"key": ["book"], "shared": True},
    {"key": ["book"], "shared": True},
    {"key": ["pool"], "limit": 2},
]
SLOW_LOCKS = [{"key": ["slow"]}, {"key": ["slower"]}, {"key": ["slower"], "shared": True}]


@contextlib.contextmanager
def plain_lock(key, ttl, wait, **mode):
    """SET NX and nothing more, to show that the checker can catch a lock."""
    client = get_redis_connection()
    with contextlib.ExitStack() as stack:
        for name in sorted(key):
            stack.enter_context(client.lock(name, ttl, sleep=0.002, blocking_timeout=wait))
        yield SimpleNamespace(fence=client.incr("fence"))


class Worker:
    def __init__(self, parent, seed, folder, store_port, long_turn):
        self.long_turn = long_turn
        self.parent, self.chance = parent, random.Random(seed)
        self.log, _ = tempfile.mkstemp(".jsonl", dir=folder)  # pids repeat in a long run
        self.serials = itertools.count()
        self.store = redis.Redis("127.0.0.1", store_port, socket_timeout=60)
        self.fenced = self.store.register_script(Path(__file__).with_name("store.lua").read_text())

    def turns(self, caller):
        while not self.parent.poll():
            if caller == "slow":
                ttl = self.chance.choice([TTL, SLOW_TTL])
                lock = {**self.chance.choice(SLOW_LOCKS), "ttl": ttl, "wait": 5}
                pause = self.long_turn if self.chance.random() < 0.2 else self.chance.random() * 0.2
            else:
                wait = self.chance.choice([0, 0.01, 5, 5, 5, 5])
                lock = {**self.chance.choice(LOCKS), "ttl": TTL, "wait": wait}
                # Now and then a turn is long enough to need a renewal.
                pause = TTL / 2 if self.chance.random() < 0.0005 else self.chance.random() * 0.002
            yield lock, pause

    def write_down(self, **record):
        os.write(self.log, json.dumps(record).encode() + b"\n")

    @contextlib.contextmanager
    def turn(self, lock):
        """Goes around the lock's scope. It gives what goes around the work."""
        serial, begun = next(self.serials), []

        def working(lease):
            begun.append(lease)
            return self.working(serial, lock, lease)

        try:
            yield working
        except (LockLost, redis.exceptions.LockError):
            if begun:
                self.write_down(serial=serial, ending="lost")
        except LockBusy:
            pass
        except LockUnavailable:
            time.sleep(0.005)
        else:
            self.write_down(serial=serial, ending="success")

    @contextlib.contextmanager
    def working(self, serial, lock, lease):
        entered, fence = time.monotonic(), lease.fence
        exclusive = not lock.keys() & {"shared", "limit"}
        values = {name: self.fenced([name], [fence]) for name in lock["key"] if exclusive}
        refused = 0
        try:
            yield
            for name, value in values.items():  # even if lost: only the fence may stop this
                refused += value is None or self.fenced([name], [fence, value + 1]) is None
        finally:
            times = {"entered": entered, "left": time.monotonic()}
            sure = not isinstance(lease, Lease) or state_of(lease).sure
            self.write_down(serial=serial, fence=fence, refused=refused, sure=sure, **times, **lock)
            self.store.incr("grants")

    def run_thread(self, take, caller):
        for lock, pause in self.turns(caller):
            with self.turn(lock) as working, take(**lock) as lease, working(lease):
                time.sleep(pause)

    async def run_task(self, caller):
        async def turn(lock, pause):
            with self.turn(lock) as working:
                async with distributed_lock(**lock) as lease:
                    with working(lease):
                        await asyncio.sleep(pause)

        for lock, pause in self.turns(caller):
            patience = self.chance.random() * 0.004 if self.chance.random() < 0.05 else None
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(turn(lock, pause), patience)

    async def run_tasks(self):
        await asyncio.gather(*map(self.run_task, CALLERS))


def work(parent, kind, *args):
    logging.disable(logging.CRITICAL)
    worker = Worker(parent, *args)
    if kind == "async":
        asyncio.run(worker.run_tasks())
    else:
        take = plain_lock if kind == "plain" else distributed_lock
        with ThreadPoolExecutor(len(CALLERS)) as pool:
            list(pool.map(worker.run_thread, itertools.repeat(take), CALLERS))
    parent.send("stopped")
    time.sleep(600)  # stays alive until killed, so that a leaked lock would stay too


def sweep(parent):
    while True:
        parent.recv()
        distributed_lock("sweeper").acquire().release()
        parent.send("swept")


def list_taken(parent):
    while True:
        parent.recv()
        parent.send([lock.name for lock in list_locks()])
