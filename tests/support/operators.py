"""Fixtures for the tests of what operators see: listings, the command and the admin."""

import contextlib

import pytest

from django_redislock import distributed_lock, signals

from . import jobs
from .deployments import Cluster, SentinelSet
from .operations import CLUSTER, SENTINEL, let_go
from .servers import RedisServer


@pytest.fixture(scope="session")
def start_for_the_session():
    with contextlib.ExitStack() as stack:
        yield lambda *config, **options: stack.enter_context(RedisServer(*config, **options))


@pytest.fixture(scope="session")
def sentinel(start_for_the_session):
    return SentinelSet(start_for_the_session)


@pytest.fixture(scope="session")
def cluster(start_for_the_session):
    return Cluster(start_for_the_session)


@pytest.fixture(params=["single", SENTINEL, CLUSTER])
def deployment(request, use_redis):
    """Run the test on each way of deploying Redis. Gives its primaries, which are empty."""
    if request.param == "single":
        return [request.getfixturevalue("server")]
    servers = request.getfixturevalue(request.param)
    if request.param == "sentinel":
        location, primaries = servers.url, [servers.primary()]
    else:
        location, primaries = servers.urls, servers.primaries()
    use_redis(location, **servers.options)
    for primary in primaries:
        primary.client.flushall()
    return primaries


@pytest.fixture
def take(cleanup):
    """Hold a lock in this process, at most until the test ends."""

    def take(name, **options):
        lease = distributed_lock(name, **options).acquire()
        cleanup.callback(let_go, lease)
        return lease

    return take


@pytest.fixture
def holder(spawn):
    """Start a process, and return once it holds the lock."""

    def holder(name, **options):
        child = spawn(jobs.hold, name, options)
        child.id = child.recv()["id"]
        return child

    return holder


@pytest.fixture
def forced(cleanup):
    """What `lock_force_released` has sent."""
    sent = []

    def receive(sender, signal, **details):
        sent.append(details)

    signals.lock_force_released.connect(receive)
    cleanup.callback(signals.lock_force_released.disconnect, receive)
    return sent
