"""The cache's own options don't reach the locks, and the locks don't starve the cache."""

import pytest
from django.core.cache import cache

from django_redislock import LockUnavailable, distributed_lock, force_release, get_lock

from ..support.contention import Contention, assert_one_at_a_time
from ..support.jobs import hold
from ..support.locks import is_free, waiters
from ..support.waiting import wait_until


def test_close_connection_leaves_our_connections_open(server, use_redis, threads):
    use_redis(server.url, CLOSE_CONNECTION=True)
    with distributed_lock("a"):
        waiting = threads.submit(distributed_lock("a").acquire)
        wait_until(waiters)
        subscribers = [client["id"] for client in server.client.client_list("pubsub")]
        cache.set("x", 1)
        cache.close()
        assert cache.get("x") == 1
    waiting.result().release()
    assert [client["id"] for client in server.client.client_list("pubsub")] == subscribers


def test_a_server_that_takes_no_new_connection_is_still_served_on_the_old_ones(server):
    def rejected():
        return server.client.info("stats")["rejected_connections"]

    with distributed_lock("a"):
        server.client.config_set("maxclients", 1)
        server.client.client_kill_filter(_type="pubsub")
        wait_until(lambda: rejected() > 2)
        assert is_free("b")


@pytest.mark.slow
def test_200_waiters_leave_a_pool_of_20_to_the_cache(server, use_redis, threads):
    use_redis(server.url, CONNECTION_POOL_KWARGS={"max_connections": 20})

    def take_a_turn():
        with distributed_lock("a", wait=60):
            cache.set("turns", cache.get("turns", 0) + 1)

    with distributed_lock("a"):
        turns = [threads.submit(take_a_turn) for _ in range(200)]
        wait_until(lambda: waiters() == 200)
        assert cache.get("turns") is None
        assert len(server.client.client_list()) <= 12  # 10 of ours, the cache's and the test's
    for turn in turns:
        turn.result()
    assert cache.get("turns") == 200


def test_the_caches_encoding_and_error_options_have_no_effect(server, use_redis, settings):
    use_redis(
        server.url,
        {"KEY_PREFIX": "x:lock:"},
        IGNORE_EXCEPTIONS=True,
        SERIALIZER="django_redis.serializers.json.JSONSerializer",
        COMPRESSOR="django_redis.compressors.zlib.ZlibCompressor",
        CONNECTION_POOL_CLASS="redis.BlockingConnectionPool",
        CONNECTION_POOL_KWARGS={"decode_responses": True, "retry_on_timeout": True, "protocol": 3},
    )
    settings.CACHES = {"default": {**settings.CACHES["default"], "VERSION": 7, "KEY_PREFIX": "x"}}
    with distributed_lock("a") as lease:
        assert server.client.get("x:lock:a") == lease.id.encode()
        assert get_lock("a").holders[0].alive
    server.kill()
    with pytest.raises(LockUnavailable):
        is_free()


@pytest.mark.slow
def test_an_acl_user_without_channels(start_redis, use_redis, spawn):
    server = start_redis("user app on >secret ~* resetchannels +@all -@dangerous")
    use_redis(f"redis://app:secret@127.0.0.1:{server.port}/0")
    contention = Contention(spawn, *[{"key": "a"}] * 3)
    idle = spawn(hold, "idle")
    idle.recv()
    server.client.flushall()
    assert not is_free("idle")
    assert_one_at_a_time(*contention.finish())
    assert cache.get("x") is None

    lease = distributed_lock("b").acquire()
    force_release("b")
    wait_until(lambda: lease.lost, 5)
