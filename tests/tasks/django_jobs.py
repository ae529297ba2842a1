"""Tasks of django.tasks, or of its backport."""

import asyncio
import functools

import django
import pytest
from django.db import connection, transaction

from django_redislock import current_lease, distributed_lock, resume
from django_redislock.leases.scope import open_scopes
from django_redislock.tasks import unique
from django_redislock.testing import lose_lease

from ..support.board import work
from ..support.locks import SHORT_TTL
from .bodies import fails_when_told, record

PACKAGE = "django.tasks" if django.VERSION >= (6, 0) else "django_tasks"
tasks = pytest.importorskip(PACKAGE)
DummyBackend = pytest.importorskip(f"{PACKAGE}.backends.dummy").DummyBackend


class CannotDefer(DummyBackend):
    supports_defer = False


@tasks.task
@unique("{name}", delay=1, wait=0)
def gathers(name):
    return work(name)


@tasks.task(takes_context=True)
@unique("reindex:{pk}", wait=0)
def reindex(context, pk):
    return current_lease().name


@tasks.task
@unique("reindex:{pk}", wait=0)
async def areindex(pk):
    await asyncio.sleep(0)
    return current_lease().name


@tasks.task
@distributed_lock(lambda tenant: f"export:{tenant}", on_busy="retry")
def export(tenant):
    return current_lease().name


@tasks.task
@distributed_lock("export:{tenant}", on_busy="retry")
async def aexport(tenant):
    return current_lease().name


@tasks.task
@distributed_lock("export:{tenant}", limit=2, on_busy="retry", wait=0)
def exports(tenant):
    return work(tenant)


@tasks.task
@unique("{row[id]}", delay=1, max_delay=3)
def settles(row):
    return record(row)


@tasks.task
@fails_when_told
@unique("{row[id]}", ttl=SHORT_TTL)
def records(row):
    return record(row)


@tasks.task
@unique("{name}", wait=0)
def divides(name, by):
    return 6 // by


@tasks.task
@distributed_lock("{name}", on_busy="retry", wait=0)
def divides_too(name, by):
    return 6 // by


@tasks.task
def resumes(token):
    with resume(token) as lease:
        return lease.name


@tasks.task
@distributed_lock("slot", on_busy="retry")
@unique("rebuild", expires=1)
def loses_both():
    for scope in list(open_scopes()):
        lose_lease(scope.lease)


def cuts_off_the_database(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        connection.close()
        connection.settings_dict["NAME"] += "/gone"
        return function(*args, **kwargs)

    return wrapper


@tasks.task
@cuts_off_the_database
@transaction.atomic
@unique("{name}")
def is_cut_off(name):
    pass
