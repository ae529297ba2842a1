"""Redis Cluster for django-redis, which has no client for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from urllib.parse import urlparse

from django_redis.pool import ConnectionFactory
from redis.cluster import ClusterNode, RedisCluster


class ClusterConnectionFactory(ConnectionFactory):  # type: ignore[misc]
    """Set as the cache's `CONNECTION_FACTORY`. `LOCATION` names one or more nodes."""

    # Django makes a cache object for each thread, and finding the nodes is slow.
    _clients: dict[str, RedisCluster] = {}

    def connect(self, url: str) -> RedisCluster:
        if url not in self._clients:
            self._clients[url] = self.new_client([url])
        return self._clients[url]

    def disconnect(self, connection: RedisCluster) -> None:
        connection.disconnect_connection_pools()

    def client_options(self, url: str) -> dict[str, Any]:
        options = self.make_connection_params(url)
        del options["parser_class"]  # a cluster needs its own, to understand redirections
        return {**options, **self.pool_cls_kwargs, **self.redis_client_cls_kwargs}

    def new_client(self, urls: Sequence[str], **overrides: Any) -> RedisCluster:
        others = [urlparse(url) for url in urls[1:]]
        nodes = [ClusterNode(url.hostname, url.port or 6379) for url in others]
        return RedisCluster(**{"startup_nodes": nodes, **self.client_options(urls[0]), **overrides})
