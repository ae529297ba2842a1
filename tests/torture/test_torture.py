from .rig import FAILURES, flush, torture


def test_a_short_round_of_every_fault():
    figures, _ = torture(seed=1, grants=0, seconds=120)
    assert figures["grants"] > 1000
    assert figures["fenced writes"] > 100
    assert {name: figures[name] for name in FAILURES} == dict.fromkeys(FAILURES, 0)


def test_the_checker_catches_a_plain_set_nx_lock():
    figures, _ = torture(seed=1, grants=2000, seconds=60, faults=[flush], kinds=["plain"] * 4)
    assert figures["overlaps"] > 0
    assert figures["fences that fell"] > 0
