"""The faults. One that lasts leaves its end with `until`, so that others can come meanwhile."""

import contextlib
import time

from redis.exceptions import OutOfMemoryError

from django_redislock.backends.database.sql import TABLE

from ..support.deployments import FAST_SYNC, start_replica
from ..support.postgres import Standby, connect


def flush(rig, until):
    rig.server.client.script_flush()
    for _ in range(3):
        rig.server.client.flushall()
        rig.pause()


def evict(rig, until):
    client = rig.server.client
    client.config_set("maxmemory-policy", rig.chance.choice(["volatile-lru", "allkeys-lru"]))
    client.config_set("maxmemory", client.info("memory")["used_memory"] + 1_000_000)
    evicted_before = client.info("stats")["evicted_keys"]
    for n in range(1000):
        # The server's own buffers can take up the room, and leave nothing to evict.
        with contextlib.suppress(OutOfMemoryError):
            client.set(f"filler:{n}", b"x" * 20_000, ex=5)
    assert client.info("stats")["evicted_keys"] > evicted_before
    client.config_set("maxmemory", 0)


def fill_memory(rig, until):
    rig.server.client.config_set("maxmemory-policy", "noeviction")
    rig.server.client.config_set("maxmemory", 1)
    until.callback(lambda: rig.server.client.config_set("maxmemory", 0))


def lose_replies(rig, until):
    for proxy in rig.some_proxies():
        proxy.lose_reply_to(rig.chance.choice(rig.requests), silently=rig.chance.random() < 0.3)


def delay_requests(rig, until):
    for proxy in rig.some_proxies():
        until.callback(proxy.delay_request(rig.chance.choice(rig.requests)).deliver)


def cut_network(rig, until):
    for proxy in rig.some_proxies():
        proxy.cut()
        until.callback(proxy.mend)


def stall_network(rig, until):
    for proxy in rig.some_proxies():
        proxy.stall()
        until.callback(proxy.mend)


def drop_subscriptions(rig, until):
    rig.server.client.client_kill_filter(_type="pubsub")


def hang_server(rig, until):
    rig.server.freeze()
    rig.last()
    rig.server.thaw()


def pause_workers(rig, until):
    for n in rig.chance.sample(range(len(rig.workers)), 2):
        rig.workers[n].freeze()
        until.callback(lambda n=n: rig.workers[n].thaw())


def kill_worker(rig, until):
    n = rig.chance.randrange(len(rig.workers))
    assert not rig.workers[n].has_sent(), rig.workers[n].recv()
    rig.workers[n].kill()
    rig.workers[n] = rig.start_worker(n)


def restart_empty(rig, until):
    rig.server.restart_empty()


def restart_from_snapshot(rig, until):
    rig.server.restart()


def fail_over_unacknowledged(rig, until):
    replica = start_replica(rig.start_redis, rig.server)
    rig.pause()
    replica.client.replicaof("NO", "ONE")
    replica.config = (FAST_SYNC,)
    rig.pause()  # nothing of this time reaches the new primary
    rig.server.kill()
    rig.server = replica
    for proxy in rig.proxies:
        proxy.target_port = replica.port


def drop_sessions(rig, until):
    with connect(rig.server.port) as admin:
        admin.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE client_port > 0 AND pid <> pg_backend_pid()"
        )


def lock_table(rig, until):
    with connect(rig.server.port) as admin, admin.transaction():
        admin.execute(f"LOCK TABLE {TABLE}")
        rig.last()


def crash_server(rig, until):
    rig.server.crash()
    rig.server.start()


def promote_standby(rig, until):
    old = rig.server
    standby = rig.stack.enter_context(Standby(old, *rig.options))
    standby.catch_up()
    standby.disconnect()
    time.sleep(rig.chance.choice([0.1, 0.5, 2]))  # nothing of this time reaches the new primary
    old.close()
    standby.promote()
    rig.server = standby
    for proxy in rig.proxies:
        proxy.target_port = standby.port


_ANYWHERE = (lose_replies, delay_requests, cut_network, stall_network, pause_workers, kill_worker)
ON_POSTGRESQL = (*_ANYWHERE, drop_sessions, lock_table, crash_server, promote_standby)
ON_REDIS = (
    *_ANYWHERE,
    flush,
    evict,
    fill_memory,
    drop_subscriptions,
    hang_server,
    restart_empty,
    restart_from_snapshot,
    fail_over_unacknowledged,
)


def can_hide_a_holder(faults):
    """A server that drops a holder's subscription and then forgets has no trace of it."""
    return bool({flush, evict} & set(faults) and {cut_network, drop_subscriptions} & set(faults))
