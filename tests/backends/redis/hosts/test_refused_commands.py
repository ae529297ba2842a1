"""Hosts refuse commands. Here, ACL rules do."""

import time

import pytest
from django.core.cache import cache

from django_redislock import LockUnavailable, distributed_lock, get_lock
from django_redislock.beat.ticks import list_ticks
from django_redislock.contract.messages import GRACE
from django_redislock.core.epoch import SURE_FOR

from ....support.contention import Contention, assert_one_at_a_time
from ....support.deployments import await_replicas, start_replica
from ....support.jobs import hold
from ....support.locks import is_free, leftovers
from ....support.waiting import wait_until
from .support import doctor, use_beat, use_locks

EVERYTHING = "-info -wait -pubsub -subscribe -publish -config -client -cluster -script"

each_restriction = pytest.mark.parametrize("rules", ["-info", "-pubsub", "-subscribe", EVERYTHING])


@pytest.mark.slow
@each_restriction
def test_locks_and_beat_work(refuse, rules, threads, simulation):
    refuse(rules)
    use_locks(threads)
    use_beat(simulation)


@pytest.mark.slow
@each_restriction
def test_a_flush_lets_no_second_holder_in(refuse, rules, server, spawn):
    refuse(rules)
    holder = spawn(hold, "idle")
    contention = Contention(spawn, *[{"key": "a"}] * 2)
    holder.recv()
    cache.clear()
    assert not is_free("idle")
    wait_until(lambda: server.client.exists("lock:a"))
    assert_one_at_a_time(*contention.finish())
    holder.send()
    assert holder.recv() == "released"
    assert leftovers(server.client) == []


@pytest.mark.slow
def test_a_subscription_lasts_where_it_can_not_be_changed(refuse, server):
    def subscribers():
        return [client["id"] for client in server.client.client_list("pubsub")]

    refuse("-unsubscribe")
    with distributed_lock("a"):
        first = subscribers()
        wait_until(lambda: subscribers() not in (first, []))
        second = subscribers()
        wait_until(lambda: subscribers() != second or age_of_subscription(server) >= 3)
        assert subscribers() == second
        cache.clear()
        assert is_free("b")
    assert leftovers(server.client) == []
    assert "even if it holds nothing" in str(doctor())


@pytest.mark.slow
def test_a_proxy_may_refuse_without_an_error_code(proxy):
    """As Envoy does."""
    for section in (b"server", b"replication"):
        proxy.refuse((b"INFO", section), b"unsupported command 'INFO'")
    proxy.refuse((b"TIME",), b"invalid request")
    with distributed_lock("a"):
        assert get_lock("a").holders[0].alive


def age_of_subscription(server):
    return max((int(client["age"]) for client in server.client.client_list("pubsub")), default=0)


@pytest.mark.slow
@each_restriction
def test_a_snapshot_from_before_a_grant_lets_no_second_holder_in(refuse, rules, server, spawn):
    refuse(rules)
    holder = spawn(hold_after_a_snapshot)
    holder.recv()
    server.client.save()
    holder.send()
    holder.recv()
    # Stopped, it can't be first to tell the new server that something is missing.
    holder.freeze()
    server.kill()
    assert server.start()
    assert server.client.exists("lock:", "lock:a") == 1
    with distributed_lock("a", wait=30):
        entered = time.monotonic()
    holder.thaw()
    holder.send()
    sure_until, outcome = holder.recv()
    assert entered > sure_until
    assert outcome == "lost"


def hold_after_a_snapshot(parent):
    """Returns a time until which it would have been sure of the lock, and how it ended."""
    distributed_lock("a", wait=30).acquire().release()
    parent.send("ready")
    parent.recv()
    asked = time.monotonic()
    outcome = hold(parent, "a")
    return asked + SURE_FOR, outcome


@pytest.mark.slow
@each_restriction
def test_a_running_holder_keeps_its_lock_through_a_restart_from_a_snapshot(
    refuse, rules, server, spawn
):
    refuse(rules)
    with distributed_lock("freed since"):
        server.client.save()
    holder = spawn(hold, "a")
    fence = holder.recv()["fence"]
    server.kill()
    assert server.start()
    assert not wait_until(lambda: asked_once_it_is_back("a"))[0]
    holder.send()
    assert holder.recv() == "released"
    with distributed_lock(["a", "freed since"]) as lease:
        assert lease.fence > fence


def asked_once_it_is_back(name):
    try:
        return [is_free(name)]
    except LockUnavailable:  # on a connection to the old server
        return None


@pytest.mark.timing
def test_the_pause_without_info_and_the_one_on_an_empty_server_overlap(refuse, server, threads):
    refuse(EVERYTHING)
    taking = threads.submit(distributed_lock("a", wait=30).acquire)
    wait_until(lambda: server.client.hget("lock:", "roll"), 0.9)  # before the keeper's first touch
    taking.result().release()


@pytest.mark.timing
@pytest.mark.parametrize(("rules", "pauses"), [("-info", True), ("-wait -config -client", False)])
def test_only_without_info_does_the_first_lock_pause(refuse, rules, pauses):
    refuse(rules)
    started = time.monotonic()
    assert is_free()
    assert (time.monotonic() - started >= GRACE) is pauses


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rules", "subject", "cost"),
    [
        ("-info", "INFO", f"waits {GRACE:g} s for its first lock"),
        ("-pubsub", "pub/sub", f"grants pause for {GRACE:g} s after a flush"),
        ("-subscribe", "pub/sub", "Waiters poll"),
        ("-publish", "pub/sub", "Waiters poll"),
        ("resetchannels", "pub/sub", "Waiters poll"),
    ],
)
def test_doctor_says_what_is_slower(refuse, rules, subject, cost):
    refuse(rules)
    status, findings = doctor()
    assert (status, list(findings)) == (0, [subject])
    assert cost in findings[subject]


def test_without_wait_locks_go_on_unless_replicas_is_a_number(refuse, server, start_redis, spawn):
    server.client.config_set("repl-diskless-sync-delay", 0)
    start_replica(start_redis, server)
    await_replicas(server, 1)
    refuse("-wait")
    assert_one_at_a_time(*Contention(spawn, *[{"key": "a"}] * 2).finish())
    status, findings = doctor()
    assert (status, list(findings)) == (0, ["replicas"])
    assert "WAIT is refused" in findings["replicas"]

    refuse("-wait", REPLICAS=1)
    with pytest.raises(LockUnavailable, match="refused WAIT"):
        distributed_lock("a").acquire()
    wait_until(lambda: leftovers(server.client) == [])
    status, findings = doctor()
    assert (status, list(findings)) == (1, ["replicas", "lock"])


@pytest.mark.parametrize("command", ["EVALSHA", "EVAL", "TIME", "HMGET", "HSET", "SET", "GET"])
def test_the_error_names_a_command_that_locks_need(refuse, command):
    refuse(f"-{command}")
    with pytest.raises(LockUnavailable, match=f"refused {command}:"), distributed_lock("a", wait=1):
        pass
    status, findings = doctor()
    assert status == 1
    assert f"refused {command}:" in findings["lock"]


@pytest.mark.parametrize("command", ["EVALSHA", "TIME"])
def test_the_error_names_a_command_that_beat_needs(refuse, command):
    refuse(f"-{command}")
    with pytest.raises(LockUnavailable, match=f"refused {command}:"):
        list_ticks()


def test_a_command_that_the_server_lacks_is_named_too(start_redis, use_redis):
    use_redis(start_redis('rename-command TIME ""').url)
    with pytest.raises(LockUnavailable, match="refused TIME:"):
        distributed_lock("a").acquire()
