"""list_locks, get_lock and force_release."""

import asyncio
import time

import pytest
from django.core.cache import cache

from django_redislock import (
    InvalidLock,
    LockUnavailable,
    distributed_lock,
    force_release,
    get_lock,
    list_events,
    list_locks,
)
from django_redislock.backends import get_backend
from django_redislock.backends.redis import scripts

from ..support import jobs
from ..support.locks import SHORT_TTL, waiters
from ..support.operations import ODD_NAMES, let_go
from ..support.waiting import wait_until


def names(*args, **options):
    return [lock.name for lock in list_locks(*args, **options)]


def test_a_holder_and_its_waiters_are_described(server, holder, spawn):
    first = holder("a", ttl=60)
    queued = []
    for options in ({}, {"shared": True}, {"limit": 2}):
        queued.append(spawn(jobs.hold, "a", {"wait": 60, **options}))
        wait_until(lambda: waiters() == len(queued))
    lock = get_lock("a")
    [one] = lock.holders
    assert (lock.mode, lock.stuck, lock.using) == ("exclusive", None, "default")
    assert (one.id, one.pid, one.label) == (first.id, first.pid, "tests.support.jobs.hold")
    assert (one.alive, one.ttl) == (True, 60)
    assert one.expires_in == pytest.approx(60 - one.renewed_ago)
    assert [waiter.pid for waiter in lock.queue] == [child.pid for child in queued]
    assert [waiter.mode for waiter in lock.queue] == ["exclusive", "shared", "semaphore"]


def test_ages_come_from_the_servers_clock(server, take, monkeypatch):
    take("a")
    monkeypatch.setattr(time, "time", lambda: 0.0)
    assert 0 <= get_lock("a").holders[0].held_for < 30


def test_max_hold_overrides_stuck_after_and_resting_is_not_stuck(server, use_redis, holder, take):
    use_redis(server.url, {"STUCK_AFTER": 0.1})
    resting = holder("resting", min_hold=60, ttl=SHORT_TTL)
    resting.send()
    assert resting.recv() == "released"
    resting.kill()
    take("allowed", max_hold=60)
    take("overlong")
    wait_until(lambda: get_lock("overlong").holders[0].held_for > SHORT_TTL, pause=0.05)
    assert [(lock.name, lock.stuck, lock.resting) for lock in list_locks()] == [
        ("overlong", "it has been held longer than 0.1 s", False),
        ("allowed", None, False),
        ("resting", None, True),
    ]


def test_our_own_key_is_stuck_once_its_expiry_is_removed(server, take):
    take("a", ttl=600)
    server.client.persist("lock:a")
    assert get_lock("a").stuck == "it has no expiry"


def test_a_holder_whose_subscription_is_dropped_is_not_called_gone(server, holder):
    child = holder("a", ttl=600)
    wait_until(lambda: get_lock("a").holders[0].renewed_ago > 1)
    # It is frozen for the first look, so that it can't subscribe again before it.
    child.freeze()
    assert server.client.client_kill_filter(_type="pubsub") == 1
    with pytest.MonkeyPatch.context() as patch:
        sleep = time.sleep

        def thaw_and_sleep(seconds):
            child.thaw()
            while not server.client.pubsub_channels():
                sleep(0.01)
            sleep(seconds)

        patch.setattr(time, "sleep", thaw_and_sleep)
        assert get_lock("a").stuck is None


def test_a_holder_that_may_no_longer_subscribe_is_not_called_gone(server, holder):
    holder("a", ttl=600)
    server.client.execute_command("ACL", "SETUSER", "default", "-subscribe")
    assert server.client.client_kill_filter(_type="pubsub") == 1
    lock = get_lock("a")
    assert (lock.stuck, lock.holders[0].alive) == (None, None)


@pytest.mark.parametrize(
    "look",
    [list_locks, lambda: [get_lock("a")], lambda: force_release("a") and [True]],
    ids=["list_locks", "get_lock", "force_release"],
)
def test_a_lock_is_found_straight_after_the_cache_is_cleared(server, holder, look):
    holder("a", ttl=600)
    cache.clear()
    [found] = look()
    assert found


