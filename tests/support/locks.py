"""Questions that tests ask about a lock."""

from django_redislock import LockBusy, distributed_lock, get_lock

# Each mode takes the name "a".
MODES = {
    "exclusive": {"key": "a"},
    "shared": {"key": "a", "shared": True},
    "semaphore": {"key": "a", "limit": 2},
    "several": {"key": ["b", "a"]},
}
HISTORY = b"django_redislock:history:"


def is_free(name="a"):
    try:
        distributed_lock(name, wait=0).acquire().release()
    except LockBusy:
        return False
    return True


def waiters(name="a"):
    return getattr(get_lock(name), "waiters", 0)


def is_granting(client):
    """Whether there is a registry, and its roll call has ended."""
    format_, roll = client.hmget("lock:", "format", "roll")
    return bool(format_ and not roll)


def counted_processes(client):
    """How many processes a roll call would begin by waiting for."""
    return client.pubsub_numsub("lock:0:all")[0][1]


def calls(client, command):
    """How often the server has run it, also from scripts."""
    return client.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)


def leftovers(client):
    """Keys and registry records beyond the registry's own bookkeeping."""
    keys = [key for key in client.scan_iter("lock:*") if key != b"lock:" and HISTORY not in key]
    records = [field for field in client.hkeys("lock:") if field.startswith((b"lock", b"ticket"))]
    return keys + records
