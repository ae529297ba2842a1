"""The locks that are compared, each as its own docs show it, with a 30 s lease."""

import functools

import pottery
import redis.asyncio
import redis_lock
from django.conf import settings
from django.core.cache import cache
from django_redis import get_redis_connection

from django_redislock import distributed_lock

OURS = "django_redislock"
CACHE_LOCK = "cache.lock()"
REDIS_LOCK = "python-redis-lock"
RENEWING = "python-redis-lock, renewing"
POTTERY = "pottery"
ASYNC_LOCK = "redis-py's async lock"

ALL = (OURS, CACHE_LOCK, REDIS_LOCK, RENEWING, POTTERY)


def lock_maker(contender, ttl=30):
    """Returns a function from a name to a context manager that waits for the lock."""
    client = get_redis_connection()
    if contender == OURS:
        return distributed_lock if ttl == 30 else functools.partial(distributed_lock, ttl=ttl)
    if contender == CACHE_LOCK:
        return lambda name: cache.lock(name, timeout=ttl)
    if contender == POTTERY:
        return lambda name: pottery.Redlock(key=name, masters={client}, auto_release_time=ttl)
    if contender == ASYNC_LOCK:
        url = settings.CACHES["default"]["LOCATION"]
        async_client = redis.asyncio.from_url(url, max_connections=2000)
        return lambda name: async_client.lock(name, timeout=ttl)
    renewing = contender == RENEWING
    return lambda name: redis_lock.Lock(client, name, expire=ttl, auto_renewal=renewing)