def test_listing_an_empty_server_writes_nothing(server):
    assert list_locks() == []
    assert server.client.dbsize() == 0


def test_no_keys_command_is_sent(server, take):
    take("a")
    assert names() == ["a"]
    assert "cmdstat_keys" not in server.client.info("commandstats")


FOREIGN = {
    "string": lambda owner: ("SET", "lock:a", b"\xff secret \n" + owner),
    "large": lambda owner: ("SET", "lock:a", owner * 100_000),
    "hash": lambda owner: ("HSET", "lock:a", owner, 1),
    "set": lambda owner: ("SADD", "lock:a", owner),
    "zset": lambda owner: ("ZADD", "lock:a", 1, owner),
}


@pytest.mark.parametrize("kind", FOREIGN)
@pytest.mark.parametrize("any_backend", ["fakeredis", "redis"], indirect=True)
def test_a_foreign_key_is_freed_only_from_the_owner_that_was_seen(any_backend, kind):
    [redis] = get_backend().topology.by_server()
    redis.command(*FOREIGN[kind](b"first"))
    [lock] = list_locks()
    assert (lock.name, lock.mode, lock.stuck) == ("a", "foreign", "it has no expiry")
    assert "secret" not in repr(lock)
    redis.command("DEL", "lock:a")
    redis.command(*FOREIGN[kind](b"later"))
    assert not get_backend().force_release("a", lock.holders[0].id)
    assert force_release("a")
    assert not redis.command("EXISTS", "lock:a")


def test_foreign_keys_of_other_types_and_with_an_expiry(server):
    server.client.rpush("lock:list", 1)
    server.client.xadd("lock:stream", {"a": 1})
    server.client.set("lock:empty", "", ex=100)
    server.client.set("locksmith", 1)
    assert [(lock.name, bool(lock.stuck)) for lock in list_locks()] == [
        ("list", True),
        ("stream", True),
        ("empty", False),
    ]
    assert 70 < get_lock("empty").holders[0].expires_in <= 100
    assert all(force_release(name) for name in names())
    assert len(list_events()) == 3
    assert sorted(server.client.keys()) == [b"lock:django_redislock:history:forced", b"locksmith"]


def test_listing_leaves_the_locks_of_a_longer_prefix_alone(server, settings, take):
    settings.REDISLOCK = {"default": {}, "jobs": {"KEY_PREFIX": "lock:jobs:"}}
    lease = take("a", shared=True, using="jobs")
    assert get_lock("jobs:a").mode == "foreign"
    assert let_go(lease) == "released"


@pytest.mark.parametrize("prefix", ["a*:", "a?:", "a[b]:", "a\\b:"])
def test_a_prefix_with_glob_characters_is_text(server, use_redis, take, prefix):
    use_redis(server.url, {"KEY_PREFIX": prefix})
    take("ours")
    server.client.mset({prefix + "foreign": 1, "ab:cached": 1})
    assert names() == ["foreign", "ours"]
    assert get_backend().find_names(lambda name: "cached" in name).names == []


def test_patterns_and_odd_names(any_backend, take):
    for name in [*ODD_NAMES, "order:1"]:
        take(name)
    assert names() == sorted([*ODD_NAMES, "order:1"])
    assert names("order:?") == ["order:1"]
    assert all(name in names(name) for name in ODD_NAMES)
    assert all(force_release(name) for name in ODD_NAMES)
    assert names() == ["order:1"]


@pytest.mark.parametrize("function", [list_locks, get_lock, force_release])
def test_a_name_must_be_text(function):
    with pytest.raises(InvalidLock, match="must be text, not int"):
        function(7)


def test_an_empty_name_never_reaches_the_registry(server, take):
    take("a")
    assert (get_lock(""), force_release("")) == (None, [])
    assert server.client.exists("lock:")


