"""The database refuses a write from a holder who has been overtaken."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, transaction
from django.db.models import F

from django_redislock import InvalidLock, LockLost, distributed_lock
from django_redislock.db import fenced_update
from django_redislock.testing import lose_lease

from ..app.models import Account
from ..support.databases import only_on
from ..support.locks import SHORT_TTL
from ..support.postgres import default_database
from ..support.waiting import wait_until


def stored():
    return list(Account.objects.order_by("pk").values_list("balance", "fence"))


def test_it_writes_the_values_and_the_fence_as_often_as_the_holder_likes(database):
    Account.objects.bulk_create([Account(), Account(fence=1)])
    with distributed_lock("a") as lease:
        assert fenced_update(Account.objects.all(), "fence", balance=5) == 2
        assert fenced_update(Account.objects.all(), "fence", balance=F("balance") + 1) == 2
    assert stored() == [(6, lease.fence)] * 2


def test_no_matching_row_is_no_loss(database):
    with distributed_lock("a"):
        assert fenced_update(Account.objects.filter(balance=7), "fence", balance=5) == 0


def test_a_write_may_change_the_column_that_it_filters_on(database):
    Account.objects.create()
    with distributed_lock("a") as lease:
        assert fenced_update(Account.objects.filter(balance=0), "fence", balance=5) == 1
    assert stored() == [(5, lease.fence)]


def test_one_overtaken_row_stops_the_write_to_all(database):
    with distributed_lock("a") as lease:
        Account.objects.bulk_create([Account(), Account(fence=lease.fence + 1)])
        with pytest.raises(LockLost, match="later holder") as caught:
            fenced_update(Account.objects.all(), "fence", balance=5)
    assert caught.value.name == "a"
    assert stored() == [(0, None), (0, lease.fence + 1)]


def test_a_claim_without_values_shuts_out_earlier_holders(database):
    Account.objects.create()
    with pytest.raises(LockLost, match="later holder"), distributed_lock("a", on_lost="log"):
        lose_lease()
        with ThreadPoolExecutor(1) as thread:
            fence = thread.submit(write_as_next_holder, database).result()
        fenced_update(Account.objects.all(), "fence", balance=5)
    assert stored() == [(0, fence)]


def write_as_next_holder(database, **values):
    with default_database(database), distributed_lock("a", wait=30) as lease:
        fenced_update(Account.objects.all(), "fence", **values)
    return lease.fence


def write_when_told(parent, database, condition):
    with default_database(database):
        try:
            with distributed_lock("a", ttl=SHORT_TTL, on_lost="log"):  # past the write guard
                parent.send("holding")
                parent.recv()
                fenced_update(Account.objects.filter(**condition), "fence", balance=-1)
        except LockLost as error:
            return str(error)


@pytest.mark.slow
def test_a_holder_paused_past_its_lease_cannot_write(database, server, spawn):
    Account.objects.create()
    paused = spawn(write_when_told, database, {})
    assert paused.recv() == "holding"
    paused.freeze()
    fence = write_as_next_holder(database, balance=100)
    paused.send()
    paused.thaw()
    assert "a later holder has written" in paused.recv()
    assert stored() == [(100, fence)]


@only_on("postgresql")
@pytest.mark.parametrize("condition", [{"balance__gte": 0}, {"order__isnull": False}])
def test_a_later_write_that_is_still_uncommitted_wins(database, server, spawn, condition):
    Account.objects.create().order_set.create()
    paused = spawn(write_when_told, database, condition)
    assert paused.recv() == "holding"
    paused.freeze()
    with transaction.atomic(), distributed_lock("a", wait=30) as lease:
        fenced_update(Account.objects.all(), "fence", balance=100)
        paused.send()
        paused.thaw()
        wait_until(someone_waits_for_a_row)
    assert "a later holder has written" in paused.recv()
    assert stored() == [(100, lease.fence)]


def someone_waits_for_a_row():
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1 FROM pg_locks WHERE NOT granted")
        return cursor.fetchone()


def test_it_needs_a_scope():
    with pytest.raises(InvalidLock, match="only inside a distributed_lock scope"):
        fenced_update(Account.objects.all(), "fence", balance=5)


@pytest.mark.parametrize(
    ("field", "values", "message"),
    [("balance", {}, "must be a BigIntegerField"), ("fence", {"fence": 1}, "Leave it out")],
)
def test_an_unsuitable_field_is_refused(field, values, message):
    with distributed_lock("a"), pytest.raises(InvalidLock, match=message):
        fenced_update(Account.objects.all(), field, **values)


def test_inside_two_locks_it_asks_which(database, threads):
    Account.objects.create()
    with distributed_lock("a", on_lost="log") as outer:
        lose_lease()
        fence = threads.submit(write_as_next_holder, database, balance=100).result()
        with distributed_lock("b") as inner:
            assert inner.fence > fence
            with pytest.raises(InvalidLock, match="several locks"):
                fenced_update(Account.objects.all(), "fence", balance=5)
            with pytest.raises(LockLost, match="later holder"):
                fenced_update(Account.objects.all(), "fence", lease=outer, balance=5)
    assert stored() == [(100, fence)]


def test_a_reentered_lock_is_one_lock_and_a_given_lease_needs_no_scope(database):
    Account.objects.create()
    with distributed_lock("a"), distributed_lock("a"):
        assert fenced_update(Account.objects.all(), "fence") == 1
    lease = distributed_lock("a").acquire()
    fenced_update(Account.objects.all(), "fence", lease=lease, balance=5)
    lease.release()
    assert stored() == [(5, lease.fence)]
    with pytest.raises(InvalidLock, match="lease must be a Lease"):
        fenced_update(Account.objects.all(), "fence", lease="a")
