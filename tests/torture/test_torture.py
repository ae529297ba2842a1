import pytest

from .faults import flush
from .history import check_turns
from .rig import DURATIONS, FAILURES, RIGS, torture


@pytest.mark.slow
@pytest.mark.parametrize("on", RIGS)
def test_a_short_round_of_every_fault(on, django_db_blocker):
    with django_db_blocker.unblock():
        figures, _ = torture(seed=1, grants=0, seconds=120, on=on, durations=DURATIONS[:2])
    assert figures["grants"] > 1000
    assert figures["fenced writes"] > 100
    assert {name: figures[name] for name in FAILURES} == dict.fromkeys(FAILURES, 0)


@pytest.mark.slow
def test_the_checker_catches_a_plain_set_nx_lock():
    figures, _ = torture(
        seed=1, grants=1000, seconds=60, faults=[flush], kinds=["plain"] * 4, durations=[0]
    )
    assert figures["overlaps"] > 0
    assert figures["fences that fell"] > 0


def test_the_checker_catches_an_overtaken_holder_that_was_not_told():
    def check(ending):
        earlier = {"fence": 1, "entered": 1, "left": 4, "sure": False, "ending": ending}
        later = {"fence": 2, "entered": 2, "left": 3, "sure": True, "ending": "success"}
        return +check_turns([{"key": ["a"], **turn} for turn in (earlier, later)], [])

    assert check("success") == {"overtaken and not told": 1}
    assert check("lost") == {"overtaken and told": 1}
