"""A fixed set of seeds, and checks of the simulation itself. `make simulate` runs many more."""

import logging

import pytest

from .protections import PROTECTIONS, without
from .world import simulate


@pytest.fixture(autouse=True)
def quiet(cleanup):
    logging.disable(logging.WARNING)
    cleanup.callback(logging.disable, logging.NOTSET)


@pytest.mark.parametrize(
    ("first", "count", "lua"),
    [
        (1, 10, "lua51"),
        (11, 10, "lua54"),
        pytest.param(21, 40, "lua51", marks=pytest.mark.slow),
        pytest.param(61, 20, "lua54", marks=pytest.mark.slow),
    ],
)
def test_no_promise_is_broken(first, count, lua):
    grants = 0
    for seed in range(first, first + count):
        result = simulate(seed, lua)
        assert not result.violation, result.story()
        grants += result.counts.get("grants", 0)
    assert grants > 100 * count


def test_a_seed_gives_one_history():
    first, other, again = (simulate(seed).history() for seed in (3, 4, 3))
    assert first == again != other
    assert simulate(3, "lua51").history() == first


def slow_if_left_to_chance(protection):
    plot = PROTECTIONS[protection][0]
    return protection if plot else pytest.param(protection, marks=pytest.mark.slow)


@pytest.mark.parametrize("protection", [slow_if_left_to_chance(name) for name in PROTECTIONS])
def test_it_fails_without_each_protection(protection):
    plot = PROTECTIONS[protection][0]
    with without(protection):
        seed = next(seed for seed in range(1, 500) if simulate(seed, plot=plot).violation)
    result = simulate(seed, plot=plot)
    assert not result.violation, result.story()


def test_a_failure_tells_its_seed_and_its_story():
    with without("fence-from-clock"):
        results = (simulate(seed, plot="long-restart") for seed in range(1, 500))
        failure = next(result for result in results if result.violation)
    story = failure.story().splitlines()
    assert story[0].startswith(f"Seed {failure.seed}")
    assert story[-1].startswith("fences rise")
    assert any("starts, with fence" in line for line in story)
