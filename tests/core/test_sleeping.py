"""Sleeps end on time, however little of it is left. A fault here shows once in thousands."""

import threading

import pytest

from django_redislock.backends import get_backend
from django_redislock.core.ports import BLOCKING, run_blocking
from django_redislock.core.process import keeper_of
from django_redislock.utils.threads import ThreadAlarm


def test_a_ring_is_kept_for_the_next_wait_only():
    alarm = ThreadAlarm()
    alarm.ring()
    alarm.ring()
    assert [alarm.wait(0), alarm.wait(-1)] == [True, False]


def wait_for_next_to_no_time(parent):
    for _ in range(20_000):
        run_blocking(BLOCKING.alarm().wait(1e-9))
    return "woke"


@pytest.mark.slow
def test_a_waiter_whose_time_is_nearly_up_wakes(server, spawn):
    assert spawn(wait_for_next_to_no_time).recv() == "woke"


def count_rounds_of_a_rushed_keeper(parent, rounds):
    keeper, had_round = keeper_of(get_backend()), threading.Semaphore(0)

    def round_that_is_due_again_at_once(now):
        keeper.wake()
        had_round.release()
        return 0

    keeper._round = round_that_is_due_again_at_once
    keeper.start()
    done = 0
    while done < rounds and had_round.acquire(timeout=10):
        done += 1
    return done


@pytest.mark.slow
def test_a_keeper_with_work_due_never_falls_asleep(server, spawn):
    assert spawn(count_rounds_of_a_rushed_keeper, 200_000).recv() == 200_000
