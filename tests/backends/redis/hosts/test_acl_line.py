"""The ACL line that docs/backends.md gives."""

import re

import pytest
import redis
from django.core.cache import cache

from django_redislock.cluster import ClusterConnectionFactory

from ....support.deployments import Cluster
from .support import BACKENDS_PAGE, add_user, as_user, doctor, use_beat, use_locks

[LINE] = re.findall(r"^user app .*", BACKENDS_PAGE, re.MULTILINE)


def test_it_serves_the_cache_locks_and_beat(server, use_redis, threads, simulation):
    add_user(server, LINE)
    use_redis(as_user(server.url, "password"))
    cache.set_many({"a": 1, "b": 2})
    with cache.lock("c"):
        assert cache.incr("a") == 2
    assert sorted(cache.keys("*")) == ["a", "b"]
    assert cache.delete_pattern("b*") == 1
    cache.clear()
    assert cache.get("a") is None
    assert doctor() == (0, {})
    use_locks(threads)
    use_beat(simulation)
    # Nothing was refused on the quiet, except that on 6.2 redis-py can't give its version.
    assert {entry["object"] for entry in server.client.acl_log()} <= {"client"}

    with redis.Redis.from_url(as_user(server.url, "password")) as client:
        for command in ("FLUSHALL", "CONFIG GET dir", "GET theirs", "PUBLISH theirs 1"):
            with pytest.raises(redis.exceptions.NoPermissionError):
                client.execute_command(*command.split())


@pytest.mark.slow
def test_it_serves_a_cluster_that_has_no_myid(start_redis, use_redis, threads, simulation):
    [more] = re.findall(r"`(\+cluster\|.*?)`", BACKENDS_PAGE)
    cluster = Cluster(start_redis)
    for node in cluster.nodes:
        add_user(node, f"{LINE} -cluster {more}")
    with redis.Redis.from_url(as_user(cluster.urls[0], "password")) as client:
        with pytest.raises(redis.exceptions.NoPermissionError):
            client.execute_command("CLUSTER", "MYID")
    ClusterConnectionFactory._clients.clear()
    use_redis([as_user(url, "password") for url in cluster.urls], **cluster.options)
    assert doctor() == (0, {})
    use_locks(threads)
    use_beat(simulation)


def test_it_is_in_the_syntax_of_redis_6_2():
    """There, a new user has every channel, and a pattern can't be added to that."""
    rules = LINE.split()[2:]
    assert rules.index("resetchannels") < min(n for n, r in enumerate(rules) if r[0] == "&")
    # Selectors, read and write patterns and the removal of a subcommand came with 7.0.
    assert not [rule for rule in rules if re.match(r"[(%]|-.*\|", rule)]
