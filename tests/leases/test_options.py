"""The options of `distributed_lock`."""

import asyncio
import functools
import inspect
import math
import weakref
from datetime import timedelta

import pytest

from django_redislock import InvalidLock, LockBusy, LockUnavailable, distributed_lock, get_lock
from django_redislock.leases.options import check_options
from django_redislock.testing import fake_locks, held_elsewhere

from ..support.logs import own_records
from ..support.servers import free_port

pytestmark = pytest.mark.usefixtures("redislock")


@pytest.mark.parametrize("option", ["ttl", "wait", "min_hold", "max_hold", "stuck_after"])
@pytest.mark.parametrize(
    ("value", "fix"),
    [
        (-1, "at least"),
        (-math.inf, "at least"),
        (timedelta(seconds=-1), "at least"),
        (math.nan, "a number of seconds or a timedelta"),
        ("5 minutes", "a number of seconds or a timedelta"),
        (True, "a number of seconds or a timedelta"),
        ([1], "a number of seconds or a timedelta"),
    ],
)
def test_a_bad_duration_is_refused_at_once(option, value, fix):
    with pytest.raises(InvalidLock, match=f"^{option} must be {fix}"):
        distributed_lock("a", **{option: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ttl": 0}, "ttl must be at least 0.01"),
        ({"max_hold": 0}, "max_hold must be at least 0.01"),
        ({"ttl": math.inf}, "ttl must be finite"),
        ({"min_hold": math.inf}, "min_hold must be finite"),
        ({"min_hold": 2, "max_hold": 1}, r"min_hold \(2 s\) must not be longer than max_hold"),
        ({"shared": True, "limit": 2}, "Use one of them"),
        ({"limit": 0}, "limit must be a whole number from 1"),
        ({"limit": 1.5}, "limit must be a whole number"),
        ({"limit": True}, "limit must be a whole number"),
        ({"shared": "no"}, "shared must be True or False, not 'no'"),
        ({"until_commit": None}, "until_commit must be True or False, not None"),
        ({"on_busy": "ignore"}, "on_busy must be 'raise', 'skip', 'retry' or a callable"),
        ({"on_busy": "skip", "wait": math.inf}, "on_busy would never apply"),
        ({"on_lost": "ignore"}, "on_lost must be 'raise' or 'log'"),
        ({"fenced": 1}, "fenced must be True, False or an alias"),
        ({"fenced": ""}, "fenced must be True, False or an alias"),
        ({"fenced": True, "shared": True}, "leave out shared and limit"),
        ({"fenced": True, "limit": 2}, "leave out shared and limit"),
        ({"fenced": True, "on_lost": "log"}, "on_lost='log' allows them"),
        ({"fenced": True, "until_commit": False}, "leave out until_commit=False"),
        ({"using": None}, "using must be an alias"),
    ],
)
def test_a_bad_or_contradictory_option_is_refused_at_once(options, message):
    with pytest.raises(InvalidLock, match=message):
        distributed_lock("a", **options)


@pytest.mark.parametrize(("ttl", "seconds"), [(90, 90), (90.5, 90.5), (timedelta(minutes=2), 120)])
def test_a_duration_is_seconds_or_a_timedelta(ttl, seconds):
    with distributed_lock("a", ttl=ttl, wait=math.inf):
        assert get_lock("a").holders[0].ttl == seconds


def test_on_busy_needs_a_decorator():
    with pytest.raises(InvalidLock, match="catch LockBusy"), distributed_lock("a", on_busy="skip"):
        pytest.fail("it ran")


@pytest.fixture(params=["sync", "async"])
def run(request):
    """Call `body`, decorated as a plain or an async function."""

    def run(lock, body, *args, **kwargs):
        async def async_body(*args, **kwargs):
            return body(*args, **kwargs)

        if request.param == "sync":
            return lock(body)(*args, **kwargs)
        return asyncio.run(lock(async_body)(*args, **kwargs))

    return run


def test_skip_does_not_wait_and_logs_the_holder(run, caplog):
    with fake_locks(WAIT=math.inf), held_elsewhere("a"):
        assert run(distributed_lock("a", on_busy="skip"), lambda: "ran") is None
    assert "Lock 'a' is held by elsewhere on " in own_records(caplog)[-1].getMessage()
    assert (own_records(caplog)[-1].name, own_records(caplog)[-1].levelname) == (
        "django_redislock",
        "WARNING",
    )


def test_a_callable_supplies_the_result(run):
    lock = distributed_lock("a", on_busy=lambda error, x, y: (error.holder.label, x, y))
    assert run(lock, lambda x, y: "ran", 1, y=2) == "ran"
    with held_elsewhere("a"):
        assert run(lock, lambda x, y: "ran", 1, y=2) == ("elsewhere", 1, 2)


async def answer_later(error):
    return error.name


def test_an_async_function_may_have_an_async_on_busy():
    with held_elsewhere("a"):
        job = distributed_lock("a", on_busy=answer_later)(functools.partial(asyncio.sleep, 0))
        assert asyncio.run(job()) == "a"


def test_on_busy_does_not_answer_for_the_body(run):
    with held_elsewhere("b"), pytest.raises(LockBusy):
        run(distributed_lock("a", on_busy="skip"), lambda: distributed_lock("b", wait=0).acquire())


def test_on_busy_does_not_answer_for_an_outage(run, use_redis):
    use_redis(f"redis://127.0.0.1:{free_port()}/0")
    with pytest.raises(LockUnavailable):
        run(distributed_lock("a", on_busy="skip"), lambda: "ran")


def test_no_on_busy_function_is_kept_for_the_next_lock():
    def answer(*args):
        pass

    kept = weakref.ref(answer)
    distributed_lock("a", on_busy=answer)
    del answer
    assert kept() is None


def test_the_checks_have_the_same_parameters_and_defaults_as_the_public_function():
    """They are passed by position, and `@unique` gets its defaults from the checks."""
    _, *public = inspect.signature(distributed_lock).parameters.values()
    checked = inspect.signature(check_options).parameters.values()
    assert [(one.name, one.default) for one in checked] == [(o.name, o.default) for o in public]
