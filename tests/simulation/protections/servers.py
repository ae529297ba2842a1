"""The protections in the traffic with one server."""

from django_redislock.backends.redis.link import Link
from django_redislock.backends.redis.servers.replicas import Replicas

PROTECTIONS = {
    "demoted-during-wait": (
        "callers-on-both-sides-of-a-failover",
        Replicas._count,
        'info.get("role") == "slave"',
        "False",
    ),
    "replicas": (
        "callers-on-both-sides-of-a-failover",
        Link.exchange,
        "replicas.needed or",
        "False and",
    ),
    "look-up": (
        "callers-on-both-sides-of-a-failover",
        Replicas._go_on_alone,
        "not await wire.look_up()",
        "False",
    ),
}
