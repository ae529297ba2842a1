"""Callers that also run on the previous release, so they import only what that has."""

import pytest
from django.db import connections

from django_redislock import LockBusy, distributed_lock
from django_redislock.backends import get_backend

from ..support.waiting import wait_until


def time_out():
    with pytest.raises(LockBusy):
        distributed_lock("order:{pk}", wait=0.01)(lambda pk: None)(7)
    wait_until(get_backend().history.flush)


def time_out_twice_and_read(parent, databases):
    connections.settings.update(databases)
    time_out()
    parent.send("stored")
    parent.recv()
    time_out()
    return [(tally.key, tally.turned_away) for tally in get_backend().history.tallies(3600)]
