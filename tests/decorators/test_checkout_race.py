"""Two web servers, one PostgreSQL whose commits take 150 ms, and a double click on "Buy"."""

import contextlib
import http.client
import socket
import subprocess
import sys

import pytest
from django.db import connection

from ..app.models import Account, Order
from ..support.children import program_environment
from ..support.postgres import create_tables, default_database, postgres
from ..support.servers import RedisServer, cache_settings
from ..support.waiting import wait_until

RACES = 10

SERVERS = {
    "gunicorn": "--no-control-socket --bind fd://{fd} django.core.wsgi:get_wsgi_application()",
    "uvicorn": "--lifespan off --fd {fd} --factory django.core.asgi:get_asgi_application",
}

SLOW_COMMIT = """
CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_sleep(0.15); RETURN NULL; END';
CREATE CONSTRAINT TRIGGER slow_commit AFTER INSERT ON app_order
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION dawdle();
"""


@pytest.fixture(scope="module")
def database(django_db_blocker):
    with postgres() as entry, django_db_blocker.unblock():
        create_tables(entry, Account, Order)
        with default_database(entry):
            connection.cursor().execute(SLOW_COMMIT)
            yield entry


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module", params=SERVERS)
def ports(request, database, redis):
    """Two servers, so that the racing requests are certain to be in different processes."""
    environment = program_environment(
        CACHES=cache_settings(redis.url),
        REDISLOCK={},
        DATABASES={"default": {**database, "ATOMIC_REQUESTS": True}},
        ROOT_URLCONF="tests.app.checkout",
    )
    with serve(request.param, environment) as one, serve(request.param, environment) as two:
        for port in (one, two):
            assert status(send(port, "/warm-up")) == 404
        yield one, two


@contextlib.contextmanager
def serve(program, environment):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, fd = listener.getsockname()[1], listener.fileno()
        command = [sys.executable, "-m", program, *SERVERS[program].format(fd=fd).split()]
        process = subprocess.Popen(command, env=environment, pass_fds=[fd])
    try:
        yield port
    finally:
        process.terminate()
        process.wait()


def send(port, path):
    client = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    client.request("GET", path)
    return client


def status(client):
    with contextlib.closing(client):
        return client.getresponse().status


def race(ports, view):
    """Returns the number of orders that one double click made."""
    account = Account.objects.create()
    clients = [send(port, f"/{view}/{account.pk}") for port in ports]
    assert {status(client) for client in clients} <= {200, 201}
    return account.order_set.count()


def a_commit_is_under_way():
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'")
        return cursor.fetchone()


@pytest.mark.slow
@pytest.mark.parametrize("view", ["sync", "async"])
def test_no_race_makes_a_duplicate(ports, redis, view):
    assert [race(ports, view) for _ in range(RACES)] == [1] * RACES
    assert redis.client.keys("lock:checkout:*") == []


def test_the_race_is_real_when_the_lock_ends_before_the_commit(ports):
    assert any(race(ports, "early-release") == 2 for _ in range(RACES))


@pytest.mark.parametrize("view", ["sync", "async"])
def test_a_client_that_leaves_during_the_commit_and_retries_makes_no_duplicate(ports, redis, view):
    for _ in range(3):
        account = Account.objects.create()
        impatient = send(ports[0], f"/{view}/{account.pk}")
        wait_until(lambda orders=account.order_set: a_commit_is_under_way() or orders.exists())
        impatient.close()
        assert status(send(ports[1], f"/{view}/{account.pk}")) == 200
        assert account.order_set.count() == 1
    assert redis.client.keys("lock:checkout:*") == []
