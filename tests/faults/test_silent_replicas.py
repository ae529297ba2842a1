"""Under "auto", locks go on without a replica, for as long as a look-up finds the same primary."""

import asyncio
import time

import pytest

from django_redislock import LockUnavailable, distributed_lock
from django_redislock.backends import get_backend
from django_redislock.cluster import ClusterConnectionFactory

from ..backends.redis.hosts.support import doctor
from ..support.deployments import Cluster, SentinelSet, await_replicas
from ..support.jobs import STALL, start_holder, start_newcomer
from ..support.locks import calls, is_free
from ..support.proxy import Proxy
from ..support.servers import free_port
from ..support.waiting import wait_until

PLACEHOLDER = (
    b"# Replication\r\nrole:master\r\nconnected_slaves:1\r\n"
    b"slave0:ip=0.0.0.0,port=0,state=online,offset=0,lag=0\r\nmaster_repl_offset:0\r\n"
)


@pytest.fixture
def replica(server, start_redis, cleanup):
    """It is attached to `server` through a proxy, its `link`."""
    replica = start_redis()
    replica.link = cleanup.enter_context(Proxy(server.port))
    server.client.config_set("repl-diskless-sync-delay", 0)
    replica.client.replicaof("127.0.0.1", replica.link.port)
    await_replicas(server, 1)
    return replica


async def take_in_a_task():
    async with distributed_lock("b", wait=0):
        pass


@pytest.mark.slow
def test_locks_go_on_and_no_holder_is_lost(server, replica):
    with distributed_lock("a", ttl=4) as lease:
        replica.freeze()
        asyncio.run(take_in_a_task())
        server.client.config_resetstat()
        for _ in range(20):
            assert is_free("b")
        assert calls(server.client, "wait") == 0
        lease.check()


@pytest.mark.slow
def test_a_replica_that_comes_back_is_waited_for_again(server, replica):
    with distributed_lock("a", ttl=4) as lease:
        replica.freeze()
        wait_until(lambda: server.client.info("replication")["slave0"]["lag"] > 4, pause=0.1)
        lease.check()
        status, findings = doctor()
        assert (status, list(findings)) == (0, ["replicas"])
        assert "0 online, 1 silent" in findings["replicas"]
    replica.thaw()
    server.client.config_resetstat()
    wait_until(lambda: is_free() and calls(server.client, "wait") > 2, pause=0.05)
    with distributed_lock("b"):
        assert replica.client.exists("lock:b")


@pytest.mark.slow
@pytest.mark.parametrize("listed", [True, False], ids=["silent", "gone"])
def test_a_holder_follows_an_address_that_has_moved_to_the_promoted_replica(
    proxy, server, replica, spawn, listed
):
    """The old primary lives on, and the holder's connections to it stay open."""
    newcomer = start_newcomer(spawn)
    assert is_free()
    if listed:
        replica.link.stall()
        wait_until(lambda: server.client.info("replication")["slave0"]["lag"] > 1, pause=0.1)
    replica.client.replicaof("NO", "ONE")
    with distributed_lock("a"):
        assert server.client.info("replication")["connected_slaves"] == listed
        proxy.target_port = replica.port
        assert newcomer.ask("a") == "busy"


@pytest.mark.slow
def test_without_a_look_up_nothing_is_granted(proxy, server, replica):
    wait_until(lambda: is_free() and calls(server.client, "wait") > 10, pause=0.03)
    replica.link.stall()
    proxy.target_port = free_port()  # open connections work, and new ones are closed
    with pytest.raises(LockUnavailable, match=r"look-up.*REPLICAS"):
        distributed_lock("a", wait=0).acquire()
    proxy.target_port = server.port
    distributed_lock("a").acquire().release()


@pytest.mark.slow
@pytest.mark.parametrize(("listed", "rule"), [(3, "-sentinel|myid"), (1, "+@all")])
def test_it_takes_a_majority_of_sentinels(start_redis, use_redis, listed, rule):
    sentinels = SentinelSet(start_redis, replicas=1, sentinels=3)
    for sentinel in sentinels.sentinels:
        sentinel.client.execute_command("ACL", "SETUSER", "default", rule)
    del sentinels.options["SENTINELS"][listed:]
    use_redis(sentinels.url, **sentinels.options)
    assert is_free()
    sentinels.servers[1].freeze()
    sentinels.sentinels[1].kill()
    assert is_free()
    sentinels.sentinels[2].freeze()
    time.sleep(0.25)  # until the last look-up is no longer fresh
    with pytest.raises(LockUnavailable, match=r"look-up.*REPLICAS"):
        distributed_lock("a", wait=0).acquire()
    sentinels.sentinels[2].thaw()
    distributed_lock("a", wait=30).acquire().release()


