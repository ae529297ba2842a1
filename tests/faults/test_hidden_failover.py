"""A proxy swaps the primary for a replica that lags, and keeps its clients' connections.

To a client, that is a server whose data goes back in time, which is what these tests do.
"""

import re
import time

import pytest

from django_redislock import LockLost, distributed_lock
from django_redislock.backends.redis import scripts
from django_redislock.contract.messages import GRACE
from django_redislock.core.ticket import LEAVING
from django_redislock.leases.lease import state_of

from ..support.jobs import GO_ON, STALL, start_holder
from ..support.locks import is_free, waiters
from ..support.waiting import wait_until

LONG = 600  # a ttl whose first renewal no test could sit out
# A ticket expires far in the future, so that a slow test does not outlast a waiter or an offer.
PROLONG = """
local field = 'ticket ' .. ARGV[1]
local text = string.gsub(redis.call('HGET', KEYS[1], field), '^(%S+ %S+) %S+', '%1 9000000000000')
redis.call('HSET', KEYS[1], field, text)
"""


def fail_over(client, registry, lost_key):
    with client.pipeline() as step:
        step.restore("lock:", 0, registry, replace=True)
        step.delete(lost_key)
        # As after any grant by the new primary. A fence that has gone back would give it away.
        step.hset("lock:", "fence", int(client.hget("lock:", "fence")) + 1)
        step.execute()


@pytest.mark.parametrize("others", [0, 300])
def test_a_holder_whose_grant_was_lost_is_soon_not_sure(server, spawn, others):
    older = [distributed_lock(f"older:{n}", ttl=LONG).acquire() for n in range(others)]
    assert is_free()
    replica = server.client.dump("lock:")
    lease = distributed_lock("a", ttl=LONG).acquire()
    fail_over(server.client, replica, "lock:a")
    failed_over_at = last_sure_at = time.monotonic()
    # The new primary answers these, and they say nothing of the earlier grant.
    newer = [distributed_lock(f"newer:{n}", ttl=LONG).acquire() for n in range(others)]
    rival = start_holder(spawn)

    def is_lost():
        nonlocal last_sure_at
        if (now := time.monotonic()) and state_of(lease).sure:
            last_sure_at = now
        return is_free("b") and lease.lost

    wait_until(is_lost, pause=0.02)
    assert last_sure_at < failed_over_at + GRACE
    for other in older + newer:
        other.release()
    assert rival.ask() == "released"


@pytest.mark.parametrize("told_by", ["heartbeat", "release"])
def test_a_second_grant_to_the_same_waiter_does_not_pass_for_the_first(
    server, spawn, threads, told_by
):
    client, earlier = server.client, start_holder(spawn, options={"ttl": LONG})
    taking = threads.submit(distributed_lock("a", ttl=LONG, wait=60).acquire)
    wait_until(waiters)
    replica = client.dump("lock:")
    assert earlier.ask() == "released"
    lease = taking.result(20)
    wait_until(lambda: state_of(lease).deadline > time.monotonic() + LONG / 2)
    # In one step, Redis goes back to the earlier holder, and then grants the lock anew.
    with client.pipeline() as step:
        step.restore("lock:", 0, replica, replace=True)
        step.set("lock:a", earlier.grant["id"], ex=LONG)
        step.eval(PROLONG, 1, "lock:", lease.id)
        preamble = ("0 ?", "0 0 0 - lock:0:")
        step.eval(scripts.FORCE_UNLOCK.source, 2, "lock:", "lock:a", *preamble, earlier.grant["id"])
        step.eval(PROLONG, 1, "lock:", lease.id)
        step.pexpire("lock:a", LONG * 1000)
        step.execute()
    assert client.get("lock:a").decode() == lease.id
    if told_by == "heartbeat":
        wait_until(lambda: lease.lost)
    with pytest.raises(LockLost):
        lease.release()


def test_a_holder_is_told_of_a_return_to_before_a_flush(server, spawn):
    assert is_free()
    replica = server.client.dump("lock:")
    server.client.flushall()
    assert is_free()
    holder = start_holder(spawn, options={"ttl": LONG})  # it has heard of no roll call
    fail_over(server.client, replica, "lock:a")
    assert holder.ask() == "lost"


@pytest.mark.slow
def test_an_answer_to_the_roll_call_that_was_lost_is_given_again(server, use_redis, spawn, threads):
    use_redis(server.url, {"TTL": LONG})  # for so long would the answer be waited for
    stalled = start_holder(spawn, "stalled")
    stalled.ask(STALL)  # so that the roll call stays open
    server.client.flushall()
    taking = threads.submit(distributed_lock("a", wait=60).acquire)
    roll = wait_until(
        lambda: re.fullmatch(rb"(.* ,).+", server.client.hget("lock:", "roll") or b"")
    )
    server.client.hset("lock:", "roll", roll[1])
    stalled.send(GO_ON)
    taking.result(20).release()
    assert stalled.ask() == "released"


def release_twice_at_once(proxy, threads, lease):
    """The caller's try is slow, so the keeper sends one too. Both wait to be delivered."""
    callers_try, keepers_try = (proxy.delay_request(scripts.UNLOCK.sha) for _ in range(2))
    releasing = threads.submit(lease.release)
    wait_until(keepers_try.is_caught)
    return releasing, callers_try, keepers_try


def test_a_holder_is_told_though_its_release_is_sent_twice(proxy, server, threads):
    assert is_free()
    replica = server.client.dump("lock:")
    lease = distributed_lock("a", ttl=LONG).acquire()
    ticket = state_of(lease).holds[0].ticket
    releasing, callers_try, keepers_try = release_twice_at_once(proxy, threads, lease)
    fail_over(server.client, replica, "lock:a")
    keepers_try.deliver()
    wait_until(lambda: ticket.state != LEAVING)
    callers_try.deliver()
    with pytest.raises(LockLost):
        releasing.result(20)


def test_a_release_that_the_keepers_has_overtaken_is_no_loss(proxy, server, threads):
    assert is_free()
    lease = distributed_lock("a", ttl=LONG).acquire()
    releasing, callers_try, keepers_try = release_twice_at_once(proxy, threads, lease)
    proxy.lose_reply_to(scripts.UNLOCK.sha, silently=True)
    keepers_try.deliver()
    wait_until(lambda: not server.client.exists("lock:a"))
    callers_try.deliver()
    releasing.result(20)
    assert not lease.lost
