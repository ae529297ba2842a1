"""The protections in the traffic with one server."""

from django_redislock.backends.redis.link import Link
from django_redislock.redis_client import errors
from django_redislock.redis_client.replicas import Replicas

PROTECTIONS = {
    "look-up": (
        "failover-while-going-on-alone",
        Replicas._go_on_alone,
        "not await wire.look_up()",
        "False",
    ),
    "look-up-is-fresh": (
        "failover-while-going-on-alone",
        Replicas._go_on_alone,
        "began - _FRESH_FOR",
        "began - 60",
    ),
    "going-on-alone": (None, Replicas._after_failed_wait, "if self._strict:", "if True:"),
    "busy-is-no-refusal": (None, errors._of_reply, "return Slow(", "return Refused("),
    "replicas": (
        "callers-on-both-sides-of-a-failover",
        Link._call_with_extras,
        "any(map(_must_reach_replicas, requests))",
        "False",
    ),
}
