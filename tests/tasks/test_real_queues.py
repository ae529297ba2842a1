"""What only a real queue does to a task, under Sentry's SDK."""

import collections
import threading

import pytest

from django_redislock import distributed_lock, get_lock, list_locks

from ..support.locks import is_free
from ..support.releases import release
from ..support.waiting import wait_until
from ..torture.queues.history import History
from ..torture.queues.rig import torture
from ..torture.queues.sites import CelerySite, DjangoSite

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sites():
    """Starts each when it is first asked for."""
    started = {}

    def site_on(broker):
        if broker not in started:
            site = started[broker] = CelerySite(broker).__enter__()
            site.start_worker("prefork", 2)
            site.start_worker("threads", 3)
            site.await_workers()
        return started[broker]

    yield site_on
    for site in started.values():
        site.close()


@pytest.fixture
def site(request, sites, use_redis):
    site = sites(getattr(request, "param", "redis"))
    use_redis(site.locks.url)
    site.board.client.delete("history")
    return site


def await_done(site, job, runs=1):
    """And check all that a history can show."""
    site.await_events("succeeded", job, runs)
    assert not any(History(site.history(job=job)).violations().values())


def test_under_a_tracer_the_request_after_a_run_is_sent(site):
    for runs in (1, 2):
        assert site.request("unique", "traced")
        await_done(site, "unique traced", runs)


def test_a_full_sync_is_not_merged_into_a_plain_one(site):
    with distributed_lock("unique:sync"):
        sent = [site.request("unique", "sync", special=full) for full in (False, True) * 2]
        sent.append(site.request("unique", "sync", job="only the arguments differ"))
    assert list(map(bool, sent)) == [True, True, False, False, True]
    for job in ("unique sync", "unique sync special", "only the arguments differ"):
        await_done(site, job)


@pytest.mark.versions
@pytest.mark.parametrize("site", ["redis", "quorum"], indirect=True)
def test_the_same_message_comes_back_again_and_again(site):
    """Three pauses of a few seconds take it through one of RabbitMQ's delay queues twice."""
    with distributed_lock("impatient:same"):
        site.request("impatient", "same", special=True, job="same", flow="chain")
        site.await_events("received", "same", 4)
    site.await_events("followed", "same")
    await_done(site, "same")


def test_a_broadcast_runs_once_on_each_worker(site):
    with distributed_lock("retry:all"):
        site.request("retry", "all", job="all", queue="everyone")
        wait_until(lambda: get_lock("retry:all").waiters == 2, pause=0.05)
    site.await_events("succeeded", "all", 2)
    assert [len(site.history(event, "all")) for event in ("received", "began")] == [2, 2]


def test_a_backlog_takes_one_worker_and_holds_up_no_other_name(site):
    def look_at_the_line():
        in_line.append(get_lock("retry:backlog").waiters)
        return site.history("succeeded", "other")

    in_line = []
    jobs = [f"backlog {number}" for number in range(8)]
    with distributed_lock("retry:backlog"):
        for job in jobs:
            site.request("retry", "backlog", job=job, seconds=0.1)
        site.request("retry", "other", job="other")
        wait_until(look_at_the_line, 60, pause=0.02)
    assert max(in_line) <= 1
    for job in jobs:
        await_done(site, job)
    deliveries = collections.Counter(event["job"] for event in site.history("received"))
    assert max(deliveries.values()) <= 12


@pytest.mark.parametrize("kind", ["retry", "unique"])
def test_a_task_gets_its_turn_among_callers_that_wait(site, threads, cleanup, kind):
    name = f"{kind}:turns"
    stop = threading.Event()
    cleanup.callback(stop.set)

    def take_turns():
        while not stop.is_set():
            with distributed_lock(name, wait=60):
                wait_until(lambda: get_lock(name).waiters or stop.is_set(), pause=0.05)

    rivals = [threads.submit(take_turns) for _ in range(2)]
    wait_until(lambda: get_lock(name))
    site.request(kind, "turns", job="turns")
    await_done(site, "turns")
    assert not any(rival.done() for rival in rivals)
    stop.set()
    for rival in rivals:
        rival.result(60)


