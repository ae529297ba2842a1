"""The search for names that the admin makes at each load."""

import pytest

from django_redislock.backends import get_backend

from ..support.operations import fill_cache


def search(server, quick):
    """What was found, and the number of SCAN commands that it took."""
    server.client.config_resetstat()
    found = get_backend().find_names(lambda name: True, quick)
    return found, server.client.info("commandstats")["cmdstat_scan"]["calls"]


@pytest.mark.slow
def test_a_quick_search_has_all_our_locks_and_does_not_grow_with_the_cache(server, take):
    ours = {f"order:{number}" for number in range(40)}
    for name in ours:
        take(name, ttl=600)
    server.client.set("lock:theirs", 1)
    assert search(server, quick=True)[0].complete

    steps = []
    for prefix in (":1:a", ":1:b"):
        fill_cache(server, prefix)
        found, calls = search(server, quick=True)
        assert (set(found.names) - {"theirs"}, found.complete) == (ours, False)
        steps.append(calls)
    whole, calls = search(server, quick=False)
    assert (set(whole.names), whole.complete) == (ours | {"theirs"}, True)
    assert steps[0] == steps[1] < calls / 2


def test_a_quick_search_stops_early_when_the_cache_is_under_our_prefix(server, take):
    take("ours", ttl=600)
    fill_cache(server, "lock:page", 10_000)
    found, _ = search(server, quick=True)
    assert "ours" in found.names
    assert (len(found.names) < 2500, found.complete) == (True, False)
