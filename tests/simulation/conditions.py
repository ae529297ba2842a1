"""Lasting conditions. They begin before a world's faults, which are then dealt on top of it."""

from . import faults
from .checks.history import FROZEN

IDLE_FOR = 1.5  # a process that has had no ticket for a second isn't waited for


def slow_link(world, host=None):
    """One healthy process is far away, for good."""
    host, round_trip = host or faults.victim(world), world.chance.uniform(0.1, 0.45)
    host.delay = round_trip / 2
    host.round_trip += round_trip
    return f"{host.process.name} has a round trip of {round_trip:.2f} s"


def frozen_while_idle(world):
    """A process has done its work, and is then suspended, as between a function's invocations."""
    host, clockwork = world.start_host(), world.clockwork
    clockwork.run(world.chance.uniform(0.5, 2))
    host.resting = True

    def is_idle():
        has_calls = any(call.host is host for call in world.history.calls)
        return not has_calls and clockwork.now > host.had_ticket_at + IDLE_FOR

    if clockwork.run(10, until=is_idle):
        seconds = world.chance.uniform(10, 25)
        host.process.stalled_until = clockwork.now + seconds
        world.trouble(FROZEN, seconds, host).idle = True
        clockwork.later(seconds - 1, setattr, host, "resting", False)
        return f"{host.process.name} for {seconds:.2f} s"
    host.resting = False


def silent_replica(world):
    """Redis lists it as online for a minute."""
    if world.replicated and world.clockwork.run(10, until=lambda: faults.can_fail_over(world)):
        return faults.replica_lags(world, world.chance.choice([10, 15, 20, 30, 65]))


def cache_is_cleared_often(world):
    for _ in range(3):
        world.for_a_while(world.chance.uniform(0, 15), world.deal, faults.flush)
    return "three times"


CONDITIONS = (slow_link, frozen_while_idle, silent_replica, cache_is_cleared_often)
