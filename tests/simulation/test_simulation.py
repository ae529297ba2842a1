"""A fixed set of seeds, and checks of the simulation itself. `make simulate` runs many more."""

import logging
import re
import subprocess
import sys

import pytest

from .protections import FIRST_SEEDS, PROTECTIONS, without
from .world import simulate


@pytest.fixture(autouse=True)
def quiet(cleanup):
    logging.disable(logging.WARNING)
    cleanup.callback(logging.disable, logging.NOTSET)


@pytest.mark.parametrize(
    ("first", "lua"),
    [
        (1, "lua51"),
        pytest.param(21, "lua51", marks=pytest.mark.slow),
        pytest.param(61, "lua54", marks=pytest.mark.slow),
    ],
)
def test_no_promise_is_broken(first, lua):
    grants = 0
    for seed in range(first, first + 20):
        result = simulate(seed, lua)
        assert not result.violation, result.story()
        grants += result.counts.get("grants", 0)
    assert grants > 2000


@pytest.mark.slow
def test_a_seed_gives_one_history():
    first, other, again = (simulate(seed).history() for seed in (3, 4, 3))
    assert first == again != other
    assert simulate(3, "lua51").history() == first


@pytest.mark.slow
@pytest.mark.parametrize("protection", PROTECTIONS)
def test_it_fails_without_each_protection(protection):
    plot = PROTECTIONS[protection][0]
    first = FIRST_SEEDS.get(protection, 1)
    with without(protection):
        seed = next(
            seed for seed in range(first, first + 500) if simulate(seed, plot=plot).violation
        )
    result = simulate(seed, plot=plot)
    assert not result.violation, result.story()


@pytest.mark.slow
def test_a_failure_tells_its_seed_and_its_story():
    with without("lost-message"):
        results = (simulate(seed, plot="revocation") for seed in range(1, 500))
        failure = next(result for result in results if result.violation)
    story = failure.story().splitlines()
    assert story[0].startswith(f"Seed {failure.seed}")
    assert story[-1].startswith("one holder")
    assert any("starts, with fence" in line for line in story)


def run_the_runner(*options):
    command = [sys.executable, "-m", "tests.simulation", "--jobs=1", "--plot=crowd", *options]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.slow
def test_the_runner_goes_on_past_a_seed_that_fails():
    run = run_the_runner("--without=first-in-first-out", "--failures=3")
    assert len(re.findall(r"^Seed \d+ fails. queue order", run.stdout, re.MULTILINE)) == 3
    assert " 3  seeds that failed" in run.stdout
    assert run.returncode == 1


@pytest.mark.slow
def test_the_runner_gives_its_totals_when_its_time_is_up():
    run = run_the_runner("--seconds=0")
    assert re.search(r"^Seeds 1 to 1,.* [1-9]\d*  grants$", run.stdout, re.DOTALL | re.MULTILINE)
    assert run.returncode == 0
