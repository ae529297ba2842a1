"""How real beats and the tasks of real workers report, on lists in a Redis of the test's."""

import functools
import json
import os
import time

import redis
from django.conf import settings

from .waiting import wait_until

_connect = functools.cache(redis.Redis.from_url)


def board():
    return _connect(getattr(settings, "BOARD_URL", None) or settings.CELERY_BROKER_URL)


def report(event, /, **details):
    board().rpush(event, json.dumps({"at": time.monotonic(), "pid": os.getpid(), **details}))


def await_go(name):
    """Not BLPOP, which redis-py's default socket timeout would end before the test says go."""
    wait_until(lambda: board().lpop(f"go {name}"), 60, pause=0.01)


def work(name, **details):
    """Stay in the body until the test lets one run go."""
    report(f"began {name}", **details)
    await_go(name)
    report(f"ended {name}")
    return name
