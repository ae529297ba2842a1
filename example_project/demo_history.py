"""A made-up day for `serve.py`. Real events are never backdated, so it writes to the store itself.

The nightly import runs long, so the next runs are skipped, and then its process is killed.
Later a hung stocktake makes checkouts time out, until an operator releases its lock.
"""

import random
import secrets
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from django_redislock.backends import get_backend
from django_redislock.history.events import Event, Kind, encode, utc
from django_redislock.history.store import HOUR, Tally, hour_of

PRODUCTS = "product:{product_id}"
SUPPLIERS = "import:supplier-{pk}"

IMPORT = {"name": "import:supplier-7", "label": "command import_catalogue"}
STOCKTAKE = {
    "name": "product:42",
    "label": "task shop.tasks.book_stocktake",
    "host": "worker-1",
    "pid": 877,
}
CHECKOUT = {"name": "product:42", "label": "POST shop.views.checkout", "host": "web-2", "pid": 310}
STOCKTAKE_HOURS_AGO = 6


def record_a_day() -> None:
    store = get_backend().history.store
    assert store, "The example keeps a history."
    for event in events():
        store.add_events(event.kind, {secrets.token_hex(16): encode(event)})
    for tally in tallies():
        store.add_tallies("key", [replace(tally, name="")])
        store.add_tallies("name", [tally])


def events() -> Iterator[Event]:
    """Only the process that an event happened to knows its key, so some events have none."""

    def event(hours_ago: float, kind: Kind, **details: Any) -> Event:
        return Event(utc(time.time() - hours_ago * HOUR), kind, **details)

    yield event(11, "forgot", name=None, host="web-1", pid=204, label=None, server="redis:6379")
    for number in range(3):
        slow = "command import_catalogue on worker-2 (pid 1402)"
        run = {"host": "worker-3", "pid": 2210 + 7 * number, "holder": slow}
        yield event(9.75 - number / 4, "skipped", **IMPORT, **run, key=SUPPLIERS)
    yield event(8.9, "expired", **IMPORT, host="worker-2", pid=1402, seconds=3960)
    for minutes, count in ((2, 3), (5, 8), (9, 5)):
        wait = {"seconds": 10, "holder": "task shop.tasks.book_stocktake on worker-1 (pid 877)"}
        hours_ago = STOCKTAKE_HOURS_AGO - minutes / 60
        yield event(hours_ago, "timeout", **CHECKOUT, **wait, key=PRODUCTS, count=count)
    yield event(STOCKTAKE_HOURS_AGO - 0.2, "forced", **STOCKTAKE, seconds=720, by="admin")
    yield event(STOCKTAKE_HOURS_AGO - 0.2001, "lost", **STOCKTAKE, seconds=720, key=PRODUCTS)


def tallies() -> Iterator[Tally]:
    chance = random.Random(1)
    now = hour_of(time.time())
    for hours_ago in range(24):
        hour = now - hours_ago * HOUR
        trade = 1 + abs(hours_ago - 9) % 12
        for product, demand in ((42, 4), (7, 2), (19, 1)):
            waited = chance.randint(demand * trade // 2 + 1, demand * trade)
            checkouts = Tally(hour, PRODUCTS, waited, 0, waited * 0.12, 0.4, f"product:{product}")
            if hours_ago == STOCKTAKE_HOURS_AGO and checkouts.name == STOCKTAKE["name"]:
                checkouts.add(Tally(hour, PRODUCTS, 0, 16, 160, 10))
            yield checkouts
        yield Tally(hour, "shop.images.resize", trade, 0, trade * 2.1, 3.5, "image-resize")
    yield Tally(now - 9 * HOUR, SUPPLIERS, turned_away=3, name=IMPORT["name"])
