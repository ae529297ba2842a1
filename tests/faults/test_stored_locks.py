"""Locks of every mode that earlier releases stored, once their processes have gone."""

import pytest

from django_redislock import distributed_lock, force_release, get_lock

from ..support.children import OtherRelease
from ..support.jobs import start_holder
from ..support.releases import COMMITS, release

MODES = {"alone": {}, "read": {"shared": True}, "pool": {"limit": 2}}


@pytest.mark.parametrize("version", COMMITS)
@pytest.mark.parametrize("mode", MODES)
def test_it_excludes_as_before_and_can_be_released(server, cleanup, version, mode):
    def spawn_old(function, *args):
        child = OtherRelease(release(version), function, *args)
        cleanup.callback(child.kill)
        return child

    old = start_holder(spawn_old, "a", {**MODES[mode], "ttl": 600})
    old.kill()

    assert [(one.id, one.pid) for one in get_lock("a").holders] == [(old.grant["id"], old.pid)]
    assert distributed_lock("a").try_acquire() is None
    with distributed_lock("a", **MODES[mode]).attempt() as beside:
        assert bool(beside) == (mode != "alone")
    assert force_release("a", old.grant["id"])
    with distributed_lock("a", wait=0) as lease:
        assert lease.fence > old.grant["fence"]
