"""Real beats run beside the previous release's, and read what any release has stored."""

import pytest
from django.core.cache import cache
from django_celery_beat.models import PeriodicTask

from django_redislock.beat.records import to_microseconds

from ..support.releases import release
from ..support.waiting import wait_until
from .programs import gaps
from .rows import add, add_one_off, add_one_off_now, admin_action, every
from .simulation import DAY, HOUR

PERIOD = 1
ENTRIES = {"cron": None, "hourly": HOUR, **{f"job {n}": PERIOD for n in range(5)}}
ONE_OFFS = [f"once {n}" for n in range(12)]


def await_tick_from(site, beat):
    def sent():
        return any(
            tick["pid"] == beat.pid for name in ENTRIES for tick in site.events(f"sent {name}")
        )

    wait_until(sent, 60)


@pytest.mark.slow
def test_a_rolling_deploy_repeats_no_tick(site, kind):
    [old] = site.start_beats(["old"], ENTRIES, code=release("0.2"), GRACE=0.2)
    await_tick_from(site, old)
    assert str(release("0.2")) in site.await_events("started")[0]["package"]
    [new] = site.start_beats(["new"], ENTRIES, GRACE=0.2)
    if kind == "database":
        for name in ONE_OFFS:
            add_one_off_now(name, delay=1)
        for name in ONE_OFFS:
            site.await_events(f"sent {name}")
    await_tick_from(site, new)
    before = len(site.events("sent job 0"))
    wait_until(lambda: cache.clear() or len(site.events("sent job 0")) >= before + 2)
    old.terminate()
    assert old.wait(60) == 0
    [successor] = site.start_beats(["old"], ENTRIES, GRACE=0.2)
    new.terminate()
    await_tick_from(site, successor)

    for n in range(5):
        assert min(gaps(site.events(f"sent job {n}"))) > PERIOD / 10
    minutes = [tick["minute"] for tick in site.await_events("sent cron")]
    assert minutes == sorted(set(minutes))
    assert site.events("sent hourly") == []
    assert {len(site.events(f"sent {name}")) for name in ONE_OFFS} == {int(kind == "database")}


@pytest.mark.parametrize("kind", ["database"])
@pytest.mark.slow
def test_the_previous_release_leaves_a_one_off_task_that_is_being_published(site):
    site.broker.client.set("slow broker", "")
    add_one_off_now("once")
    new = site.start_beat("new", {}, GRACE=0)
    site.await_events("publishing")
    site.start_beat("old", {"job": PERIOD}, code=release("0.2"), GRACE=0)
    site.await_events("sent job")
    assert site.events("sent once") == []
    site.let_go("publish")
    assert [tick["pid"] for tick in site.await_events("sent once")] == [new.pid]


def store_as_the_first_release(server, moment, *, tick=True):
    since, sender = to_microseconds(moment), '"web-1 (pid 5)"' if tick else "null"
    details = (
        f'"since": {since}, "sent": true, "runs": 1, "sent_by": {sender}, "claimant": {sender}'
    )
    record = f'{since + tick} 9999999999 {{{details}, "lead": null}}'
    server.client.hset(
        "redislock-beat:lock:", mapping={"format": 1, "epoch": 5, '["shop","job"]': record}
    )


@pytest.mark.parametrize("kind", ["database"])
@pytest.mark.parametrize("paused", ["before", "after"])
def test_a_row_that_the_first_release_sent_keeps_its_place_through_a_pause(world, server, paused):
    add(interval=every(DAY))
    PeriodicTask.objects.update(last_run_at=world.at(DAY), total_run_count=1)
    store_as_the_first_release(server, world.at(DAY))
    world.time = DAY + 100
    if paused == "before":
        admin_action("disable")
    world.start_beats(2)
    world.stop_beats()
    admin_action("disable")
    cache.clear()
    admin_action("enable")
    world.start_beats(2)
    world.run(DAY - 100, step=DAY - 100)
    assert world.sent() == [2 * DAY]


@pytest.mark.parametrize("kind", ["database"])
def test_a_row_that_was_stuck_behind_a_future_last_run_is_freed(world, server):
    add(interval=every(10))
    store_as_the_first_release(server, world.at(DAY), tick=False)
    world.start_beats(2)
    world.run(20, step=5)
    assert world.sent() == [10, 20]


@pytest.mark.parametrize("kind", ["database"])
def test_a_one_off_row_that_was_enabled_again_is_sent(world, server):
    add_one_off(world, at=5)
    store_as_the_first_release(server, world.at(5))
    world.time = 6
    world.start_beats(2)
    assert world.sent() == []  # its beat may be just about to disable the row
    world.run(120, step=60)
    assert world.sent() == [66]
