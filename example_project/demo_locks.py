"""Locks for `serve.py`: healthy ones, and one for each way of being stuck."""

import contextlib
import logging
import math
import multiprocessing
import os
import queue
import threading
from collections.abc import Callable, Iterator

import redis

from django_redislock import LockError, LockUnavailable, distributed_lock, force_release

DAY = 24 * 3600  # as max_hold, it keeps a long demo's healthy locks from counting as stuck
NAMES = [
    "report:monthly",
    "price-list",
    "image-resize",
    "restock",
    "import:supplier-7",
    "exchange-rates",
    "warehouse:north",
    "warehouse:south",
    "legacy",
]

both_have_begun = threading.Barrier(2)


@contextlib.contextmanager
def some_locks(url: str) -> Iterator[None]:
    try:
        restock()
        for work in [build_report] * 3 + [read_prices] * 3 + [resize_image] * 3:
            in_background(work)
        in_background(update_exchange_rates)
        in_background(move_stock, "north", "south")
        in_background(move_stock, "south", "north")
        crash = multiprocessing.get_context("spawn").Process(target=import_catalogue)
        crash.start()
        crash.join()
        with redis.Redis.from_url(url) as client:  # as a program that forgot the expiry
            client.set("example-shop:lock:legacy", "token", nx=True)
        yield
    finally:
        logging.disable()  # the locks are about to be lost, on purpose
        with contextlib.suppress(LockUnavailable):
            for name in NAMES:
                force_release(name)


def in_background(work: Callable[..., None], *args: str) -> None:
    def run() -> None:
        with contextlib.suppress(LockError):
            work(*args)

    threading.Thread(target=run, daemon=True).start()


@distributed_lock("report:monthly", wait=math.inf, max_hold=DAY)
def build_report() -> None:
    threading.Event().wait()


@distributed_lock("price-list", shared=True, max_hold=DAY)
def read_prices() -> None:
    threading.Event().wait()


@distributed_lock("image-resize", limit=2, wait=math.inf, max_hold=DAY)
def resize_image() -> None:
    threading.Event().wait()


@distributed_lock("restock", on_busy="skip", min_hold=3600)
def restock() -> None:
    """Ends at once, and its lock stays taken by min_hold."""


@distributed_lock("import:supplier-7", on_busy="skip", ttl=3600)
def import_catalogue() -> None:
    os._exit(1)


@distributed_lock("exchange-rates", stuck_after=1)
def update_exchange_rates() -> None:
    """It hangs, and `redislock show exchange-rates --stack` says where."""
    fetch_rates_from_the_bank()


def fetch_rates_from_the_bank() -> None:
    queue.Queue[bytes]().get()  # stands for a request that has no timeout


@distributed_lock("warehouse:{source}")
def move_stock(source: str, target: str) -> None:
    """Two moves in opposite directions deadlock. One lock with a list of both names would not."""
    both_have_begun.wait()
    with distributed_lock(f"warehouse:{target}", wait=math.inf):
        pass
