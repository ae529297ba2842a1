"""Freeze a buyer until its lease has ended, and let another buy the last teapot meanwhile."""

import logging
import multiprocessing
import os
import signal
import sys
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection

import django
from django.core.cache import cache
from redis.exceptions import LockNotOwnedError

from django_redislock import LockLost, distributed_lock

LEASE_SECONDS = 1
THEIRS = "cache.lock()"
OURS = "distributed_lock"


def main() -> None:
    print(
        f"\nA buyer of the last teapot is frozen while paying, past its {LEASE_SECONDS} s lease.\n"
    )
    logging.getLogger("django_redislock").setLevel(logging.ERROR)  # the take-over is expected
    _sell_to_two(THEIRS)
    if _sell_to_two(OURS) != 1:
        sys.exit("The frozen buyer's write should have been refused.")


def _sell_to_two(kind: str) -> int:
    from shop.models import Product  # models need django.setup() first
    from shop.views import sell_one

    product = Product.objects.create(name="Teapot", stock=1)
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    buyer = context.Process(target=_buy_slowly, args=(theirs, kind, product.pk))
    buyer.start()
    theirs.close()
    try:
        ours.recv()  # it has seen the teapot in stock
        os.kill(buyer.pid, signal.SIGSTOP)
        with _lock(kind, product.pk, seconds=30):
            sell_one(product.pk)
        os.kill(buyer.pid, signal.SIGCONT)
        ours.send("paid")
        outcome = ours.recv()
    finally:
        buyer.kill()
        buyer.join()
    sold = product.orders.count()
    print(f"  {kind + ':':<17} {sold:>2} sold, {sold - 1} oversold ({outcome})", flush=True)
    return sold


def _buy_slowly(parent: Connection, kind: str, product_id: int) -> None:
    django.setup()
    from shop.views import sell_one

    def pay() -> None:
        parent.send("paying")
        parent.recv()

    logging.getLogger("django_redislock").setLevel(logging.CRITICAL)  # the loss is expected
    try:
        with _lock(kind, product_id, LEASE_SECONDS):
            sell_one(product_id, pay)
    except LockLost:
        parent.send("LockLost in place of its write")
    except LockNotOwnedError:
        parent.send("an error only after its write")


def _lock(kind: str, product_id: int, seconds: int) -> AbstractContextManager[object]:
    name = f"product:{product_id}"
    if kind == THEIRS:
        return cache.lock(name, timeout=seconds)
    return distributed_lock(name, ttl=seconds)
