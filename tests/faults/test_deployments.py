"""Each kind of Redis deployment, on real servers."""

import asyncio
import contextlib
import itertools
import time

import pytest
from django.core.cache import cache

from django_redislock import (
    LockBusy,
    LockLost,
    LockUnavailable,
    distributed_lock,
    force_release,
    get_lock,
    list_locks,
)
from django_redislock.backends import get_backend
from django_redislock.cluster import ClusterConnectionFactory

from ..support.contention import Contention, assert_one_at_a_time
from ..support.deployments import (
    FAST_SYNC,
    Cluster,
    SentinelSet,
    await_replicas,
    start_replica,
    start_with_tls,
)
from ..support.jobs import GO_ON, STALL, hold, stall, start_holder
from ..support.locks import MODES, SHORT_TTL, is_free, leftovers, wait_until_held_for, waiters
from ..support.waiting import wait_until


@pytest.fixture
def exercise(spawn, threads):
    """Exclusion, listing, a flush and a hand-over, in each mode. Then async callers."""

    async def in_tasks():
        async def turn():
            async with distributed_lock("a"):
                pass

        await asyncio.gather(*(turn() for _ in range(20)))

    def exercise(flush=cache.clear):
        contention = Contention(spawn, *[{"key": "contended"}] * 2)
        for mode in MODES.values():
            with distributed_lock(**mode) as lease:
                assert [info.holders[0].alive for info in list_locks("a")] == [True]
                flush()
                assert not is_free()
                waiting = threads.submit(distributed_lock("a").acquire)
                wait_until(waiters)
            assert waiting.result().fence > lease.fence
            waiting.result().release()
        asyncio.run(in_tasks())
        assert_one_at_a_time(*contention.finish())
        assert list_locks() == []

    return exercise


@pytest.mark.versions
@pytest.mark.slow
def test_tls(start_redis, use_redis, tmp_path, exercise):
    _, port, cert = start_with_tls(start_redis, tmp_path)
    use_redis(f"rediss://127.0.0.1:{port}/0", CONNECTION_POOL_KWARGS={"ssl_ca_certs": str(cert)})
    exercise()


@pytest.mark.slow
def test_unix_socket(start_redis, use_redis, exercise):
    server = start_redis("unixsocket redis.sock")
    use_redis(f"unix://{server.folder}/redis.sock?db=2")
    exercise()


@pytest.mark.slow
def test_acl_password(start_redis, use_redis, exercise):
    server = start_redis("user app on >s3cret ~lock:* resetchannels &lock:* +@all -@dangerous")
    use_redis(f"redis://app@127.0.0.1:{server.port}/0", PASSWORD="s3cret")
    exercise(server.client.flushall)
    use_redis(f"redis://app:hunter2@127.0.0.1:{server.port}/0")
    with pytest.raises(LockUnavailable, match="password") as caught:
        is_free()
    assert "hunter2" not in str(caught.value)


@pytest.mark.slow
def test_a_primary_with_read_replicas(start_redis, use_redis, exercise):
    primary = start_redis(FAST_SYNC)
    use_redis([primary.url, start_replica(start_redis, primary).url])
    exercise()


@pytest.mark.slow
def test_djangos_own_redis_cache(server, settings, exercise):
    backend = "django.core.cache.backends.redis.RedisCache"
    settings.CACHES = {"default": {"BACKEND": backend, "LOCATION": server.url}}
    exercise()


@pytest.mark.slow
def test_shard_client(start_redis, use_redis, exercise):
    servers = [start_redis(), start_redis()]
    use_redis([server.url for server in servers], CLIENT_CLASS="django_redis.client.ShardClient")
    exercise()
    with distributed_lock([f"name:{n}" for n in range(40)]):
        assert len(list_locks()) == 40
        assert all(leftovers(server.client) for server in servers)


