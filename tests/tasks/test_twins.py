"""A run that is late gets a spare message, and only one of its messages does the work."""

import pytest
from celery.exceptions import Ignore

from django_redislock import LockBusy, get_lock, list_locks
from django_redislock.tasks import enqueue_once, marks, unique
from django_redislock.testing import held_elsewhere

pytestmark = pytest.mark.usefixtures("redislock")

MARK = "a#queued:reindex"


@pytest.fixture
def bodies():
    """What the next runs do."""
    return []


@pytest.fixture
def reindex(queue, bodies):
    @queue.task(name="reindex")
    @unique("a", delay=0.001)
    def reindex():
        return bodies.pop(0)() if bodies else "ran"

    return reindex


@pytest.fixture
def ask_late(reindex, monkeypatch):
    def ask():
        with monkeypatch.context() as patch:
            patch.setattr(marks, "LATE_AFTER", -1)
            return enqueue_once(reindex)

    return ask


@pytest.mark.usefixtures("any_backend")
@pytest.mark.parametrize("first", [0, 2])
def test_whichever_twin_comes_first_does_the_work_for_one_result(queue, reindex, ask_late, first):
    results = [enqueue_once(reindex), ask_late(), ask_late()]
    assert enqueue_once(reindex) is None
    assert len({result.id for result in results}) == 1
    assert [bool(message["eta"]) for message in queue] == [True, False, False]
    assert get_lock(MARK).holders[0].label == f"request for reindex[{results[0].id}], sent 3 times"
    queue.rotate(-first)
    assert queue.run_next() == "ran"
    assert [type(queue.run_next()) for _ in range(2)] == [Ignore] * 2
    [record] = list_locks()
    assert (record.name, record.resting) == (f"{MARK}@run:{results[0].id}", True)
    assert not queue


def test_each_spare_waits_twice_as_long_as_the_last(queue, reindex, ask_late, monkeypatch):
    enqueue_once(reindex)
    for lateness in (15, 30, 60):
        for seconds, sends in [(lateness - 1, False), (lateness + 1, True)]:
            monkeypatch.setattr(marks.Mark, "_latest_start", lambda *args, s=seconds: -s)
            assert bool(enqueue_once(reindex)) is sends


@pytest.mark.parametrize(
    ("since_first", "since_last", "sends"), [(21, 10, True), (19, 10, False), (50, 4, False)]
)
def test_requests_do_not_postpone_a_stuck_run_until_max_delay(
    queue, monkeypatch, since_first, since_last, sends
):
    task = queue.task(name="settle")(unique("a", delay=5, max_delay=600)(lambda: None))
    enqueue_once(task)
    monkeypatch.setattr(marks.Mark, "_latest_start", lambda *args: 600 - since_first)
    monkeypatch.setattr(marks.Mark, "_due_in", lambda *args: 5 - since_last)
    assert bool(enqueue_once(task)) is sends


def test_a_spare_does_not_share_the_fate_of_a_message_that_has_expired(queue, reindex, monkeypatch):
    monkeypatch.setattr(marks, "LATE_AFTER", -1)
    first, spare = (enqueue_once(reindex.s().set(expires=60)) for _ in range(2))
    assert first.id != spare.id


def test_a_twin_runs_if_the_first_has_failed(queue, reindex, ask_late, bodies):
    enqueue_once(reindex)
    ask_late()
    bodies.append(lambda: 1 / 0)
    assert isinstance(queue.run_next(), ZeroDivisionError)
    assert queue.run_next() == "ran"


def test_a_twin_that_comes_in_mid_run_waits_and_hides_no_request(
    queue, reindex, ask_late, bodies, threads
):
    def body():
        assert isinstance(threads.submit(queue.run_next).result(60), Ignore)
        return enqueue_once(reindex)

    enqueue_once(reindex)
    ask_late()
    bodies.append(body)
    later_request = queue.run_next()
    assert isinstance(queue.run_next(), Ignore)
    assert enqueue_once(reindex) is None
    assert [message["id"] for message in queue] == [later_request.id]
    assert queue.run_next() == "ran"


def test_twins_that_come_back_still_run_once(queue, reindex, ask_late):
    enqueue_once(reindex)
    ask_late()
    with held_elsewhere("a"):
        for _ in range(4):
            queue.run_next()
            assert enqueue_once(reindex) is None
    assert (queue.run_next(), type(queue.run_next()), list(queue)) == ("ran", Ignore, [])


def test_a_twin_that_has_set_a_mark_anew_never_steps_aside(queue, reindex, ask_late):
    enqueue_once(reindex)
    ask_late()
    queue.expire(queue[0])  # which takes the mark with it
    with held_elsewhere("a"):
        assert isinstance(queue.run_next(), LockBusy)
    assert enqueue_once(reindex) is None
    assert [queue.run_next(), queue.run_next()] == ["ran", "ran"]


def test_a_run_that_sends_itself_again_is_not_taken_for_its_twin(queue, reindex, ask_late, bodies):
    enqueue_once(reindex)
    ask_late()
    queue.popleft()
    bodies.append(lambda: reindex.signature_from_request().apply_async())
    queue.run_next()
    assert queue.run_next() == "ran"
