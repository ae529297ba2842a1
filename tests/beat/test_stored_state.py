"""What a real beat of each earlier release leaves in Redis, and in its file or rows."""

import pytest

from django_redislock.beat.ticks import list_ticks

from ..support.releases import COMMITS, release
from .simulation import HOUR


@pytest.mark.slow
@pytest.mark.parametrize("version", COMMITS)
def test_a_new_beat_goes_on_from_it(site, version):
    entries = {"slowed": 1, "quick": 1}
    [old] = site.start_beats(["schedule"], entries, code=release(version), GRACE=0.2)
    assert str(release(version)) in site.await_events("started")[0]["package"]
    for name in entries:
        site.await_events(f"sent {name}")
    old.terminate()
    assert old.wait(60) == 0
    stored, sent = {tick.entry: tick for tick in list_ticks()}, site.events("sent slowed")
    assert f"pid {old.pid}" in stored["slowed"].sent_by

    [new] = site.start_beats(["schedule"], {**entries, "slowed": HOUR}, GRACE=0.2)
    assert site.await_more("sent quick", 2)[-1]["pid"] == new.pid
    assert site.events("sent slowed") == sent
    assert stored["slowed"] in list_ticks()
