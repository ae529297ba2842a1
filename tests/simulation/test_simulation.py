"""A fixed set of seeds, and checks of the simulation itself. `make simulate` runs many more."""

import logging

import pytest

from .protections import PROTECTIONS, without
from .world import simulate


@pytest.fixture(autouse=True)
def quiet(cleanup):
    logging.disable(logging.WARNING)
    cleanup.callback(logging.disable, logging.NOTSET)


@pytest.mark.parametrize(("first", "lua"), [(1, 51), (21, 51), (41, 51), (61, 54)])
def test_no_invariant_is_broken(first, lua):
    grants = 0
    for seed in range(first, first + 20):
        result = simulate(seed, lua)
        assert not result.violation, result.story()
        grants += result.counts.get("grants", 0)
    assert grants > 2000


def test_a_seed_gives_one_history():
    first, other, again = (simulate(seed).history for seed in (3, 4, 3))
    assert first == again != other


@pytest.mark.parametrize("protection", PROTECTIONS)
def test_it_fails_without_each_protection(protection):
    plot = PROTECTIONS[protection][0]
    with without(protection):
        seed = next(seed for seed in range(1, 500) if simulate(seed, plot=plot).violation)
    result = simulate(seed, plot=plot)
    assert not result.violation, result.story()


def test_a_failure_tells_its_seed_and_its_story():
    with without("fence-from-clock"):
        failure = next(filter(lambda result: result.violation, map(simulate, range(1, 50))))
    story = failure.story().splitlines()
    assert story[0].startswith(f"Seed {failure.seed}")
    assert story[-1].startswith("fences rise")
    assert any("starts, with fence" in line for line in story)
