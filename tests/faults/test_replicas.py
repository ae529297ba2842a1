"""Replicas under the default settings: waiting for them, and their promotion."""

import pytest

from django_redislock import distributed_lock
from django_redislock.backends.redis import scripts

from ..support.deployments import await_replicas
from ..support.jobs import GO_ON, STALL, start_holder, start_newcomer
from ..support.locks import SHORT_TTL, calls, counted_processes, is_free, leftovers
from ..support.servers import free_port
from ..support.waiting import wait_until


@pytest.fixture
def attach(server, start_redis):
    def attach(**options):
        replica = start_redis(**options)
        server.client.config_set("repl-diskless-sync-delay", 0)
        replica.client.config_set("repl-diskless-sync-delay", 0)
        replica.client.replicaof("127.0.0.1", server.port)
        await_replicas(server, 1)
        return replica

    return attach


@pytest.mark.slow
def test_without_a_replica_no_wait_is_sent(server, lock):
    with lock(ttl=SHORT_TTL):
        renewed = calls(server.client, "pexpireat")
        wait_until(lambda: calls(server.client, "pexpireat") > renewed + 3, pause=0.05)
    assert calls(server.client, "wait") == 0


@pytest.mark.parametrize("later", [False, True], ids=["from the start", "attached later"])
def test_a_grant_waits_for_the_replica(server, attach, later):
    if later:
        assert is_free()
    replica = attach()
    server.client.config_resetstat()
    wait_until(lambda: is_free() and calls(server.client, "wait"), 3 if later else 0)
    with distributed_lock("a"):
        assert replica.client.exists("lock:a")
    assert leftovers(server.client) == []


def test_a_replica_that_is_still_loading_its_copy_stops_no_grant(server, start_redis):
    server.client.mset({f"cached:{n}": n for n in range(600)})
    server.client.config_set("repl-diskless-sync-delay", 0)
    replica = start_redis("key-load-delay 100000")  # a minute in all
    replica.client.replicaof("127.0.0.1", server.port)
    wait_until(lambda: server.client.info("replication").get("slave0", {}).get("state") == "online")
    assert is_free()


def test_grants_go_on_when_the_replica_has_gone(server, attach):
    replica = attach()
    with distributed_lock("held"):
        replica.kill()
        wait_until(lambda: not server.client.info("replication")["connected_slaves"])
        assert is_free()
        server.client.config_resetstat()
        assert is_free()
        assert calls(server.client, "wait") == 0


def test_wait_is_in_the_same_write_as_the_script(proxy, attach):
    attach()
    assert is_free()
    with distributed_lock("b"):  # or an ask that overtakes its subscription would be repeated
        proxy.writes = []
        assert is_free()
        [acquire] = [data for data in proxy.writes if scripts.ACQUIRE.sha in data]
        [unlock] = [data for data in proxy.writes if scripts.UNLOCK.sha in data]
    assert b"\r\nWAIT\r\n" in acquire
    assert b"\r\nWAIT\r\n" not in unlock


@pytest.mark.slow
def test_the_subscription_follows_a_failover_behind_one_address(proxy, server, attach, spawn):
    new = attach()
    holder = start_holder(spawn, "a", {"ttl": 9})
    new.grown_up().client.replicaof("NO", "ONE")
    proxy.target_port = new.port
    server.client.replicaof("127.0.0.1", new.port)  # it lives on, and keeps its connections
    newcomer = start_newcomer(spawn)
    assert newcomer.ask("a") == "busy"
    wait_until(lambda: calls(new.client, "pexpireat") > 1)  # the holder has renewed here
    assert isinstance(newcomer.ask("other"), int)

    holder.ask(STALL)  # so that only its subscription can speak for it
    new.client.flushall()
    new.client.config_resetstat()
    newcomer.send("a")
    wait_until(lambda: newcomer.has_sent() or calls(new.client, "evalsha") > 8)
    holder.send(GO_ON)
    assert newcomer.recv() == "busy"
    assert holder.ask() == "released"
    assert server.client.pubsub_channels() == []


@pytest.mark.slow
def test_a_release_that_a_failover_lost_stands_though_its_process_is_idle(
    proxy, server, attach, spawn
):
    new, newcomer = attach(), start_newcomer(spawn)
    with distributed_lock("a", ttl=600):
        new.client.replicaof("NO", "ONE")
    wait_until(lambda: counted_processes(server.client) == 0)
    proxy.target_port = new.port
    server.kill()
    wait_until(lambda: new.client.pubsub_channels("*:idle"))
    assert new.client.exists("lock:a")
    assert isinstance(newcomer.ask("a"), int)


@pytest.mark.slow
def test_a_key_that_was_evicted_before_a_promotion_is_put_back(proxy, server, attach, spawn):
    new = attach()
    holder, newcomer = start_holder(spawn), start_newcomer(spawn)
    holder.ask(STALL)
    server.client.config_set("maxmemory-policy", "volatile-lru")
    server.client.config_set("maxmemory", 1)
    wait_until(lambda: not server.client.exists("lock:a") and not new.client.exists("lock:a"))
    assert server.client.info("stats")["evicted_keys"] == 1
    assert new.client.info("stats")["evicted_keys"] == 0
    new.client.replicaof("NO", "ONE")
    proxy.target_port = new.port
    server.kill()
    newcomer.send("a")
    wait_until(lambda: calls(new.client, "eval"))
    holder.send(GO_ON)
    assert newcomer.recv() == "busy"
    assert holder.ask() == "released"


@pytest.mark.slow
def test_a_replica_that_is_younger_than_a_lease_keeps_it_when_promoted(
    proxy, server, attach, spawn
):
    """A server that has restarted drops the tickets that were last renewed before it started."""
    holder = start_holder(spawn, "a", {"ttl": 600})
    renewed = server.client.time()[0]
    wait_until(lambda: server.client.time()[0] > renewed + 1)  # uptimes are in whole seconds
    new = attach(port=free_port())  # not one that was started ahead
    # To vouch for its lock, it needs a heartbeat from after the replica's start.
    # The second one shows that it has had the reply to the first.
    for _ in range(2):
        last = server.client.hget("lock:", "touched")
        wait_until(lambda last=last: server.client.hget("lock:", "touched") != last)
    assert new.client.exists("lock:a")
    holder.ask(STALL)
    new.client.replicaof("NO", "ONE")
    proxy.target_port = new.port
    server.kill()
    assert start_newcomer(spawn).ask("a") == "busy"
    holder.send(GO_ON)
    assert holder.ask() == "released"
