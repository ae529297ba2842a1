"""Passing a lock to another process with `hand_over()` and `resume()`."""

import asyncio
import contextlib
import json
from concurrent import futures

import pytest
from django.core.cache import cache
from django.db import OperationalError, connection, transaction

from django_redislock import (
    InvalidLock,
    LockBusy,
    LockLost,
    LockUnavailable,
    aresume,
    current_lease,
    distributed_lock,
    force_release,
    get_lock,
    list_locks,
    resume,
)
from django_redislock.contract.messages import TIMEOUT
from django_redislock.leases import handover
from django_redislock.testing import fake_locks, lose_lease

from ..support.locks import SHORT_TTL, is_free, leftovers, wait_until_held_for, waiters
from ..support.waiting import wait_until


@pytest.mark.usefixtures("any_backend")
class TestOnAnyBackend:
    def test_the_lock_stays_taken_from_sender_to_last_receiver(self, lock):
        with lock() as lease:
            token = json.loads(json.dumps(lease.hand_over(within=60)))
            with pytest.raises(LockLost, match="released"):
                lease.check()
        fences = [lease.fence]
        for last in (False, True):
            assert not is_free()
            with resume(token) as resumed:
                assert (current_lease(), resumed.names) == (resumed, lease.names)
                assert not get_lock("a").holders[0].in_transit
                fences.append(resumed.fence)
                token = last or resumed.hand_over(within=60)
        assert fences == sorted(set(fences))
        assert list_locks() == []

    def test_tasks_hand_over_and_resume(self, lock):
        async def main():
            async with lock() as lease:
                token = await lease.ahand_over(within=60)
            async with await aresume(token) as resumed:
                assert resumed.fence > lease.fence

        asyncio.run(main())
        assert list_locks() == []

    def test_a_token_works_once(self, lock):
        token = lock().acquire().hand_over(within=60)
        with resume(token), pytest.raises(LockLost, match="has been used"):
            resume(token)
        with pytest.raises(LockLost):
            resume(token)

    def test_a_late_token_leaves_the_next_holder_alone(self, lock):
        token = lock().acquire().hand_over(within=0.05)
        with distributed_lock("a"), pytest.raises(LockLost, match="expired"):
            resume(token)

    def test_what_a_listing_shows_is_not_enough_to_forge_a_token(self):
        token = distributed_lock("a").acquire().hand_over(within=60)
        fields = {**handover._SIGNER.unsign_object(token), "secret": "a guess"}
        for forged in (handover._SIGNER.sign_object(fields), token[:-1], token[1:], "", None, 7):
            with pytest.raises(LockLost):
                resume(forged)
        resume(token).release()

    def test_the_listing_and_a_busy_caller_are_told_of_the_transit(self):
        token = distributed_lock("a").acquire().hand_over(within=60)
        [holder] = get_lock("a").holders
        assert (holder.in_transit, holder.resting, holder.stuck) == (True, False, None)
        assert 50 < holder.expires_in <= 60.01
        with pytest.raises(LockBusy, match="on its way to a task"):
            distributed_lock("a", wait=0).acquire()
        assert force_release("a")
        with pytest.raises(LockLost):
            resume(token)

    def test_the_receiver_goes_before_the_queue_and_renews(self, threads):
        lease = distributed_lock("a", ttl=SHORT_TTL).acquire()
        waiting = threads.submit(distributed_lock("a", wait=60).acquire)
        wait_until(waiters)
        with resume(lease.hand_over(within=60)):
            wait_until_held_for(1.7 * SHORT_TTL)
            assert not waiting.done()
        waiting.result().release()

    def test_the_options_go_along(self):
        lease = distributed_lock("a", ttl=77, min_hold=60, stuck_after=9).acquire()
        with resume(lease.hand_over(within=5)):
            [holder] = get_lock("a").holders
            assert (holder.ttl, holder.stuck_after) == (77, 9)
        assert get_lock("a").resting

    def test_only_a_lease_that_is_held_can_be_handed_over(self):
        lease = distributed_lock("a").acquire()
        with pytest.raises(InvalidLock, match="within"):
            lease.hand_over(within=0)
        lose_lease(lease)
        with pytest.raises(LockLost):
            lease.hand_over(within=60)


def test_a_token_of_many_names_is_compressed(redislock):
    names = [f"a-long-name-of-an-order:{n}" for n in range(50)]
    token = distributed_lock(names).acquire().hand_over(within=60)
    content = handover.read_token(token)
    assert len(token) < len("".join([*content.names, *content.ids])) / 2


def test_a_token_keeps_its_namespace():
    tenant = ["acme"]
    with fake_locks(NAMESPACE=lambda: tenant[0]):
        token = distributed_lock("a").acquire().hand_over(within=60)
        tenant[0] = "other"
        with resume(token) as lease:
            assert lease.name == "acme:a"


