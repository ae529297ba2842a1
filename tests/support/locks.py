"""Questions that tests ask about a lock."""

from django_redislock import LockBusy, distributed_lock, get_lock

from .waiting import wait_until

# Each mode takes the name "a".
MODES = {
    "exclusive": {"key": "a"},
    "shared": {"key": "a", "shared": True},
    "semaphore": {"key": "a", "limit": 2},
    "several": {"key": ["b", "a"]},
}
HISTORY = b"django_redislock:history:"
# The shortest real lease that a test may need to survive. It outlasts a stall of over a second.
SHORT_TTL = 3


def in_each_mode(**options):
    """A lock of each mode, by its name, so that one wait serves them all."""
    locks = {}
    for name, mode in MODES.items():
        key = name if mode["key"] == "a" else [f"{name} too", name]
        locks[name] = distributed_lock(**{**mode, "key": key}, **options)
    return locks


def is_free(name="a"):
    try:
        distributed_lock(name, wait=0).acquire().release()
    except LockBusy:
        return False
    return True


def wait_until_held_for(seconds, name="a"):
    wait_until(lambda: get_lock(name).holders[0].held_for > seconds, seconds + 20, pause=0.05)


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
