"""Shortages in a holder's own process, and at a server that is otherwise healthy.

They are dealt apart from the faults, since here no holder may lose its lock. Each goes to a new
process that holds some locks, and meanwhile takes part in the workers' contention.
"""

import asyncio
import contextlib
import logging
import math
import time

from django_redislock import LockLost, distributed_lock

from ..support.children import Child
from ..support.jobs import no_new_descriptors, no_new_threads
from ..support.locks import SHORT_TTL
from .workers import Worker

HELD = 20
CROWD = 1000  # in the first round, and so many more in each of the next ten


@contextlib.asynccontextmanager
async def lack_of_threads(crowd):
    with no_new_threads():
        yield


@contextlib.asynccontextmanager
async def lack_of_descriptors(crowd):
    with no_new_descriptors():
        yield


@contextlib.asynccontextmanager
async def crowd_of_waiters(crowd):
    async with distributed_lock("crowded", ttl=SHORT_TTL):
        lock = distributed_lock("crowded", wait=math.inf)
        tasks = [asyncio.create_task(lock.aacquire()) for _ in range(crowd)]
        yield
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


IN_A_PROCESS = (lack_of_threads, lack_of_descriptors, crowd_of_waiters)


def hold_through(parent, shortage, crowd, *worker_args):
    """Returns how many of its locks were lost."""

    async def main():
        names = [f"{shortage.__name__}:{n}" for n in range(HELD)]
        leases = [await distributed_lock(name, ttl=SHORT_TTL).aacquire() for name in names]
        async with shortage(crowd):
            parent.send("holding")
            await asyncio.gather(*(worker.run_task("quick") for _ in range(3)))
        lost = 0
        for lease in leases:
            try:
                await lease.arelease()
            except LockLost:
                lost += 1
        return lost

    logging.disable(logging.CRITICAL)
    worker = Worker(parent, *worker_args)
    worker.store.ping()  # while it can still connect
    parent.send(asyncio.run(main()))
    time.sleep(600)


def deal_shortages(rig, dealt):
    """To Redis's rig. Returns how many healthy holders lost their locks."""
    rig.make_progress()
    crowd = CROWD * min(dealt["crowd_of_waiters"] + 1, 11)
    client = rig.server.client
    settings = {"CACHES": rig.server.caches, "REDISLOCK": {}}
    with contextlib.ExitStack() as stack:
        holders = []
        for shortage in IN_A_PROCESS:
            worker_args = (rig.chance.random(), rig.folder, rig.store.port, 0)
            holders.append(Child(hold_through, shortage, crowd, *worker_args, **settings))
            stack.callback(holders[-1].kill)
            assert holders[-1].recv() == "holding"
        client.config_set("maxclients", 1)
        time.sleep(SHORT_TTL * 1.3)
        client.config_set("maxclients", 10_000)
        dealt.update([*(shortage.__name__ for shortage in IN_A_PROCESS), "lack_of_client_slots"])
        return sum(holder.ask() for holder in holders)
