"""A lock that is left inside a transaction acts as if it had enclosed it, hooks and all."""

import subprocess
import sys
import threading
import time

import pytest
from django.core.cache import cache
from django.db import transaction

from django_redislock import LockBusy, LockLost, distributed_lock, get_lock, signals
from django_redislock.testing import lose_lease

from ..app.models import Account
from ..support.children import program_environment
from ..support.databases import database, only_on  # noqa: F401
from ..support.locks import SHORT_TTL, calls
from ..support.postgres import default_database
from ..support.waiting import wait_until
from ..support.web import taken


def add_through_the_cache(parent, database, times):  # noqa: F811
    def invalidate():
        time.sleep(0.002)  # as on a busy machine
        cache.delete("balance")

    with default_database(database):
        parent.send("ready")
        parent.recv()
        for _ in range(times):
            with transaction.atomic(), distributed_lock("a", wait=60):
                balance = cache.get_or_set("balance", lambda: Account.objects.get().balance)
                Account.objects.update(balance=balance + 1)
                transaction.on_commit(invalidate)


@pytest.mark.slow
@only_on("sqlite")
def test_the_next_holder_reads_no_stale_cache(database, server, spawn):  # noqa: F811
    Account.objects.create()
    children = [spawn(add_through_the_cache, database, 25) for _ in range(4)]
    for child in children:
        child.recv()
    for child in children:
        child.send()
    for child in children:
        child.recv()
    assert Account.objects.get().balance == 100