@pytest.mark.slow
def test_every_one_of_thousands_of_readers_is_seen_and_freed(server, take, holder):
    leases = [take("a", shared=True, ttl=600) for _ in range(2100)]
    last = holder("a", shared=True, ttl=600)
    take("b")
    last.kill()
    lock, other = list_locks()
    assert [one.id for one in lock.holders] == [*(lease.id for lease in leases), last.id]
    assert [one.id for one in lock.holders if one.stuck] == [last.id]
    assert other.name == "b"
    assert len(force_release("a")) == 2101
    assert names() == ["b"]


@pytest.mark.slow
def test_a_long_queue_is_listed_in_order(server, take):
    async def queue_up():
        tasks = [
            asyncio.create_task(distributed_lock("a", wait=60).aacquire()) for _ in range(1100)
        ]
        await asyncio.to_thread(wait_until, lambda: waiters() == len(tasks), 60)
        lock = await asyncio.to_thread(get_lock, "a")
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        return lock

    take("a")
    lock = asyncio.run(queue_up())
    assert len({waiter.id for waiter in lock.queue}) == lock.waiters > 1000
    assert lock.queue[0].waiting_for > lock.queue[-1].waiting_for


def watch_for_loss(parent, name):
    lease = distributed_lock(name, ttl=600).acquire()
    parent.send(lease.id)
    wait_until(lambda: lease.lost)
    return "lost"


def test_a_forced_release_tells_the_holder_and_serves_the_next(server, spawn, forced, caplog):
    # Its next renewal is minutes away, so only the message can tell it.
    first = spawn(watch_for_loss, "a")
    first_id = first.recv()
    second = spawn(jobs.hold, "a", {"wait": 60})
    wait_until(waiters)
    [freed] = force_release("a", by="night\nshift")
    assert first.recv() == "lost"
    assert second.recv()["fence"] > freed.fence
    assert forced == [{"name": "a", "using": "default", "holder": freed, "by": "night\nshift"}]
    assert freed.id == first_id
    assert f"Lock 'a' was taken from {freed} by night\\nshift." in caplog.messages


@pytest.mark.parametrize("mode", [{}, {"shared": True}, {"limit": 2}])
def test_naming_a_past_holder_changes_nothing(server, holder, forced, mode):
    past = holder("a", **mode)
    past.send()
    assert past.recv() == "released"
    present, elsewhere = holder("a", **mode), holder("b")
    for holder_id in (past.id, elsewhere.id, "", "-"):
        assert force_release("a", holder_id) == []
        # The script itself must refuse too: the holder can change after it was looked up.
        assert not get_backend().force_release("a", holder_id)
    for child in (present, elsewhere):
        child.send()
        assert child.recv() == "released"
    assert forced == []


def test_a_forced_release_whose_reply_is_lost_is_reported_once(
    server, proxy, holder, spawn, forced
):
    server.client.script_load(scripts.FORCE_UNLOCK.source)
    first = holder("a")
    second = spawn(jobs.hold, "a", {"wait": 60})
    wait_until(waiters)
    proxy.lose_reply_to(scripts.FORCE_UNLOCK.sha)
    assert [one.id for one in force_release("a")] == [first.id]
    assert (proxy.replies_lost, len(forced)) == (1, 1)
    second.recv()
    second.send()
    assert second.recv() == "released"


def test_a_forced_release_with_no_known_outcome_is_logged(server, proxy, holder, caplog):
    server.client.script_load(scripts.FORCE_UNLOCK.source)
    holder("a")
    for _ in range(2):
        proxy.lose_reply_to(scripts.FORCE_UNLOCK.sha)
    with pytest.raises(LockUnavailable):
        force_release("a")
    assert "Lock 'a' may have been taken from" in caplog.text


def test_listing_and_releasing_work_with_memory_full(server, take):
    take("a")
    server.client.config_set("maxmemory", 1)
    assert names() == ["a"]
    assert force_release("a")
