"""One address that enforces slots, as some hosts have it: here, a Cluster of one node."""

import ast
import re

import pytest
from django.core.cache import cache

from django_redislock import LockUnavailable, distributed_lock

from ....support.deployments import start_lone_node
from .support import BACKENDS_PAGE, doctor, use_beat, use_locks


def test_the_error_and_doctor_give_the_setting_that_mends_it(
    start_redis, use_redis, settings, threads, simulation
):
    use_redis(start_lone_node(start_redis).url)
    with cache.lock("a"):
        pass

    with pytest.raises(LockUnavailable) as error:
        distributed_lock("a").acquire()
    setting = re.search(r"REDISLOCK = (\{.*\}\})", str(error.value))[1]
    status, findings = doctor()
    assert (status, list(findings)) == (1, ["lock"])
    assert setting in findings["lock"]
    assert setting in BACKENDS_PAGE

    settings.REDISLOCK = ast.literal_eval(setting)
    assert doctor() == (0, {})
    use_locks(threads)
    use_beat(simulation)