WITH_CACHALOT = """
from concurrent.futures import ThreadPoolExecutor
import django
django.setup()
from django.db import connection, transaction
from django_redislock import distributed_lock, signals
from tests.app.models import Account

def read_elsewhere(**details):
    print(ThreadPoolExecutor().submit(lambda: Account.objects.get().balance).result())

with connection.schema_editor() as editor:
    editor.create_model(Account)
Account.objects.create(balance=1)
read_elsewhere()
signals.lock_released.connect(read_elsewhere)
with transaction.atomic(), distributed_lock("a"):
    Account.objects.update(balance=2)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "apps", [("django_redislock", "cachalot"), ("cachalot", "django_redislock")]
)
def test_django_cachalot_invalidates_before_the_release(tmp_path, apps):
    environment = program_environment(
        INSTALLED_APPS=["tests.app", *apps],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{tmp_path}/db"}},
    )
    output = subprocess.check_output([sys.executable, "-c", WITH_CACHALOT], env=environment)
    assert output.split() == [b"1", b"2"]


@pytest.mark.usefixtures("redislock")
@pytest.mark.django_db(transaction=True)
class TestInAHook:
    @pytest.mark.parametrize("in_a_transaction", [False, True])
    def test_the_lock_can_be_taken_again(self, lock, in_a_transaction):
        seen = []
        again = lock(wait=0)(lambda: seen.append("again"))
        with transaction.atomic(), lock() as lease:
            transaction.on_commit(transaction.atomic(again) if in_a_transaction else again)
            transaction.on_commit(lambda: seen.append(taken()))
        assert (seen, taken()) == (["again", list(lease.names)], [])

    @pytest.mark.parametrize("mode", [{"shared": True}, {"limit": 2}])
    def test_it_can_be_taken_in_a_stronger_mode(self, mode):
        seen = []
        write = distributed_lock("a", wait=0)(lambda: seen.append((get_lock("a").mode, taken())))
        with transaction.atomic(), distributed_lock("a", **mode), distributed_lock("b"):
            transaction.on_commit(write)
        assert (seen, taken()) == ([("exclusive", ["a", "b"])], [])

    def test_a_lease_that_is_taken_there_outlives_the_transaction(self):
        leases = []
        with transaction.atomic(), distributed_lock("a"):
            transaction.on_commit(lambda: leases.append(distributed_lock("a", wait=0).acquire()))
        assert taken() == ["a"]
        leases[0].release()
        assert taken() == []

    def test_a_lost_lease_cannot_write(self):
        with pytest.raises(LockLost), transaction.atomic(), distributed_lock("a") as lease:
            transaction.on_commit(lambda: lose_lease(lease))
            transaction.on_commit(Account.objects.create)
        assert not Account.objects.exists()
        Account.objects.create()

    def test_an_error_leaves_the_min_hold_of_what_has_committed(self):
        with pytest.raises(ZeroDivisionError), transaction.atomic():
            with distributed_lock("a", min_hold=5):
                transaction.on_commit(lambda: 1 / 0)
        assert get_lock("a").resting

    def test_the_release_is_signalled_afterwards(self, cleanup):
        events = []

        def released(**details):
            events.append("released")

        signals.lock_released.connect(released)
        cleanup.callback(signals.lock_released.disconnect, released)
        with transaction.atomic(), distributed_lock("a"):
            transaction.on_commit(lambda: events.append("hook"))
        assert events == ["hook", "released"]


def run_when_told(parent, options):
    job = distributed_lock("a", **options)(lambda: "ran")
    job()
    parent.send("ready")
    parent.recv()
    try:
        return job()
    except LockBusy:
        return "busy"


@pytest.mark.django_db(transaction=True)
class TestATaskThatAHookSends:
    @pytest.mark.parametrize("options", [{"wait": 0}, {"on_busy": "skip"}])
    def test_it_gets_the_lock(self, server, spawn, options):
        worker = spawn(run_when_told, options)
        worker.recv()

        def send_and_linger():
            server.client.config_resetstat()
            worker.send()
            wait_until(lambda: worker.has_sent() or calls(server.client, "evalsha") > 3)

        with transaction.atomic(), distributed_lock("a"):
            transaction.on_commit(send_and_linger)
        assert worker.recv() == "ran"

    def test_it_gets_its_place_in_a_full_semaphore(self, server, threads):
        semaphore, tries = distributed_lock("a", limit=2), []

        def send_and_linger():
            server.client.config_resetstat()
            tries.append(threads.submit(semaphore.try_acquire))
            wait_until(lambda: tries[0].done() or calls(server.client, "evalsha") > 6)

        with semaphore.acquire():
            with transaction.atomic(), threads.submit(semaphore.acquire).result():
                assert threads.submit(semaphore.try_acquire).result() is None
                transaction.on_commit(send_and_linger)
            tries[0].result().release()

    def test_it_does_not_wait_for_a_transaction_that_is_still_open(self, server, threads):
        with transaction.atomic():
            with distributed_lock("a"):
                transaction.on_commit(print)
            assert not get_lock("a").holders[0].finishing
            assert threads.submit(distributed_lock("a").try_acquire).result() is None

    def test_it_gives_up_on_a_hook_that_hangs(self, redislock, threads, monkeypatch):
        monkeypatch.setattr("django_redislock.leases.busy.LONGEST_HOOKS", 0.05)
        gave_up = threading.Event()

        def task():
            if not distributed_lock("a").try_acquire():
                gave_up.set()

        with transaction.atomic(), distributed_lock("a"):
            transaction.on_commit(lambda: threads.submit(task).result())
        assert gave_up.is_set()


@pytest.mark.slow
@pytest.mark.django_db(transaction=True)
def test_a_transactions_locks_are_released_together_when_redis_freezes(server, cleanup):
    cleanup.callback(server.thaw)
    with transaction.atomic():
        for name in "abc":
            with distributed_lock(name):
                Account.objects.create()
        # Before the commit, and after the last request that a lock makes for it.
        server.freeze()
    assert Account.objects.count() == 3
    server.thaw()
    wait_until(lambda: taken() == [])


def take_it_again_in_a_hook(parent):
    def new_work():
        with distributed_lock("a"):
            parent.send("at work")
            parent.recv()
        parent.send("only hooks are left")
        parent.recv()
        with distributed_lock("a"):
            parent.send("at work")
            parent.recv()

    with transaction.atomic(), distributed_lock("a", ttl=SHORT_TTL):
        transaction.on_commit(new_work)


@pytest.mark.slow
def test_a_hook_that_takes_the_lock_again_is_at_work(server, spawn):
    def is_finishing():
        return get_lock("a").holders[0].finishing

    holder = spawn(take_it_again_in_a_hook)
    assert (holder.recv(), is_finishing()) == ("at work", False)
    assert (holder.ask(), is_finishing()) == ("only hooks are left", True)
    assert (holder.ask(), is_finishing()) == ("at work", False)
    holder.kill()
    wait_until(lambda: not (lock := get_lock("a")) or lock.holders[0].alive is False)
    assert distributed_lock("a", on_busy="skip")(lambda: "ran")() == "ran"