@pytest.mark.versions
def test_a_second_delivery_does_not_skip_for_itself(site):
    site.request("skip", "own", job="twice", seconds=None, flow="chain")
    site.await_events("began", "twice")
    site.sender.call("deliver_again", 1)
    wait_until(lambda: len(site.history("received")) > 2 or site.history("succeeded"), pause=0.05)
    assert (site.history("succeeded"), site.history("followed")) == ([], [])
    site.let_go("twice", runs=2)
    site.await_events("followed", "twice")
    await_done(site, "twice")


def test_a_handed_over_task_that_is_delivered_again_finishes(site):
    site.request("handed", "import", job="import", seconds=None)
    site.await_events("began", "import")
    site.sender.call("deliver_again", 1)
    wait_until(lambda: get_lock("handed:import").waiters, pause=0.05)
    site.let_go("import", runs=2)
    await_done(site, "import", runs=2)
    assert is_free("handed:import")


def test_a_handed_over_task_that_is_retried_finishes(site):
    site.board.client.set("fail once retried", "")
    site.request("handed", "retried", job="retried")
    await_done(site, "retried")
    assert [len(site.history(event, "retried")) for event in ("received", "began")] == [2, 1]
    assert is_free("handed:retried")


def test_a_run_gets_past_a_worker_that_is_stopped_or_killed_and_a_deep_queue_gives_one(site):
    def ask(name):
        return site.request("unique", name, queue=name)

    stopped, killed = (site.start_worker("prefork", 1, ["-Q", q]) for q in ("stopped", "killed"))
    for name in ("stopped", "killed"):
        site.request("retry", f"long {name}", job=f"long {name}", seconds=None, queue=name)
        site.await_events("began", f"long {name}")
    results = {name: ask(name) for name in ("stopped", "killed", "deep")}
    for name in ("stopped", "killed"):
        site.await_events("received", f"unique {name}")
    stopped.terminate()
    killed.crash()

    for name, result in results.items():
        assert wait_until(lambda n=name: ask(n), 60, pause=0.5) == result
    idle = site.start_worker("solo", 1, ["-Q", ",".join(results)])
    for name in results:
        site.await_events("succeeded", f"unique {name}")
    assert stopped.poll() is None

    site.let_go("long stopped")
    stopped.wait(60)  # it gives its message back
    wait_until(lambda: idle.log.read_text().count(" ignored") == 2, pause=0.1)
    idle.crash()
    assert [len(site.history("began", f"unique {name}")) for name in results] == [1, 1, 1]


def test_in_a_rolling_deploy_each_release_takes_over_the_others_messages_and_marks(site):
    def start_worker(code):
        return site.start_worker("solo", 1, ["-Q", "deploy"], code=code)

    old_code = release("0.3")
    old_sender = site.start_sender(old_code)
    worker = start_worker(old_code)
    turns = [("up", site.sender, old_sender, None), ("down", old_sender, site.sender, old_code)]
    for job, first_sender, second_sender, next_code in turns:
        name = f"whole:a:{job}:0"
        with distributed_lock(name):
            assert first_sender.call("request", "whole", "a", job=job)
            assert not second_sender.call("request", "whole", "a", job=job)
            site.await_events("received", job, 2)
            worker.terminate()
            worker.wait(60)
            assert not second_sender.call("request", "whole", "a", job=job)
        worker = start_worker(next_code)
        site.await_events("succeeded", job)
        assert (len(site.history("began", job)), list_locks(f"{name}*")) == (1, [])
    worker.crash()
    old_sender.crash()


@pytest.mark.parametrize("queue", ["celery", "django-tasks"])
def test_a_short_run_of_the_check(queue):
    with CelerySite("classic") if queue == "celery" else DjangoSite() as site:
        _, violations, _ = torture(site, seed=1, seconds=8)
    assert not any(violations.values()), violations
