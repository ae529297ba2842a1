"""In each of these, one clause of the rules for vouching decides whether a holder comes back."""

from .. import conditions, faults
from ..checks.history import DISCONNECTED
from .cues import ONE_LOCK, at_work, delay_messages, pause, plot, replica_is_ready, reset, sends


def _freeze(world, seconds):
    """The victim, in the midst of its work. Returns when it will wake."""
    at_work(world, seconds + 1)
    world.deal(faults.stall, [world.hosts[0]], seconds)
    return world.clockwork.now + seconds


def _until(world, time):
    world.clockwork.run(max(time - world.clockwork.now, 0))


# It must come back.


@plot(mixed=False, refused=(b"SUBSCRIBE", b"PUBLISH", b"PUBSUB"))
def flush_where_nobody_can_subscribe(world):
    at_work(world, 5)
    world.deal(faults.flush)


@plot(mixed=False, replicated=True, **ONE_LOCK)
def failover_in_a_stall_that_nobody_notices(world):
    replica_is_ready(world)
    at_work(world, 12)
    for host in world.hosts[1:]:
        world.kill(host)
    _freeze(world, 6)
    world.deal(faults.planned_failover)


@plot(mixed=False, replicated=True, sentinel=True, **ONE_LOCK)
def failover_long_after_a_crash(world):
    replica_is_ready(world)
    at_work(world, 14)
    world.deal(faults.primary_dies, 12)


@plot(mixed=False, pace=0.1, **ONE_LOCK)
def work_ends_as_a_flush_is_announced(world):
    working = at_work(world, 3)
    world.deal(conditions.slow_link, world.hosts[0])
    pause(world, 1, 2)
    world.deal(faults.flush)
    pause(world, 0.1, 0.5)
    for caller in working:
        caller.cancel()


# It must not.


@plot(waits=[10], others_work=0.5, **ONE_LOCK)
def flush_after_an_offer_ran_out(world):
    """The waiter starts on the message, and Redis never hears that it did."""
    host = world.hosts[0]

    def is_offered():
        return any(one.host is host and one.offered and one.waiting for one in world.history.calls)

    world.clockwork.run(60, until=is_offered)
    reset(world, lambda connection: not connection.channels, silently=True)
    wakes_at = _freeze(world, 4.5)
    _until(world, wakes_at - 0.3)
    world.deal(faults.flush)


@plot(pace=0.2, **ONE_LOCK)
def two_flushes_without_a_subscription(world):
    at_work(world, 5)
    reset(world, lambda connection: True)
    wakes_at = _freeze(world, 1.2)
    world.deal(faults.flush)
    _until(world, wakes_at - 0.01)
    world.deal(faults.flush)


@plot(**ONE_LOCK)
def second_flush_that_is_announced_late(world):
    wakes_at = _freeze(world, 5)
    world.deal(faults.flush)
    _until(world, wakes_at)
    sends(world, "renew")
    delay_messages(world, 1)
    world.deal(faults.flush)


@plot(sentinel=False, **ONE_LOCK)
def knocking_at_an_address_that_was_given_up(world):
    at_work(world, 9)
    host = world.hosts[0]
    world.trouble(DISCONNECTED, 6, host)
    world.deal(faults.restart_empty, 0.05, [host])
    pause(world, 5, 6)
    world.deal(faults.flush)
    world.route([host])


@plot(**ONE_LOCK)
def waking_in_a_second_outage(world):
    """It may or may not have found the first one, before it froze."""
    at_work(world, 10)
    world.deal(faults.restart_empty, 0.6)
    world.clockwork.run(world.chance.choice([0, 0.55]))
    wakes_at = _freeze(world, 5.5)
    _until(world, wakes_at - 0.2)
    world.deal(faults.restart_empty, 1.5)


@plot(default_ttl=10, **ONE_LOCK)
def old_snapshot_after_others_have_come(world):
    wakes_at, snapshot = _freeze(world, 6), world.primary.snapshot()
    world.deal(faults.restart_empty, 0.05)
    _until(world, wakes_at - 0.5)
    world.deal(faults.restart_from_snapshot, 0.05, snapshot)


@plot(replicated=True, **ONE_LOCK)
def failover_and_a_flush_in_one_stall(world):
    """In either order. The new primary has been running all along."""
    replica_is_ready(world)
    wakes_at = _freeze(world, 10)
    first, last = world.chance.sample([faults.planned_failover, faults.flush], 2)
    world.deal(first)
    pause(world, 1, 2)
    world.deal(faults.flush)
    _until(world, wakes_at - (0.3 if last is faults.planned_failover else 0.001))
    world.deal(last)


@plot(replicated=True, default_ttl=15, **ONE_LOCK)
def another_primary_in_between(world):
    """The last one has been running all along, and a roll call on the first would still wait."""
    replica_is_ready(world)
    wakes_at = _freeze(world, 10)
    if world.chance.random() < 0.5:
        world.deal(faults.planned_failover)
        pause(world, 1, 2)
        world.deal(faults.flush)
        _until(world, wakes_at - 0.001)
        world.deal(faults.flush)
    else:
        world.deal(faults.restart_empty, 0.05)
        _until(world, wakes_at - 0.3)
        world.deal(faults.planned_failover)


@plot(replicated=True, **ONE_LOCK)
def flush_that_the_next_primary_missed(world):
    """The old one has gone on without its replica, and let others pass."""
    replica_is_ready(world)
    at_work(world, 12)
    world.deal(faults.replica_lags, 20)
    wakes_at = _freeze(world, 10)
    world.deal(faults.flush)
    _until(world, wakes_at - 1.5)
    world.deal(faults.primary_dies, 0.1)
