"""What children commonly do."""

import contextlib
import ctypes
import resource
import select
import struct
import threading
import time

from django_redislock import LockBusy, LockLost, distributed_lock, list_locks

STALL, GO_ON = "stall", "go on"


def hold(parent, name, options=None):
    """Send the lease's id and fence, hold until told, then say how it ended.

    Sent STALL, it stalls until the next message. That is GO_ON if it is to keep the lock.
    """
    try:
        with distributed_lock(name, **(options or {})) as lease:
            parent.send({"id": lease.id, "fence": lease.fence, "at": time.monotonic()})
            while (message := parent.recv()) in (STALL, GO_ON):
                if message == STALL:
                    stall(parent)
    except LockLost:
        return "lost"
    return "released"


def stall(parent):
    """Keep the GIL, as a long C call does, until the parent sends something."""
    poll, waiting_for = (
        ctypes.PyDLL(None).poll,
        struct.pack("ihh", parent.fileno(), select.POLLIN, 0),
    )
    parent.send("stalled")
    poll(ctypes.create_string_buffer(waiting_for), 1, 120_000)


@contextlib.contextmanager
def no_new_threads():
    """The system refuses each, since it has no room for such a stack. Use it only in a child."""
    usual = threading.stack_size(2**60)
    try:
        yield
    finally:
        threading.stack_size(usual)


@contextlib.contextmanager
def no_new_descriptors():
    """Use it only in a child."""
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    # poll() refuses to watch more descriptors than the limit, so it can't be 0.
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)


def try_when_told(parent):
    """Take and free each name that it is sent, without waiting. Answers the fence, or "busy"."""
    parent.send("ready")
    while name := parent.recv():
        try:
            with distributed_lock(name, wait=0) as lease:
                answer = lease.fence
        except LockBusy:
            answer = "busy"
        parent.send(answer)


def list_when_told(parent):
    while parent.recv():
        parent.send(listing())


def listing():
    return {
        info.name: (
            info.mode,
            info.limit,
            info.resting,
            sorted((one.id, one.pid, one.label, one.fence, one.alive) for one in info.holders),
            [one.pid for one in info.queue],
        )
        for info in list_locks()
    }


def start_holder(spawn, name="a", options=None, **settings):
    holder = spawn(hold, name, options, **settings)
    holder.grant = holder.recv()
    return holder


def start_newcomer(spawn, **settings):
    """A process that has not talked to Redis yet."""
    newcomer = spawn(try_when_told, **settings)
    newcomer.recv()
    return newcomer