@pytest.mark.slow
def test_a_fence_of_several_names_is_exceeded_on_every_shard(start_redis, use_redis):
    servers = [start_redis(), start_redis()]
    use_redis([server.url for server in servers], CLIENT_CLASS="django_redis.client.ShardClient")
    names = [f"name:{n}" for n in range(40)]
    distributed_lock(names).acquire().release()
    servers[0].client.hincrby("lock:", "fence", 10**9)  # as if its clock ran ahead
    with distributed_lock(names) as together:
        pass
    for name in names:
        with distributed_lock(name) as alone:
            assert alone.fence > together.fence


@pytest.mark.slow
def test_a_hung_shard_costs_the_others_nothing(start_redis, use_redis):
    hung, healthy = servers = [start_redis(), start_redis()]
    use_redis([server.url for server in servers], CLIENT_CLASS="django_redis.client.ShardClient")
    leases = [distributed_lock(f"name:{n}", ttl=SHORT_TTL).acquire() for n in range(40)]
    spared = {lease for lease in leases if healthy.client.exists(f"lock:{lease.name}")}
    hung.freeze()
    wait_until_held_for(2 * SHORT_TTL, next(iter(spared)).name)
    assert {lease for lease in leases if not lease.lost} == spared


class TestReplicas:
    @pytest.fixture
    def servers(self, start_redis, use_redis):
        primary = start_redis(FAST_SYNC)
        replica = start_replica(start_redis, primary)
        await_replicas(primary, 1)
        use_redis(primary.url, lock={"REPLICAS": 1})
        return primary, replica

    @pytest.mark.slow
    def test_a_grant_is_on_the_replica_or_undone(self, servers, lock):
        primary, replica = servers
        with lock():
            assert replica.client.exists("lock:a")
        replica.freeze()
        with pytest.raises(LockUnavailable, match="0 of the 1 replicas"), lock():
            pytest.fail("the body ran")
        assert leftovers(primary.client) == []

    @pytest.mark.slow
    def test_a_handed_over_lock_is_acknowledged_too(self, servers, threads):
        primary, replica = servers
        with distributed_lock("a"):
            waiting = threads.submit(distributed_lock("a", wait=SHORT_TTL).acquire)
            wait_until(waiters)
            replica.freeze()
        assert isinstance(waiting.exception(), LockUnavailable)
        assert leftovers(primary.client) == []

    def test_an_unacknowledged_renewal_does_not_count(self, servers):
        with pytest.raises(LockLost), distributed_lock("a", ttl=1) as lease:
            servers[1].freeze()
            wait_until(lambda: lease.lost, 5)


def ride_out(failover, spawn):
    """A holder keeps its lock across a failover, and then a waiter is served."""
    with distributed_lock("a", ttl=30) as lease:
        waiter = spawn(hold, "a", {"wait": 90})
        wait_until(waiters)
        failover()
        wait_until(renewed_just_now, 40)
        assert wait_until(free_or_busy, 40) == "busy"
        assert not waiter.has_sent()
    assert waiter.recv()["fence"] > lease.fence


def free_or_busy():
    """Neither is known until a replica has followed the new primary, if REPLICAS asks for one."""
    with contextlib.suppress(LockUnavailable):
        return "free" if is_free() else "busy"


def renewed_just_now():
    try:
        holder = get_lock("a").holders[0]
    except LockUnavailable:
        return False
    return holder.alive and holder.renewed_ago < 1


def grab_names(parent):
    """Every 20 ms has a name, which all try to take. Returns those that it got, and still has."""
    leases = {}
    parent.send("started")
    while not parent.poll(0.005):
        if (name := f"name:{int(time.monotonic() * 50)}") not in leases:
            with contextlib.suppress(LockBusy, LockUnavailable):
                leases[name] = distributed_lock(name, wait=0).acquire()
    parent.recv()
    parent.send([name for name, lease in leases.items() if not lease.lost])
    parent.recv()
    return [name for name, lease in leases.items() if lease.lost]


