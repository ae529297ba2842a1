"""A holder reads what the last one wrote, though the project's routers read from a replica."""

import contextlib

import pytest
from asgiref.sync import async_to_sync
from django.db import connections, router, transaction
from django.db.utils import ConnectionHandler

from django_redislock import distributed_lock, resume

from ..app.models import Account, Order
from ..support.databases import only_on, with_tables
from ..support.postgres import Standby

lock = distributed_lock("a")


class Router:
    """Orders are read from a warehouse. Everything else is read from the replica."""

    def db_for_read(self, model, **hints):
        return "warehouse" if model is Order else "replica"

    def db_for_write(self, model, **hints):
        return "default"


@pytest.fixture
def route_between(settings, monkeypatch, cleanup):
    def forget(alias):
        with contextlib.suppress(AttributeError):
            connections[alias].close()
            del connections[alias]

    def route_between(router=Router, **entries):
        for alias, entry in entries.items():
            [entry] = ConnectionHandler({"default": dict(entry)}).settings.values()
            monkeypatch.setitem(connections.settings, alias, entry)
            if alias != "default":
                cleanup.callback(forget, alias)
        settings.DATABASE_ROUTERS = [router()]

    return route_between


@pytest.mark.slow
@only_on("postgresql")
def test_on_a_standby_that_lags_and_beside_a_warehouse(database, server, route_between, threads):
    shipped = []

    @distributed_lock("webhook:{event}")
    def handle_event(event):
        if not Account.objects.filter(fence=event).exists():
            shipped.append(event)
            Account.objects.create(fence=event)

    @distributed_lock("counter", fenced=True, wait=60)
    def add_one():
        account = Account.objects.get(pk=counter.pk)
        account.balance += 1
        account.save()

    def caller():
        try:
            handle_event(7)
            for _ in range(20):
                add_one()
        finally:
            connections.close_all()

    counter = Account.objects.create()
    Order.objects.create(account=counter)
    with Standby(database, apply_delay=3600) as standby, with_tables("sqlite") as warehouse:
        route_between(default=database, replica=standby.entry, warehouse=warehouse)
        for done in [threads.submit(caller) for _ in range(2)]:
            done.result()

        assert (shipped, Account.objects.using("default").get(pk=counter.pk).balance) == ([7], 40)
        assert Account.objects.get().balance == 0, "the standby lags"
        with lock:
            assert not Order.objects.exists(), "the warehouse has none"
            assert Account.objects.using("replica").get().balance == 0


def entry(name, engine="sqlite3", **more):
    return {"ENGINE": f"django.db.backends.{engine}", "NAME": name, **more}


def read_from(model=Account):
    return model.objects.all().db


@pytest.mark.usefixtures("redislock")
@pytest.mark.parametrize(
    ("default", "replica", "expected"),
    [
        (entry("shop"), entry("shop"), "default"),
        (entry("shop"), entry("copy", TEST={"MIRROR": "default"}), "default"),
        (entry("shop"), entry("reports"), "replica"),
        (entry("shop"), entry("shop", "postgresql"), "replica"),
        (entry(":memory:"), entry(":memory:"), "replica"),
    ],
)
def test_only_a_copy_is_passed_over(route_between, default, replica, expected):
    route_between(default=default, replica=replica)
    assert (lock(read_from)(), read_from()) == (expected, "replica")


@pytest.mark.usefixtures("redislock")
@pytest.mark.django_db(transaction=True)
class TestWhoReadsFromThePrimary:
    @pytest.fixture(autouse=True)
    def _replica(self, route_between, settings):
        route_between(replica=entry("copy", TEST={"MIRROR": "default"}))
        yield
        settings.DATABASE_ROUTERS = []

    @pytest.mark.parametrize(
        ("options", "expected"),
        [
            ({}, "default"),
            ({"shared": True}, "default"),
            ({"limit": 2}, "replica"),
            ({"replica_reads": True}, "replica"),
        ],
    )
    def test_by_its_options_in_each_way_to_hold_it(self, options, expected):
        chosen = distributed_lock("a", **options)

        async def in_async_code():
            return read_from()

        def in_a_step():
            yield read_from()

        seen = [chosen(read_from)(), async_to_sync(chosen(in_async_code))(), *chosen(in_a_step)()]
        lease = chosen.acquire()
        seen.append(read_from())
        with resume(lease.hand_over(within=60)):
            seen.append(read_from())
        with transaction.atomic():
            with chosen:
                transaction.on_commit(lambda: seen.append(read_from()))
            seen.append(read_from())
        assert (seen, read_from()) == ([expected] * 7, "replica")

    def test_an_inner_lock_does_not_relax_an_outer_one(self):
        with lock, distributed_lock("b", replica_reads=True):
            assert read_from() == "default"

    def test_not_another_thread(self, threads):
        with lock:
            assert threads.submit(read_from).result() == "replica"

    def test_not_a_model_that_is_never_written(self, route_between):
        class ReadOnly(Router):
            def db_for_write(self, model, **hints):
                raise PermissionError

        route_between(ReadOnly)
        assert lock(read_from)() == "replica"


@pytest.mark.usefixtures("redislock")
def test_a_project_without_routers_gets_none():
    with lock:
        assert router.routers == []
