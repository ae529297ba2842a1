import pytest
from django.db import transaction

from django_redislock import distributed_lock

from ..app.models import Account
from ..support.databases import database, in_another_thread  # noqa: F401


@pytest.fixture
def autocommit_off(database):  # noqa: F811
    transaction.set_autocommit(False)
    yield
    transaction.rollback()
    transaction.set_autocommit(True)


@pytest.fixture
def two_servers(settings):
    """The alias "twin" grants the same locks again, as a Redis that has lost its data does."""
    fake = {"BACKEND": "django_redislock.testing.FakeBackend"}
    settings.REDISLOCK = {"default": fake, "twin": fake}


@pytest.fixture
def overtake(database, threads):  # noqa: F811
    """Another holder comes, writes and goes, and Redis tells nobody."""

    def later_holder(name):
        with distributed_lock(name, fenced=True, using="twin"):
            Account.objects.create(balance=100)

    return lambda name="a": in_another_thread(threads, database, lambda: later_holder(name))
