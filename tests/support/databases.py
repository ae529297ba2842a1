"""Each kind of database, as this thread's default one or as the place for the locks."""

import contextlib
import functools
import secrets
import tempfile

import pytest
from django.db import connections
from django.db.utils import ConnectionHandler

from django_redislock.conf import DATABASE_BACKEND
from django_redislock.models import EpochRow, EventRow, Fence, LockRow, TallyRow, WaiterRow

from ..app.models import Account, Order
from .mariadb import mariadb
from .postgres import create_tables, default_database, pgbouncer, postgres


@contextlib.contextmanager
def sqlite():
    with tempfile.TemporaryDirectory(prefix="redislock-") as folder:  # for other processes to open
        options = {"timeout": 30, "init_command": "PRAGMA synchronous=OFF"}
        yield {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{folder}/db", "OPTIONS": options}


LOCK_TABLES = (LockRow, WaiterRow, EpochRow, EventRow, TallyRow)
KINDS = {"sqlite": sqlite, "postgresql": postgres, "mariadb": mariadb}


@contextlib.contextmanager
def with_tables(kind):
    with KINDS[kind]() as entry:
        create_tables(entry, Account, Order, Fence, *LOCK_TABLES)
        yield entry


@functools.cache
def shared(kind, config):
    """The entry of a server that lasts for the whole test run."""
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    if kind == "pgbouncer":
        return stack.enter_context(pgbouncer(shared("postgresql", config)))
    return stack.enter_context(with_tables(kind))


@pytest.fixture(params=KINDS)
def database(request, django_db_blocker):
    with django_db_blocker.unblock():
        entry = shared(request.param, request.config)
        with default_database(entry):
            for model in (Order, Account, Fence):
                model.objects.all().delete()
            yield entry


def only_on(*kinds):
    return pytest.mark.parametrize("database", kinds, indirect=True)


def in_another_thread(threads, database, function):
    def run():
        with default_database(database):
            return function()

    return threads.submit(run)


def stores(*kinds, quick=("sqlite",)):
    """As parameters. "pgbouncer" is among them only where it is named."""
    return [
        pytest.param(kind, marks=[] if kind in quick else [pytest.mark.slow])
        for kind in kinds or KINDS
    ]


def database_settings(entry, **options):
    """Settings that put the locks on that database, as the alias "locks", also in a child."""
    return {
        "LOCK_DATABASE": ConnectionHandler({"default": dict(entry)}).settings["default"],
        "REDISLOCK": {"default": {"BACKEND": DATABASE_BACKEND, "DATABASE": "locks", **options}},
    }


@pytest.fixture
def use_database(request, settings, monkeypatch, django_db_blocker):
    """Put the locks on a database: an entry, or the shared one of a kind. Returns its entry."""
    prefix = f"{secrets.token_hex(4)}:"
    # To pytest-django, an alias that it has not set up is one that the test may not use.
    monkeypatch.setattr("django_redislock.backends.database.store.is_off_limits", lambda _: False)

    def use(entry, **options):
        if isinstance(entry, str):
            with django_db_blocker.unblock():
                entry = shared(entry, request.config)
        for name, value in database_settings(entry, **{"KEY_PREFIX": prefix, **options}).items():
            setattr(settings, name, value)
        monkeypatch.setitem(connections.settings, "locks", settings.LOCK_DATABASE)
        return entry

    return use
