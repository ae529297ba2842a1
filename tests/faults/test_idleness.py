"""Leaving the roll call and joining it again, with real threads and several servers."""

import random
import time

import pytest

from django_redislock import distributed_lock
from django_redislock.backends.redis import listener, presence
from django_redislock.cluster import ClusterConnectionFactory

from ..support.deployments import Cluster, SentinelSet
from ..support.locks import counted_processes, is_free
from ..support.waiting import wait_until
from .test_forks import output_of
from .test_roll_call import hold_when_told


@pytest.fixture(params=["cluster", "sentinel", "shards"])
def primaries(request, start_redis, use_redis):
    if request.param == "cluster":
        cluster = Cluster(start_redis)
        ClusterConnectionFactory._clients.clear()
        use_redis(cluster.urls, **cluster.options)
        return cluster.primaries()
    if request.param == "sentinel":
        sentinels = SentinelSet(start_redis)
        use_redis(sentinels.url, **sentinels.options)
        return [sentinels.primary()]
    servers = [start_redis(), start_redis()]
    use_redis([one.url for one in servers], CLIENT_CLASS="django_redis.client.ShardClient")
    return servers


@pytest.mark.slow
def test_a_frozen_process_is_waited_for_only_while_it_holds_a_lock(primaries, spawn, threads):
    def channels(pattern):
        return [name for one in primaries for name in one.client.pubsub_channels(pattern)]

    def flush():
        for primary in primaries:
            primary.client.flushall()

    def is_awaited():
        return any(
            b"pid %d" % holder.pid in (one.client.hget(registry, "awaited") or b"")
            for one in primaries
            for registry in one.client.scan_iter("lock:*", _type="hash")
        )

    holder = spawn(hold_when_told)
    holder.ask("take")
    holder.ask("free")
    wait_until(lambda: not channels("*:all"))
    holder.freeze()
    flush()
    assert is_free()  # a roll call that waited would end this in an error
    holder.thaw()

    holder.ask("take")
    holder.freeze()
    flush()
    contender = threads.submit(is_free)
    wait_until(lambda: contender.done() or is_awaited())
    holder.thaw()
    assert contender.result() is False
    assert holder.ask("free") == "released"


def test_a_caller_that_comes_just_as_its_process_leaves_is_counted(server, monkeypatch, threads):
    monkeypatch.setattr(presence, "LINGER_FOR", 0)
    monkeypatch.setattr(listener, "LOOK_EVERY", 0.001)

    def take_turns(seed):
        chance = random.Random(seed)
        for _ in range(100):
            time.sleep(chance.random() * 0.006)
            with distributed_lock(f"name:{seed}"):
                assert counted_processes(server.client) == 1

    list(threads.map(take_turns, range(2)))
    assert server.client.info("commandstats")["cmdstat_unsubscribe"]["calls"] > 2


GEVENT_PROGRAM = """
from gevent import monkey; monkey.patch_all()
import django, gevent
django.setup()
from django_redis import get_redis_connection
from django_redislock import distributed_lock

def counted():
    return get_redis_connection().pubsub_numsub("lock:0:all")[0][1]

for _ in range(2):
    while counted():
        gevent.sleep(0.01)
    with distributed_lock("a"):
        print(counted())
"""


@pytest.mark.versions
@pytest.mark.slow
def test_a_greenlet_joins_again(server):
    assert output_of(GEVENT_PROGRAM) == ["1", "1"]
