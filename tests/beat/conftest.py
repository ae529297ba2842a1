import pytest
from celery import Celery

from django_redislock.beat import ledger

from . import clocks
from .simulation import World


@pytest.fixture(params=["file", "database"])
def kind(request):
    return request.param


@pytest.fixture
def simulation(kind, tmp_path, monkeypatch, transactional_db):
    """A `World` on whichever Redis the test sets up."""
    # No look in the background, so that the test decides who sees Redis when.
    monkeypatch.setattr(ledger, "LOOK_EVERY", 3600)
    monkeypatch.setattr(ledger, "GRACE", 0.01)
    world = World(kind, tmp_path)
    clocks.install(world.now, monkeypatch.setattr)
    yield world
    world.close()
    Celery(broker="memory://", fixups=[]).set_current()


@pytest.fixture
def world(server, simulation):
    return simulation
