"""The fence's own SQL doesn't fail a transaction, whatever the holder does to its session."""

import subprocess
import sys
import threading

import pytest
from django.db import OperationalError, connection, connections, transaction

from django_redislock import (
    LockBusy,
    LockLost,
    LockMisconfigured,
    distributed_lock,
    list_locks,
    resume,
)
from django_redislock.models import Fence
from django_redislock.testing import fake_locks

from ..app.models import Account
from ..support.children import program_environment
from ..support.databases import in_another_thread, only_on
from ..support.logs import own_records
from ..support.postgres import default_database
from .fences import balances, drop_connection, refused
from .race import block

pytestmark = pytest.mark.usefixtures("two_servers")

lock = distributed_lock("a", fenced=True)
READ_ONLY = "SET TRANSACTION READ ONLY"


def run(*statements):
    with connection.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)


@only_on("postgresql")
@pytest.mark.parametrize("options", [{}, {"min_hold": 60}])
@pytest.mark.parametrize("lock_is_inside", [False, True])
@pytest.mark.parametrize(
    "setting",
    [{"isolation_level": 4}, {"options": "-c default_transaction_isolation=serializable"}],
    ids=["by Django", "by the server"],
)
def test_serializable_holders_of_different_locks_do_not_conflict(
    database, threads, caplog, setting, lock_is_inside, options
):
    run("VACUUM ANALYZE django_redislock_fence")  # so the planner knows that the table is tiny
    together = threading.Barrier(4, timeout=30)

    def work(worker):
        for turn in range(5):
            own = distributed_lock(f"{worker}:{turn}", fenced=True, **options)
            with block(lock_is_inside), own, block(not lock_is_inside):
                Account.objects.create()
                together.wait()

    entry = {**database, "OPTIONS": setting}
    for done in [in_another_thread(threads, entry, lambda n=n: work(n)) for n in range(4)]:
        done.result()
    assert (len(balances()), Fence.objects.exclude(holder="").count()) == (20, 0)
    assert own_records(caplog) == []


@only_on("postgresql")
@pytest.mark.parametrize("autocommit", [False, True])
def test_the_holders_transaction_keeps_its_isolation_level(database, autocommit):
    with default_database({**database, "OPTIONS": {"isolation_level": 4}}):
        transaction.set_autocommit(autocommit)
        with block(autocommit), lock, connection.cursor() as cursor:
            cursor.execute("SHOW transaction_isolation")
            assert cursor.fetchone() == ("serializable",)
        transaction.commit()
        assert not Fence.objects.exists()


