"""From a `LOCATION`, or an alias in `CACHES`, to the servers behind it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from django.conf import settings
from django.core.cache import caches
from django.core.cache.backends.redis import RedisCache as BuiltInRedisCache
from django.utils.module_loading import import_string
from django_redis.cache import RedisCache
from django_redis.client import ShardClient
from redis import Redis
from redis.cluster import RedisCluster
from redis.exceptions import RedisClusterException
from redis.sentinel import SentinelConnectionPool

from ..cluster import ClusterConnectionFactory
from ..conf import DATABASE_BACKEND, Config
from ..exceptions import LockMisconfigured
from ..utils.text import printable
from .cluster import ClusterPrimaries
from .sentinel import SentinelPrimary
from .server import bounded_timeouts
from .topology import FixedServers, Topology

_OTHER_CLUSTER_CLIENT = (
    "it makes a Redis Cluster client of its own, which locks can't use. Set CONNECTION_FACTORY to "
    "'django_redislock.cluster.ClusterConnectionFactory', or to a subclass of that."
)


def topology_of_cache(config: Config) -> Topology:
    """Opens no connection."""
    where = f"REDISLOCK[{config.alias!r}] uses "
    where += "a LOCATION of its own" if config.location else f"the cache {config.cache!r}"
    if not config.location and config.cache not in settings.CACHES:
        raise LockMisconfigured(f"{where}, which is not in CACHES. Add it, or set CACHE.")
    try:
        topology = _of_location(config) if config.location else _of_cache(config)
    except Exception as error:  # settings name classes, and those may raise anything
        cause = _OTHER_CLUSTER_CLIENT if isinstance(error, RedisClusterException) else str(error)
        raise LockMisconfigured(
            f"{where}, whose settings are faulty: {printable(cause)}"
        ) from error
    if topology is None:
        kind = settings.CACHES[config.cache]["BACKEND"].rpartition(".")[2]
        alias = json.dumps(config.alias)
        raise LockMisconfigured(
            f"{where}, which is a {kind}, not Redis. Add one of these lines to the settings.\n"
            "To keep locks in the project's database, with no Redis (then run migrate):\n"
            f'    REDISLOCK = {{{alias}: {{"BACKEND": "{DATABASE_BACKEND}"}}}}\n'
            "To use Redis, with its URL:\n"
            f'    REDISLOCK = {{{alias}: {{"LOCATION": "redis://127.0.0.1:6379/0"}}}}'
        )
    return topology


def _of_location(config: Config) -> Topology:
    # SentinelClient makes its two locations from one, and only if that is text.
    location = config.location[0] if len(config.location) == 1 else list(config.location)
    client = RedisCache(location, {"OPTIONS": dict(config.options)}).client
    # django-redis shares pools by URL, so we and a cache would get each other's options.
    factory = client.connection_factory
    factory.get_or_create_connection_pool = factory.get_connection_pool
    return _of_django_redis(config, client, config.location)


def _of_cache(config: Config) -> Topology | None:
    """None if the cache is not one of the Redis caches that we know."""
    given = settings.CACHES[config.cache]
    if "BACKEND" not in given:
        raise ValueError("it has no 'BACKEND'. The keys of a cache's settings are in capitals.")
    if not issubclass(import_string(given["BACKEND"]), RedisCache | BuiltInRedisCache):
        return None
    if not (location := given.get("LOCATION")):
        raise ValueError("its 'LOCATION' is missing or empty. Give the URL of a Redis server.")
    cache: Any = caches.create_connection(config.cache)
    if isinstance(cache, RedisCache):
        urls = location.split(",") if isinstance(location, str) else list(location)
        return _of_django_redis(config, cache.client, urls)
    # The built-in cache has no public way to its client.
    return _of_pool(config, _pool_of(cache._cache.get_client(write=True)))


def _of_django_redis(config: Config, client: Any, urls: Sequence[str]) -> Topology:
    factory = client.connection_factory
    if isinstance(factory, ClusterConnectionFactory):
        options = factory.client_options(urls[0])
        if not options.get("ssl"):  # check them on a plain client: a cluster's connects at once
            tls = {name: value for name, value in options.items() if name.startswith("ssl_")}
            _pool_of(Redis.from_url(urls[0], **tls))
        timeouts = bounded_timeouts(options)
        return ClusterPrimaries(config.key_prefix, lambda: factory.new_client(urls, **timeouts))
    if isinstance(client, ShardClient):
        pools = {url: _pool_of(server) for url, server in client.connect().items()}
        return FixedServers(config.key_prefix, pools, client.get_server_name)
    return _of_pool(config, _pool_of(client.get_client(write=True)))


def _pool_of(client: Any) -> Any:
    if isinstance(client, RedisCluster):
        raise ValueError(_OTHER_CLUSTER_CLIENT)
    pool = client.connection_pool
    try:
        # A pool accepts any option, and a connection rejects wrong ones. This one is never opened.
        pool.connection_class(**pool.connection_kwargs)
    except TypeError as error:
        raise ValueError(
            f"{error}. Take it out of OPTIONS or the URL. An ssl_ option needs a rediss:// URL, "
            "and one in capitals needs the BACKEND 'django_redis.cache.RedisCache'."
        ) from error
    return pool


def _of_pool(config: Config, pool: Any) -> Topology:
    if isinstance(pool, SentinelConnectionPool):
        return SentinelPrimary(config.key_prefix, pool)
    return FixedServers(config.key_prefix, {"": pool})
