"""What children commonly do."""

import time

from django_redislock import LockLost, distributed_lock


def hold(parent, name, options=None):
    """Send the lease's id and fence, hold until told, then say how it ended."""
    try:
        with distributed_lock(name, **(options or {})) as lease:
            parent.send({"id": lease.id, "fence": lease.fence, "at": time.monotonic()})
            parent.recv()
    except LockLost:
        return "lost"
    return "released"
