"""The lease layer, with the real guard and fence, against the manual's rules."""

import logging
import re

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from django_redislock.leases.scope import Scope
from django_redislock.leases.state import LeaseState

from ...support.databases import with_tables
from .machine import Leases
from .programs import AsyncProgram, SyncProgram

PROGRAMS = {"sync": SyncProgram, "async": AsyncProgram}


@pytest.fixture
def explore(django_db_blocker, caplog):
    caplog.set_level(logging.CRITICAL, "django_redislock")
    with (
        django_db_blocker.unblock(),
        with_tables("sqlite") as database,
        with_tables("sqlite") as other,
    ):

        def explore(program, examples):
            run_state_machine_as_test(
                lambda: Leases(PROGRAMS[program](), database, other),
                settings=settings(
                    max_examples=examples,
                    stateful_step_count=30,
                    derandomize=True,
                    phases=[Phase.generate],  # with Phase.shrink, a failure takes minutes
                    deadline=None,
                    report_multiple_bugs=False,
                    suppress_health_check=list(HealthCheck),
                ),
            )

        yield explore


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("examples", [10, pytest.param(50, marks=pytest.mark.slow)])
@pytest.mark.timeout(600)
def test_programs_behave_as_the_manual_says(explore, program, examples):
    explore(program, examples)


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_finds_an_inner_block_that_frees_its_own_scopes_lock(explore, monkeypatch, program):
    monkeypatch.setattr(LeaseState, "reenter", lambda state: state)
    with pytest.raises(AssertionError) as caught:
        explore(program, 150)
    assert re.search(r"state\.(with_lease|start_generator)\(", "\n".join(caught.value.__notes__))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_it_finds_a_task_that_writes_after_its_scope_was_lost(explore, monkeypatch):
    covers = Scope.covering_state.fget
    only_while_open = property(lambda scope: covers(scope) if scope.is_open else None)
    monkeypatch.setattr(Scope, "covering_state", only_while_open)
    with pytest.raises(AssertionError) as caught:
        explore("async", 150)
    assert "write_in_task" in [entry.name for entry in caught.traceback]