@pytest.mark.slow
def test_on_a_cluster_it_takes_a_majority_of_primaries(start_redis, use_redis):
    cluster = Cluster(start_redis)
    for node in cluster.nodes:
        node.client.config_set("cluster-node-timeout", 600_000)
    ClusterConnectionFactory._clients.clear()
    use_redis(cluster.urls, **cluster.options)
    with distributed_lock("a", wait=30):
        primary, _ = cluster.find("a")
    first, second = (node for node in cluster.primaries() if node is not primary)
    cluster.nodes[cluster.nodes.index(primary) + 3].freeze()
    first.kill()
    assert is_free()
    second.kill()
    assert get_backend().server_of(get_backend().shard_of("a")).look_up() is None


@pytest.mark.slow
def test_a_holder_is_told_of_a_flush_that_the_next_primary_missed(
    proxy, server, replica, use_redis, spawn
):
    use_redis(proxy.url, {"TTL": 1})  # for so long is a silent process waited for
    replica.grown_up()
    holder, newcomer = start_holder(spawn, "a", {"ttl": 600}), start_newcomer(spawn)
    wait_until(lambda: replica.client.exists("lock:a"))
    holder.ask(STALL)
    replica.link.stall()
    server.client.flushall()
    assert newcomer.ask("a") > holder.grant["fence"]
    replica.client.replicaof("NO", "ONE")
    proxy.target_port = replica.port
    server.kill()
    assert replica.client.exists("lock:a")
    assert holder.ask() == "lost"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "config"),
    [("freeze", {"TTL": 30}), ("kill", {"TTL": 4}), ("freeze", {"TTL": 1, "REPLICAS": 1})],
    ids=["within TTL", "refusing connections", "with a number"],
)
def test_a_holder_keeps_its_lock_through_a_slow_failover(
    start_redis, use_redis, spawn, fault, config
):
    sentinels = SentinelSet(start_redis)
    sentinels.sentinel.client.sentinel_set("main", "down-after-milliseconds", 5000)
    use_redis(sentinels.url, config, **sentinels.options)
    old = sentinels.primary().grown_up()
    holder = start_holder(spawn, "a", {"ttl": 600, "wait": 30})
    await_replicas(old, 2)
    getattr(old, fault)()
    wait_until(lambda: sentinels.primary() is not old, pause=0.1)
    await_replicas(sentinels.primary(), 1)
    assert holder.ask() == "released"


def test_a_placeholder_is_no_replica(proxy, server):
    proxy.answer((b"INFO", b"replication"), PLACEHOLDER)
    assert is_free()
    server.client.config_resetstat()
    assert is_free()
    assert calls(server.client, "wait") == 0
    assert server.client.info("stats")["total_connections_received"] == 0


def test_a_replica_behind_a_placeholder_is_waited_for(proxy, server, replica, monkeypatch):
    # It is found by its first acknowledgement, which a new replica on a busy machine sends late.
    monkeypatch.setattr("django_redislock.redis_client.replicas._PLACEHOLDER_WAIT", 1)
    server.client.set("in step", 1)
    wait_until(lambda: replica.client.exists("in step"))
    proxy.answer((b"INFO", b"replication"), PLACEHOLDER)
    assert is_free()
    server.client.config_resetstat()
    with distributed_lock("a"):
        assert replica.client.exists("lock:a")
    assert calls(server.client, "wait") > 0


@pytest.mark.slow
def test_with_a_number_the_error_about_a_placeholder_names_the_setting(proxy, use_redis):
    proxy.answer((b"INFO", b"replication"), PLACEHOLDER)
    proxy.answer((b"INFO",), PLACEHOLDER)
    use_redis(proxy.url, {"REPLICAS": 1})
    status, findings = doctor()
    assert status == 1
    assert "INFO hides them, 0 answered WAIT, and REPLICAS is 1" in findings["replicas"]
    assert "that REPLICAS asks for" in findings["lock"]
