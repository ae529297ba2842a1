"""What plots are made of. Each cue gives up after a while, and its plot goes on regardless."""

from .. import faults
from ..checks.history import DISCONNECTED

PLOTS = {}
ONE_LOCK = {"locks": [(["a"], "exclusive")], "long_turns": 1}


def plot(drawn=True, **traits):
    """`traits` are those of its world. Unless that is `mixed`, every lease must last.

    One that isn't `drawn` is dealt only by name, as a long run meets its like often enough.
    """

    def register(function):
        function.drawn = drawn
        function.traits = {"mixed": True, **traits}
        PLOTS[function.__name__.replace("_", "-")] = function
        return function

    return register


def pause(world, least, most):
    world.clockwork.run(world.chance.uniform(least, most))


def at_work(world, seconds):
    """Until the victim has a lock, and that much work still to do."""

    def busy():
        ours = [caller for caller in world.callers if caller.host is world.hosts[0]]
        return [caller for caller in ours if caller.works_until > world.clockwork.now + seconds]

    world.clockwork.run(60, until=busy)
    return busy()


def sends(world, kind, host=None):
    """Until the victim, or that host, has just sent such a request. Returns its connection."""
    host = host or world.hosts[0]
    host.just_sent = {}
    world.clockwork.run(30, until=lambda: kind in host.just_sent)
    return host.just_sent.get(kind)


def learns_of_an_epoch(world):
    host = world.hosts[0]
    host.told_of_an_epoch = False
    world.clockwork.run(10, until=lambda: host.told_of_an_epoch)


def snapshot_before_long_work(world):
    def working():
        return {one for one in world.callers if one.works_until > world.clockwork.now + 4}

    for _ in range(300):
        before, snapshot = working(), world.primary.snapshot()
        world.clockwork.run(0.2)
        if working() - before:
            break
    return snapshot


def replica_is_ready(world):
    world.clockwork.run(30, until=lambda: faults.can_fail_over(world))


def reset(world, which, silently=False):
    """Those of the victim's connections."""
    host = world.hosts[0]
    world.trouble(DISCONNECTED, faults.HALF_OPEN_FOR * silently, host)
    for connection in list(filter(which, host.connections)):
        connection.reset(silently)


def delay_messages(world, seconds):
    for connection in world.hosts[0].connections:
        if connection.channels:
            world.deal(faults.delay_replies, connection, seconds)


def go_away(world, seconds):
    how = world.chance.choice([faults.stall, faults.stall, faults.cut_network])
    world.deal(how, [world.hosts[0]], seconds)


def forget(world):
    ways = [faults.flush, faults.flush, faults.restart_empty, faults.restart_from_snapshot]
    world.deal(world.chance.choice(ways))
