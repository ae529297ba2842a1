"""What other processes run, also those of release 0.3."""

import time

import pymysql
from django.conf import settings
from django.db import connections

from django_redislock import LockBusy, distributed_lock


def obey(parent):
    pymysql.install_as_MySQLdb()
    connections.settings["locks"] = settings.LOCK_DATABASE
    leases = {}
    while True:
        order, name, options = parent.recv()
        try:
            if order == "take":
                leases[name] = distributed_lock(name, wait=60, **options).acquire()
            elif order == "try":
                with distributed_lock(name, wait=0, **options):
                    pass
            elif order == "release":
                leases.pop(name).release()
            else:
                count(name, **options)
        except LockBusy:
            parent.send(False)
        else:
            parent.send(True)


def take_turns(parent):
    connections.settings["locks"] = settings.LOCK_DATABASE
    while not parent.poll():
        with distributed_lock("a", wait=60):
            time.sleep(0.05)


def count(name, path):
    for _ in range(50):
        with distributed_lock(name, wait=60):
            total = int(path.read_text())
            time.sleep(0.001)
            path.write_text(str(total + 1))


def renew_now(lease):
    from django_redislock.core.ports import BLOCKING, run_blocking
    from django_redislock.leases.lease import state_of

    run_blocking(state_of(lease).renew(BLOCKING))
    lease.check()