class TestSentinel:
    @pytest.fixture
    def sentinels(self, start_redis, use_redis):
        sentinels = SentinelSet(start_redis)
        use_redis(sentinels.url, lock={"REPLICAS": 1}, **sentinels.options)
        return sentinels

    @pytest.mark.versions
    @pytest.mark.slow
    def test_every_mode(self, sentinels, exercise):
        exercise()

    @pytest.mark.slow
    @pytest.mark.parametrize("fault", ["kill", "freeze", "switch"])
    def test_holders_and_waiters_ride_out_a_failover(self, sentinels, spawn, fault):
        def failover():
            old = sentinels.primary()
            await_replicas(old, 2)
            if fault == "switch":
                sentinels.sentinel.client.execute_command("SENTINEL", "FAILOVER", "main")
            else:
                getattr(old, fault)()
            wait_until(lambda: sentinels.primary() is not old, 40)
            wait_until(lambda: sentinels.primary().client.pubsub_channels("lock:*"), 40)

        ride_out(failover, spawn)

    @pytest.mark.slow
    def test_a_planned_failover_gives_no_name_to_two(self, sentinels, use_redis, spawn):
        use_redis(sentinels.url, **sentinels.options)
        old = sentinels.primary()
        contention = Contention(spawn, *[{"key": "busy"}] * 3)
        grabbers = []
        for _ in range(3):
            grabbers.append(spawn(grab_names))
            grabbers[-1].recv()
            time.sleep(0.3)  # so that they learn of the new primary at different times
        sentinels.sentinel.client.execute_command("SENTINEL", "FAILOVER", "main")
        wait_until(lambda: sentinels.primary() is not old, 40)
        new = sentinels.primary().client
        wait_until(lambda: len(new.client_list("pubsub")) == 6)
        goal = len(new.keys("lock:name:*")) + 50
        wait_until(lambda: len(new.keys("lock:name:*")) > goal, pause=0.05)

        names = [name for grabber in grabbers for name in grabber.ask()]
        assert len(names) == len(set(names)) > 50
        turns = assert_one_at_a_time(*contention.finish())
        assert max(later[0] - turn[1] for turn, later in itertools.pairwise(turns)) < 6
        assert [grabber.ask() for grabber in grabbers] == [[], [], []]


def take_after_idleness_and_stall(parent, on_loop):
    lock = distributed_lock("a")
    lock.acquire().release()
    parent.send("idle")
    parent.recv()
    with asyncio.run(lock.aacquire()) if on_loop else lock.acquire():
        stall(parent)
        parent.recv(), parent.recv()
    return "released"