@only_on("postgresql")
def test_a_serializable_transaction_gets_no_predicate_lock_from_us(database):
    run("VACUUM ANALYZE django_redislock_fence")
    with transaction.atomic(), connection.cursor() as cursor:
        run("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
        with pytest.raises(KeyError), transaction.atomic(), distributed_lock("b", fenced=True):
            raise KeyError
        with lock:
            run("SELECT 1", READ_ONLY)  # which passes the fence early
        cursor.execute(
            "SELECT relation::regclass::text FROM pg_locks "
            "WHERE mode = 'SIReadLock' AND pid = pg_backend_pid()"
        )
        assert cursor.fetchall() == []


@only_on("postgresql", "mariadb")
class TestReadOnly:
    @pytest.fixture(autouse=True)
    def leaves_nothing_behind(self, database, caplog):
        yield
        assert (Fence.objects.count(), caplog.get_records("call")) == (0, [])

    def test_a_transaction_inside_the_lock(self):
        with lock:
            with transaction.atomic():
                run(READ_ONLY)
                assert balances() == []
            Account.objects.create()
        assert balances() == [0]

    def test_a_transaction_around_the_lock(self):
        with transaction.atomic():
            run(READ_ONLY)
            with lock:
                assert balances() == []

    def test_a_session(self):
        prefix = "CHARACTERISTICS AS " * (connection.vendor == "postgresql")
        run(f"SET SESSION {prefix}TRANSACTION READ ONLY")
        with lock, transaction.atomic():
            assert balances() == []


@only_on("postgresql")
class TestTurningReadOnly:
    def test_after_the_lock_was_taken_in_the_transaction(self, database):
        with transaction.atomic(), lock:
            run(READ_ONLY)
        assert not Fence.objects.exists()

    def test_with_an_isolation_level_that_must_come_before_any_query(self, database):
        with lock as lease, transaction.atomic():
            run("SET LOCAL lock_timeout = 1000", f"{READ_ONLY}, ISOLATION LEVEL SERIALIZABLE")
            run("SET TRANSACTION DEFERRABLE")
        assert not lease.lost

    @pytest.mark.parametrize("statement", [READ_ONLY, "SET LOCAL transaction_read_only = on"])
    def test_earlier_writes_commit(self, database, statement):
        with lock, transaction.atomic():
            Account.objects.create()
            run(statement, statement)
        assert balances() == [0]

    @pytest.mark.parametrize("released", [False, True])
    def test_earlier_writes_are_fenced_even_if_they_look_like_reads(
        self, database, overtake, released
    ):
        run(
            "CREATE FUNCTION pg_temp.add() RETURNS void LANGUAGE sql "
            "AS 'INSERT INTO app_account (balance) VALUES (1)'"
        )
        with pytest.raises(LockLost), lock as lease:
            overtake().result()
            with refused(), transaction.atomic():
                run("SELECT pg_temp.add()")
                if released:
                    lease.release()
                run(READ_ONLY)
            lease.check()
        assert balances() == [100]

    def test_a_write_after_a_read_only_savepoint_is_fenced(self, database, overtake):
        with pytest.raises(LockLost), lock:
            overtake().result()
            with refused(), transaction.atomic():
                with transaction.atomic():
                    run(READ_ONLY)
                Account.objects.create()
        assert balances() == [100]

    def test_a_remembered_min_hold_still_counts(self, database):
        with distributed_lock("a", fenced=True, min_hold=600):
            pass
        with fake_locks(WAIT=0), transaction.atomic():
            run(READ_ONLY)
            with pytest.raises(LockBusy), lock:
                pass


@only_on("postgresql")
class TestSearchPath:
    @pytest.fixture(params=["no table", "a table of its own"])
    def visit_tenant(self, request, database):
        run('CREATE SCHEMA "100% Tenant"')
        if request.param != "no table":
            run('CREATE TABLE "100% Tenant".django_redislock_fence (LIKE django_redislock_fence '
                "INCLUDING ALL)")  # fmt: skip
        yield lambda: run('SET search_path = "100% Tenant"')
        run('DROP SCHEMA "100% Tenant" CASCADE')

    @pytest.mark.parametrize("atomic", [False, True])
    @pytest.mark.parametrize("before", [False, True])
    def test_the_holder_may_change_it(self, visit_tenant, caplog, atomic, before):
        if before:
            visit_tenant()
        with lock, block(atomic):
            visit_tenant()
            run("INSERT INTO public.app_account (balance) VALUES (1)")
        run("RESET search_path")
        assert (balances(), Fence.objects.count(), own_records(caplog)) == ([1], 0, [])

    def test_it_is_still_fenced(self, visit_tenant, overtake):
        with refused(), lock:
            overtake().result()
            visit_tenant()
            run("INSERT INTO public.app_account (balance) VALUES (1)")
        run("RESET search_path")
        assert balances() == [100]


TENANTS = """
import django
django.setup()
from django.contrib.auth.models import Group
from django.core.management import call_command
from django.db import connection, transaction
from django_tenants.utils import tenant_context
from django_redislock import distributed_lock
from django_redislock.models import Fence
from tests.orm.tenants.models import Tenant

call_command("migrate_schemas", "--shared", verbosity=0)
with connection.schema_editor() as editor:
    editor.create_model(Tenant)
with distributed_lock("sign-up", fenced=True):
    tenant = Tenant(schema_name="acme")
    tenant.save(verbosity=0)
    with tenant_context(tenant), transaction.atomic():
        Group.objects.create(name="staff")
with tenant_context(tenant):
    print(Group.objects.count(), Fence.objects.count(), end=" ")
print(Fence.objects.count())
"""


@pytest.mark.slow
@only_on("postgresql")
@pytest.mark.parametrize("for_each_tenant", [[], ["django_redislock"]])
def test_a_holder_makes_and_visits_a_tenant(database, cleanup, for_each_tenant):
    run("CREATE DATABASE tenants")
    cleanup.callback(run, "DROP DATABASE tenants")
    own = ["django.contrib.contenttypes", "django.contrib.auth"]
    shared = ["django_tenants", "tests.orm.tenants", "django_redislock"]
    entry = {**database, "ENGINE": "django_tenants.postgresql_backend", "NAME": "tenants"}
    environment = program_environment(
        DATABASES={"default": entry},
        DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
        INSTALLED_APPS=shared + own,
        SHARED_APPS=shared + own,
        TENANT_APPS=own + for_each_tenant,
        TENANT_MODEL="tenants.Tenant",
        TENANT_DOMAIN_MODEL="tenants.Domain",
    )
    output = subprocess.check_output([sys.executable, "-c", TENANTS], env=environment, text=True)
    assert output.split()[-3:] == ["1", "0", "0"]


@only_on("postgresql")
def test_a_token_outlives_a_connection_that_the_server_has_dropped(database, threads):
    token = lock.acquire().hand_over(within=60)
    drop_connection(database, threads)
    with pytest.raises(OperationalError):
        resume(token)
    connection.close()
    with resume(token):
        Account.objects.create(balance=1)
    assert (balances(), Fence.objects.count(), list_locks()) == ([1], 0, [])


def test_a_hook_may_close_the_connection_and_go_on_writing(database):
    with transaction.atomic(), lock:
        transaction.on_commit(connection.close)
        transaction.on_commit(lambda: Account.objects.create(balance=len(list_locks())))
    assert (balances(), Fence.objects.count(), list_locks()) == ([1], 0, [])


@only_on("postgresql")
@pytest.mark.parametrize("lock_is_inside", [False, True])
def test_statements_that_the_server_binds_and_prepares(database, caplog, lock_is_inside):
    options = {"server_side_binding": True, "prepare_threshold": 0}
    with default_database({**database, "OPTIONS": options}):
        for name, more in [("a", {}), ("a", {"min_hold": 60}), ("b", {})]:
            with block(lock_is_inside), distributed_lock(name, fenced=True, **more):
                Account.objects.create()
        assert connection.connection.prepare_threshold == 0
        assert (len(balances()), Fence.objects.count(), own_records(caplog)) == (3, 1, [])


@only_on("sqlite")
def test_a_database_that_has_no_fence_is_refused(database, monkeypatch):
    monkeypatch.setattr(connections["default"], "vendor", "oracle")
    with pytest.raises(LockMisconfigured, match="only on PostgreSQL, SQLite and MariaDB"), lock:
        pytest.fail("the body ran")
    assert list_locks() == []
