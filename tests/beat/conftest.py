import secrets
import time

import pytest
from celery import Celery
from django.apps import apps

from django_redislock.beat import ledger
from django_redislock.beat.records import to_microseconds

from ..support.databases import shared
from ..support.postgres import create_tables, default_database
from . import clocks
from .programs import Site
from .simulation import OURS, World


@pytest.fixture(params=["file", "database"])
def kind(request):
    return request.param


@pytest.fixture
def simulation(kind, tmp_path, monkeypatch, transactional_db):
    """A `World` on whichever Redis the test sets up."""
    # No poll in the background, so that the test decides who sees Redis when.
    monkeypatch.setattr(ledger, "POLL_EVERY", 3600)
    monkeypatch.setattr(ledger, "GRACE", 0.01)
    world = World(kind, tmp_path)
    clocks.install(world.now, monkeypatch.setattr)
    update = ledger.Ledger.update
    monkeypatch.setattr(  # the server's clock is the world's too
        ledger.Ledger,
        "update",
        lambda *args: update(*args) and to_microseconds(world.at(world.time)),
    )
    yield world
    world.close()
    Celery(broker="memory://", fixups=[]).set_current()


@pytest.fixture
def world(server, simulation, vendor, request):
    if vendor:
        request.getfixturevalue("database")
    yield simulation
    simulation.stop_beats()  # while their database is still there


@pytest.fixture
def postgresql(pytestconfig, django_db_blocker):
    with django_db_blocker.unblock():
        return shared("postgresql", pytestconfig)


@pytest.fixture
def mariadb(pytestconfig, django_db_blocker):
    with django_db_blocker.unblock():
        entry = shared("mariadb", pytestconfig)
    return {**entry, "OPTIONS": {"init_command": "SET sql_mode = 'TRADITIONAL'"}}


@pytest.fixture
def vendor():
    """The fixture that gives a database server. Parametrize it to use one."""
    return None


@pytest.fixture
def empty_database(vendor, request, tmp_path, django_db_blocker):
    """An entry for DATABASES that real beats can share."""
    if vendor:
        entry, name = request.getfixturevalue(vendor), f"beat_{secrets.token_hex(4)}"
        with django_db_blocker.unblock(), default_database(entry) as connection:
            connection.cursor().execute(f"CREATE DATABASE {name}")
        return {**entry, "NAME": name}
    options = {
        "timeout": 120,
        "transaction_mode": "IMMEDIATE",
        "init_command": "PRAGMA synchronous=OFF",
    }
    return {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": str(tmp_path / "db"),
        "OPTIONS": options,
    }


@pytest.fixture
def database(empty_database, django_db_blocker):
    """It has django-celery-beat's tables, and is this thread's default database."""
    with django_db_blocker.unblock():
        create_tables(empty_database, *apps.get_app_config("django_celery_beat").get_models())
        with default_database(empty_database):
            yield empty_database


@pytest.fixture
def site(request, kind, server, start_redis, tmp_path, cleanup):
    """For real beats."""
    site = Site(start_redis(), tmp_path, cleanup)
    site.settings.update(CELERY_BEAT_SCHEDULER=OURS[kind], ORIGIN=time.time())
    if kind == "database":
        site.settings.update(DATABASES={"default": request.getfixturevalue("database")})
    return site