class TestCluster:
    @pytest.fixture
    def cluster(self, start_redis, use_redis):
        cluster = Cluster(start_redis)
        ClusterConnectionFactory._clients.clear()
        use_redis(cluster.urls, **cluster.options)
        return cluster

    @pytest.mark.versions
    @pytest.mark.slow
    def test_every_mode_and_any_name(self, cluster, exercise, settings):
        cache.set("x", 1)
        assert cache.get("x") == 1
        exercise()

        settings.REDISLOCK = {"default": {"KEY_PREFIX": "lock:{}*"}}
        names = ["}", "{}", "{a}b", "}{", "a\nb", "é", *(f"name:{n}" for n in range(40))]
        with pytest.raises(LockLost), distributed_lock(names) as lease:
            assert {info.name for info in list_locks()} == set(names)
            assert all(node.client.keys("lock:*name:*") for node in cluster.primaries())
            assert force_release("}")
            wait_until(lambda: lease.lost)

    @pytest.mark.slow
    def test_resharding(self, cluster, spawn):
        contention = Contention(spawn, *[{"key": "a"}] * 3)
        with distributed_lock("idle"):
            for name in ("a", "idle") * 4:
                source, slot = wait_until(lambda: cluster.find(name))  # noqa: B023
                target = next(node for node in cluster.primaries() if node is not source)
                cluster.move_slot(slot, source, target)
                assert not is_free("idle")
        assert_one_at_a_time(*contention.finish())
        assert list_locks() == []

    @pytest.mark.slow
    @pytest.mark.parametrize("look", ["locked", "get_lock", "force_release"])
    def test_an_operator_costs_no_holder_a_key_that_was_evicted_before_it_moved(
        self, cluster, spawn, look
    ):
        holder = start_holder(spawn)
        holder.ask(STALL)
        source, slot = cluster.find("a")
        target = next(node for node in cluster.primaries() if node is not source)
        source.client.config_set("maxmemory-policy", "volatile-lru")
        source.client.config_set("maxmemory", 1)
        wait_until(lambda: not cluster.find("a"))
        source.client.config_set("maxmemory", 0)
        cluster.move_slot(slot, source, target)
        if look == "force_release":
            assert not get_backend().force_release("a", "an earlier holder")
        else:
            assert distributed_lock("a").locked() if look == "locked" else get_lock("a")
        holder.send(GO_ON)
        assert holder.ask() == "released"

    @pytest.mark.slow
    def test_a_flush_just_after_a_lock_has_moved(self, cluster, spawn):
        holder = spawn(hold, "a")
        holder.recv()
        source, slot = cluster.find("a")
        target = next(node for node in cluster.primaries() if node is not source)
        wait_until(lambda: target.client.pubsub_channels("lock:*"), 5)
        cluster.move_slot(slot, source, target)
        cache.clear()
        assert not is_free()
        holder.send()
        assert holder.recv() == "released"

    @pytest.mark.slow
    @pytest.mark.parametrize("on_loop", [False, True], ids=["sync", "async"])
    def test_a_move_and_a_flush_wait_for_a_holder_that_was_idle_and_stalls_at_once(
        self, cluster, spawn, threads, on_loop
    ):
        holder = spawn(take_after_idleness_and_stall, on_loop)
        holder.recv()
        for node in cluster.primaries():
            wait_until(lambda: node.client.pubsub_channels("lock:*:idle"))  # noqa: B023
        assert holder.ask() == "stalled"
        source, slot = cluster.find("a")
        target = next(node for node in cluster.primaries() if node is not source)
        cluster.move_slot(slot, source, target)
        cache.clear()
        contender = threads.submit(is_free)
        registry = get_backend().shard_of("a").prefix
        wait_until(lambda: contender.done() or target.client.hget(registry, "awaited"))
        holder.send()
        assert contender.result(20) is False
        assert holder.ask() == "released"

    @pytest.mark.slow
    def test_a_node_that_hangs_does_not_stop_a_process_that_was_idle(self, cluster):
        with distributed_lock("a"):
            ours, _ = cluster.find("a")
        hung = next(node for node in cluster.primaries() if node is not ours)
        wait_until(lambda: hung.client.pubsub_channels("lock:*:idle"))
        hung.freeze()
        assert is_free()

    @pytest.mark.slow
    def test_a_frozen_process_costs_one_pause_for_each_node(self, cluster, settings, spawn):
        settings.REDISLOCK = {"default": {"TTL": 3}}  # for so long is it waited for
        assert is_free()
        frozen = start_holder(spawn, "other")
        for node in cluster.primaries():
            wait_until(lambda: len(node.client.client_list("pubsub")) == 2)  # noqa: B023
        frozen.freeze()
        cache.clear()
        pauses = 0
        for n in range(100):
            started = time.monotonic()
            assert is_free(f"name:{n}")
            pauses += time.monotonic() - started > 1.5
            assert pauses <= len(cluster.primaries())
        assert pauses

    @pytest.mark.slow
    def test_holders_keep_their_locks_in_a_slot_that_is_left_half_moved(self, cluster, spawn):
        holder = start_holder(spawn, "a", {"ttl": SHORT_TTL})
        source, slot = cluster.find("a")
        [key] = source.client.keys("lock:*}a")
        target = next(node for node in cluster.primaries() if node is not source)
        cluster.move_keys(slot, source, target)

        def expiry():
            pipe = target.client.pipeline(transaction=False).execute_command("ASKING")
            left = pipe.pttl(key).execute()[1]
            assert left > 0
            return time.monotonic() + left / 1000

        moved_with = expiry()
        wait_until(lambda: expiry() > moved_with + 2 * SHORT_TTL, pause=0.05)
        assert not is_free()
        assert holder.ask() == "released"
        assert target.client.keys("lock:*}a") == []

    @pytest.mark.slow
    def test_the_death_of_a_primary(self, cluster, spawn):
        def failover():
            primary, _ = cluster.find("a")
            await_replicas(primary, 1)
            primary.kill()

        ride_out(failover, spawn)
