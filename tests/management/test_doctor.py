"""`manage.py redislock doctor`, and the command on other topologies."""

import json
import re

import pytest
from django.core.cache import cache
from django.core.management import CommandError

from django_redislock import LockUnavailable, distributed_lock, get_lock
from django_redislock.backends import get_backend
from django_redislock.backends.redis import health

from ..backends.redis.hosts import support
from ..support.deployments import FAST_SYNC, Cluster, SentinelSet, await_replicas, start_replica
from ..support.jobs import start_holder
from ..support.locks import leftovers
from ..support.operations import redislock
from ..support.waiting import wait_until


def doctor():
    """The exit status, and the level of each finding that is not ok."""
    status, findings = support.doctor()
    return status, {subject: text.split()[0] for subject, text in findings.items()}


@pytest.mark.slow
def test_a_healthy_server_that_blocks_config(start_redis, use_redis):
    server = start_redis(
        'rename-command CONFIG ""', "maxmemory 1gb", "maxmemory-policy volatile-lru"
    )
    use_redis(server.url)
    assert doctor() == (0, {})
    assert leftovers(server.client) == []


@pytest.mark.slow
def test_eviction_of_any_key_is_a_warning(start_redis, use_redis):
    use_redis(start_redis("maxmemory 1gb", "maxmemory-policy allkeys-lru").url)
    assert doctor() == (0, {"eviction": "warning"})


def test_full_memory_fails(server):
    server.client.config_set("maxmemory", 1)
    assert doctor() == (1, {"lock": "FAILED"})


def test_an_old_version_fails(server, monkeypatch):
    monkeypatch.setattr(health, "_OLDEST", (1000, 0))
    assert doctor() == (1, {"version": "FAILED"})


@pytest.mark.parametrize(
    ("field", "subject"),
    [("run_id", "INFO"), ("connected_slaves", "replicas"), ("maxmemory_policy", "eviction")],
)
def test_a_field_that_info_lacks_is_a_warning(server, monkeypatch, field, subject):
    read = health._read_info
    monkeypatch.setattr(
        health, "_read_info", lambda server: {k: v for k, v in read(server).items() if k != field}
    )
    assert doctor() == (0, {subject: "warning"})


def test_the_fake_backend_is_refused():
    with pytest.raises(CommandError, match=r"uses FakeBackend.*LOCATION"):
        redislock("doctor")


def test_a_wrong_password_is_an_error_that_does_not_repeat_it(server, use_redis):
    use_redis(server.url.replace("//", "//app:secret@"))
    with pytest.raises(LockUnavailable, match="refused") as error:
        redislock("doctor")
    assert "secret" not in str(error.value)


@pytest.mark.slow
def test_it_says_whom_a_roll_call_is_waiting_for(server, spawn, threads):
    frozen = start_holder(spawn)
    frozen.freeze()
    server.client.flushall()
    waiting = threads.submit(distributed_lock("b", wait=60).acquire)
    wait_until(lambda: any(one.subject == "recovery" for one in next(get_backend().examine())[1]))
    status, findings = support.doctor()
    assert (status, list(findings)) == (1, ["recovery", "lock"])
    assert f"(pid {frozen.pid})" in findings["recovery"]
    frozen.thaw()
    waiting.result().release()
    assert doctor() == (0, {})


@pytest.mark.slow
def test_replicas(start_redis, use_redis):
    primary = start_redis(FAST_SYNC)
    replica = start_replica(start_redis, primary)
    await_replicas(primary, 1)
    use_redis(primary.url)
    assert doctor() == (0, {})
    assert "1 online, and REPLICAS is auto." in redislock("doctor")
    use_redis(primary.url, {"REPLICAS": 0})
    assert doctor() == (0, {"replicas": "warning"})
    use_redis(primary.url, {"REPLICAS": 1})
    assert doctor() == (0, {})
    use_redis(primary.url, {"REPLICAS": 2})
    assert doctor() == (1, {"replicas": "FAILED", "lock": "FAILED"})
    use_redis(replica.url)
    assert doctor() == (1, {"primary": "FAILED", "lock": "FAILED"})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["shards", "sentinel", "cluster"])
def test_every_primary_is_checked_listed_and_released_on(kind, start_redis, use_redis, holder):
    if kind == "shards":
        primaries = [start_redis(), start_redis()]
        use_redis([one.url for one in primaries], CLIENT_CLASS="django_redis.client.ShardClient")
    elif kind == "sentinel":
        sentinels = SentinelSet(start_redis)
        primaries = [sentinels.primary()]
        use_redis(sentinels.url, **sentinels.options)
    else:
        cluster = Cluster(start_redis)
        primaries = cluster.primaries()
        use_redis(cluster.urls, **cluster.options)
    report = redislock("doctor")
    assert sorted(re.findall(r"Redis at \S+:(\d+)\n", report)) == sorted(
        str(one.port) for one in primaries
    )
    assert report.count("A lock was taken and freed.") == len(primaries)

    names = sorted(f"name {n}" for n in range(20))
    child = holder(names, ttl=600)
    cache.clear()
    assert [lock["name"] for lock in json.loads(redislock("--json", "--check"))] == names

    if kind == "cluster":
        # The holder of a lock that has moved does not listen on its new server yet.
        holder("moved", ttl=600)
        source, slot = cluster.find("moved")
        cluster.move_slot(slot, source, next(one for one in primaries if one is not source))
        assert get_lock("moved").holders[0].alive

    child.kill()
    assert redislock("release", "--stuck", "--noinput").count("Released ") == len(names)
    assert redislock("list", "name *") == "No locks match.\n"
