"""Work is skipped only for a holder that is alive or has succeeded."""

import asyncio

import pytest

from django_redislock import LockBusy, distributed_lock, get_lock
from django_redislock.backends import get_backend
from django_redislock.leases.busy import SecondChance
from django_redislock.testing import held_elsewhere

from ..support.jobs import start_holder
from ..support.locks import SHORT_TTL
from ..support.waiting import wait_until


def run(name="a", **options):
    return distributed_lock(name, on_busy="skip", **options)(lambda: "ran")()


def arun(name="a", **options):
    return asyncio.run(distributed_lock(name, on_busy="skip", **options)(asyncio.sleep)(0, "ran"))


@pytest.mark.parametrize("job", [run, arun])
@pytest.mark.parametrize("mode", [{}, {"limit": 1}])
def test_a_killed_holders_lease_is_waited_out(server, spawn, job, mode):
    start_holder(spawn, options={"ttl": 1, **mode}).kill()
    assert job(**mode) == "ran"


@pytest.mark.slow
def test_so_is_that_of_one_that_is_connected_and_no_longer_renews(server, spawn):
    start_holder(spawn, options={"ttl": 3}).freeze()
    wait_until(lambda: not (lock := get_lock("a")) or lock.holders[0].renewed_ago > 1.5)
    assert run() == "ran"


@pytest.mark.slow
def test_a_flush_late_in_that_wait_is_no_outage(server, spawn, threads):
    start_holder(spawn, options={"ttl": 25}).kill()
    job = threads.submit(run)
    wait_until(lambda: get_lock("a").holders[0].expires_in < 17, 30)
    server.client.flushall()
    assert job.result() == "ran"


def test_a_lease_that_outlasts_both_wait_and_ttl_is_an_error(server, spawn):
    start_holder(spawn, options={"ttl": 600}).kill()
    with pytest.raises(LockBusy, match="neither done nor skipped"):
        run()


def test_a_longer_wait_counts(server, use_redis, spawn):
    start_holder(spawn, options={"ttl": 2}).kill()
    use_redis(server.url, lock={"TTL": 0.1})
    assert run(wait=30, ttl=30) == "ran"


def test_of_two_that_wait_it_out_one_runs(server, spawn, threads):
    start_holder(spawn, options={"ttl": 1}).kill()

    @distributed_lock("a", on_busy="skip")
    def job():
        return wait_until(lambda: any(one.done() for one in runs))

    runs = []
    runs += [threads.submit(job) for _ in range(2)]
    assert {one.result() for one in runs} == {None, True}


@pytest.mark.parametrize("mode", [{}, {"shared": True}])
def test_a_live_holder_is_skipped_for_on_the_first_reply(server, spawn, mode, monkeypatch):
    start_holder(spawn, options={"ttl": 600, **mode})
    assert run("b") == "ran"
    monkeypatch.setattr(SecondChance, "_inspect", lambda *args: pytest.fail("it asked again"))
    assert run() is None


def test_one_live_reader_is_enough(server, spawn):
    dead = start_holder(spawn, options={"ttl": 600, "shared": True})
    with held_elsewhere("a", shared=True):
        dead.kill()
        assert run() is None


def succeed(parent):
    distributed_lock("a", min_hold=9).acquire().release()


def test_a_run_that_succeeded_and_exited_is_skipped_for(server, spawn):
    (child := spawn(succeed)).recv()
    child.kill()
    assert run() is None


def test_another_programs_key_is_skipped_for(server):
    server.client.set("lock:a", "theirs")
    assert run() is None


@pytest.mark.slow
def test_without_a_subscription_a_renewal_shows_that_the_holder_lives(server, spawn):
    server.client.execute_command("ACL", "SETUSER", "default", "resetchannels")
    holder = start_holder(spawn, options={"ttl": SHORT_TTL})
    assert run() is None
    holder.kill()
    assert run() == "ran"


def test_an_on_busy_function_is_not_kept_waiting(server, spawn):
    start_holder(spawn, options={"ttl": 600}).kill()
    assert distributed_lock("a", on_busy=lambda busy: "busy")(lambda: "ran")() == "busy"


def test_an_outage_that_begins_while_the_holder_is_looked_at_is_an_outage(
    server, spawn, monkeypatch
):
    backend = get_backend()

    def kill_and_inspect(names):
        monkeypatch.undo()
        server.kill()
        return backend.inspect(names)

    start_holder(spawn).kill()
    wait_until(lambda: get_lock("a").holders[0].alive is False)
    monkeypatch.setattr(backend, "inspect", kill_and_inspect)
    assert run(on_unavailable="run") == "ran"
