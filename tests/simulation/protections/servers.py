"""The protections in the traffic with one server."""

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
        Replicas.matter,
        "self.needed > 0 or",
        "False and",
    ),
}
