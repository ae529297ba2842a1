"""A fixed set of seeds. `make simulate ARGS="--on database"` runs many more."""

import logging

import pytest

from .protections import PROTECTIONS, without
from .world import simulate


@pytest.fixture(autouse=True)
def quiet(cleanup):
    logging.disable(logging.WARNING)
    cleanup.callback(logging.disable, logging.NOTSET)


@pytest.mark.slow
def test_no_promise_is_broken():
    results = [simulate(seed) for seed in range(1, 5)]
    assert not [result.story() for result in results if result.violation]
    assert sum(result.counts["grants"] for result in results) > 500


@pytest.mark.slow
def test_a_far_reader_is_brought_along_by_releases_too():
    result = simulate(50136)
    assert not result.violation, result.story()


@pytest.mark.slow
@pytest.mark.parametrize("protection", PROTECTIONS)
def test_it_fails_without_each_protection(protection):
    plot = PROTECTIONS[protection][0]
    with without(protection):
        assert any(simulate(seed, plot).violation for seed in range(1, 200))