def test_format_1_of_a_token_is_understood():
    """Tokens wait in task queues through a deploy."""
    source = handover.read_token(
        ".eJwtjs0KAjEMhN8l5wrrRaGvIlJCm7ph-wNNior47mbV28yXySQvyH1UVPBHB0JxkEkQcNCwkoC_AMLVAae"
        "vzsuSDscdbPS04GbB2hPtOysOSubvrCs38KfFZtzC2ksCb0a1gD8bxMcftlmKg9mUS4i9VrbjOiYZE243a02"
        "UcRa12t5C6bJ_N5CFjGRq0S76jEVsRXTGLWBWGr_m9wet4keL:wpD2a_T7SVFqGPGndYzv-q6hem47VP6D5p"
        "L-WSTbKDI"
    )
    assert (source.names, source.ids, source.proof) == (
        ("a",),
        ["f00d-1"],
        "10941a815e234ee382888e13748661ec",
    )
    assert (source.options.mode, source.options.ttl, source.options.wait) == ("shared", 7, 60)


@pytest.mark.django_db(transaction=True)
@pytest.mark.usefixtures("server")
class TestInATransaction:
    def test_a_rollback_frees_the_lock(self, lock):
        with pytest.raises(KeyError), transaction.atomic():
            token = lock().acquire().hand_over(within=60)
            raise KeyError
        assert list_locks() == []
        with pytest.raises(LockLost):
            resume(token)

    @pytest.mark.parametrize("commit", [True, False])
    def test_an_early_receiver_waits_for_the_outcome(self, server, spawn, commit):
        with transaction.atomic():
            with distributed_lock("a") as lease:
                token = lease.hand_over(within=60)
            server.client.config_resetstat()
            receiver = spawn(receive, token)
            wait_until(lambda: script_calls(server) > 5)
            assert not receiver.has_sent()
            transaction.set_rollback(not commit)
        assert receiver.recv() == ("resumed" if commit else "lost")

    def test_an_eager_task_resumes_it_in_its_senders_transaction(self, lock, queue):
        queue.app.conf.update(task_always_eager=True, task_eager_propagates=True)

        @queue.task(name="import")
        def run_import(token):
            with resume(token) as lease:
                return lease.name

        with transaction.atomic():
            with lock() as lease:
                token = lease.hand_over(within=20)
            assert run_import.delay(token).result == lease.name
            assert get_lock("a")
            with pytest.raises(LockLost, match="has been used"):
                resume(token)
        assert list_locks() == []
        with pytest.raises(LockLost):
            resume(token)

    def test_a_token_outlives_a_failure_of_the_fences_database(self):
        def drop(*args):
            raise OperationalError("server closed the connection unexpectedly")

        token = distributed_lock("a", fenced=True).acquire().hand_over(within=60)
        with connection.execute_wrapper(drop), pytest.raises(OperationalError):
            resume(token)
        assert get_lock("a").holders[0].in_transit
        resume(token).release()
        assert list_locks() == []

    def test_a_receiver_that_gives_up_on_the_commit_can_try_again(self, threads):
        with transaction.atomic():
            token = distributed_lock("a").acquire().hand_over(within=SHORT_TTL)
            with pytest.raises(LockBusy, match="transaction is open"):
                threads.submit(resume, token).result()
        resume(token).release()


def script_calls(server):
    return server.client.info("commandstats").get("cmdstat_evalsha", {}).get("calls", 0)


def send(parent):
    return distributed_lock(["a", "b"], ttl=SHORT_TTL).acquire().hand_over(within=60)


def receive(parent, token):
    try:
        with resume(token):
            parent.send("resumed")
            parent.recv()
    except LockLost:
        return "lost"


def test_of_many_receivers_one_gets_the_lock_of_a_sender_that_has_gone(server, spawn):
    sender = spawn(send)
    token = sender.recv()
    sender.kill()
    wait_until(lambda: get_lock("a").holders[0].renewed_ago > 1)
    assert not is_free()
    receivers = [spawn(receive, token) for _ in range(6)]
    outcomes = [receiver.recv() for receiver in receivers]
    assert sorted(outcomes) == ["lost"] * 5 + ["resumed"]
    receivers[outcomes.index("resumed")].send()
    wait_until(lambda: leftovers(server.client) == [])


@pytest.mark.slow
def test_a_living_sender_puts_the_lock_back_after_a_flush_but_only_until_it_is_resumed(
    server, spawn
):
    token = distributed_lock("a").acquire().hand_over(within=60)
    cache.clear()
    receiver = spawn(receive, token)
    assert receiver.recv() == "resumed"
    receiver.send()
    receiver.recv()
    cache.clear()
    assert is_free()


@pytest.mark.slow
@pytest.mark.parametrize("names", ["a", ["a", "b"]])
def test_a_token_outlives_a_stall_of_redis(server, threads, names):
    def try_to_resume():
        with contextlib.suppress(LockUnavailable):
            return resume(token)

    token = distributed_lock(names).acquire().hand_over(within=60)
    server.freeze()
    first_try = threads.submit(try_to_resume)
    futures.wait([first_try], 3 * TIMEOUT)
    server.thaw()
    (first_try.result() or wait_until(try_to_resume)).release()
    wait_until(lambda: list_locks() == [])


def test_a_token_outlives_the_eviction_of_the_registry(server, spawn):
    sender = spawn(send)
    token = sender.recv()
    sender.kill()
    server.client.delete("lock:")
    resume(token).release()
    assert list_locks() == []
