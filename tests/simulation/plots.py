"""Faults that are dealt on cue, to one holder. Chance alone lines them up too seldom.

A plot says only what happens and roughly when. The checks are those of any other world.
"""

from . import faults
from .callers import NAMES

PLOTS = {}


def plot(**traits):
    """`traits` are those of its world. Unless that is `mixed`, every lease must last."""

    def register(function):
        function.traits = {"mixed": True, **traits}
        PLOTS[function.__name__.replace("_", "-")] = function
        return function

    return register


# Cues. Each gives up after a while, and the plot goes on regardless.


def _pause(world, least, most):
    world.clockwork.run(world.chance.uniform(least, most))


def _at_work(world, seconds):
    """Until the victim has a lock, and that much work still to do."""

    def busy():
        ours = [caller for caller in world.callers if caller.host is world.hosts[0]]
        return [caller for caller in ours if caller.works_until > world.clockwork.now + seconds]

    world.clockwork.run(60, until=busy)
    return busy()


def _sends(world, kind, host=None):
    """Until the victim, or that host, has just sent such a request. Returns its connection."""
    host = host or world.hosts[0]
    host.just_sent = {}
    world.clockwork.run(30, until=lambda: kind in host.just_sent)
    return host.just_sent.get(kind)


def _learns_of_an_epoch(world):
    host = world.hosts[0]
    host.told_of_an_epoch = False
    world.clockwork.run(10, until=lambda: host.told_of_an_epoch)


def _snapshot_before_long_work(world):
    def working():
        return {one for one in world.callers if one.works_until > world.clockwork.now + 4}

    for _ in range(300):
        before, snapshot = working(), world.primary.snapshot()
        world.clockwork.run(0.2)
        if working() - before:
            break
    return snapshot


def _can_fail_over(world):
    world.clockwork.run(30, until=lambda: faults.can_fail_over(world))


def _go_away(world, seconds):
    how = world.chance.choice([faults.stall, faults.stall, faults.cut_network])
    world.deal(how, [world.hosts[0]], seconds)


def _forget(world):
    ways = [faults.flush, faults.flush, faults.restart_empty, faults.restart_from_snapshot]
    world.deal(world.chance.choice(ways))


# A healthy holder keeps its lock through these.


@plot(mixed=False)
def flush_in_a_stall(world):
    _at_work(world, 7)
    world.deal(faults.stall, [world.hosts[0]])
    world.deal(faults.flush)


@plot(mixed=False)
def flush_that_is_announced_late(world):
    _at_work(world, 4)
    for connection in world.hosts[0].connections:
        if connection.channels:
            world.deal(faults.delay_replies, connection, world.chance.uniform(0.5, 2))
    world.deal(faults.flush)


@plot(mixed=False)
def long_restart(world):
    _at_work(world, 9)
    world.deal(faults.restart_empty, world.chance.uniform(3, 6))


@plot(mixed=False, others_work=0.5, long_turns=0.3)
def snapshot_from_before_the_grant(world):
    world.deal(faults.restart_from_snapshot, 0.05, _snapshot_before_long_work(world))


@plot(mixed=False, replicated=True, may_evict=True)
def eviction_before_a_failover(world):
    _can_fail_over(world)
    _at_work(world, 4)
    world.deal(faults.evict, NAMES)
    world.deal(faults.planned_failover)


@plot(mixed=False, replicated=True, sentinel=False)
def flush_in_a_stall_after_a_failover(world):
    _can_fail_over(world)
    world.deal(faults.planned_failover)
    _pause(world, 4, 6)
    flush_in_a_stall(world)


# Waiters are served in order, and one that freezes holds the others up only briefly.


@plot(mixed=False, pace=0.1, long_turns=0, others_work=0.3, waits=[10])
def crowd(world):
    world.deal(faults.new_process)


@plot(mixed=False, long_turns=0, others_work=1, waits=[10])
def stall_in_the_queue(world):
    _sends(world, "ask")
    world.deal(faults.stall, [world.hosts[0]], world.chance.uniform(6, 8))


# Through these a holder may lose its lock, and then it must be told.


@plot()
def two_flushes_in_one_stall(world):
    _at_work(world, 8)
    world.deal(faults.stall, [world.hosts[0]], world.chance.uniform(6, 8))
    world.deal(faults.flush)
    _pause(world, 4.5, 6)
    world.deal(faults.flush)


@plot()
def away_while_redis_forgets_twice(world):
    """Others come and go in between, and it is back for the second roll call."""
    _at_work(world, 8)
    _go_away(world, world.chance.uniform(5, 8))
    _forget(world)
    _pause(world, 4, 6)
    _forget(world)


@plot()
def away_just_as_it_hears_of_a_loss(world):
    _at_work(world, 6)
    _forget(world)
    _learns_of_an_epoch(world)
    _go_away(world, world.chance.uniform(4, 6))


@plot()
def work_ends_while_it_is_away(world):
    working = _at_work(world, 6)
    _go_away(world, world.chance.choice([6, 12]) * world.chance.uniform(0.9, 1.2))
    _forget(world)
    _pause(world, 4, 5)
    for caller in working:
        caller.cancel()


@plot()
def flush_behind_a_grant(world):
    if connection := _sends(world, "ask"):
        world.deal(faults.delay_replies, connection, world.chance.uniform(0.5, 1.9))
    _pause(world, 0.03, 0.2)
    world.deal(faults.flush)


@plot(long_turns=0)
def late_request(world):
    if connection := _sends(world, world.chance.choice(["ask", "ask", "renew", "unlock"])):
        world.deal(faults.delay_requests, connection, world.chance.uniform(2.5, 7))


@plot(waits=[10])
def revocation(world):
    _at_work(world, 3)
    world.deal(faults.force_release)


@plot(ttls=[2], waits=[10], locks=[(["a"], "exclusive")], pace=0.5, long_turns=0.9)
def late_reply_and_a_stall(world):
    """The lease has begun well before its holder hears of it, and is not renewed again."""
    if world.chance.random() < 0.5:
        _at_work(world, 5)
        connection = _sends(world, "renew")
    else:
        connection = _sends(world, "ask")
    if connection:
        world.deal(faults.delay_replies, connection, 0.4)
        _pause(world, 0.41, 0.5)
        world.deal(faults.stall, [world.hosts[0]], 3)


@plot()
def unheard_revocation_and_a_lost_reply(world):
    working = _at_work(world, 3)
    for connection in list(world.hosts[0].connections):
        if connection.channels:
            connection.reset(silently=True)
    world.deal(faults.force_release)
    _pause(world, 0.5, 2)
    for caller in working:
        caller.cancel()
    if connection := _sends(world, "unlock"):
        world.deal(faults.lose_a_reply, connection)


@plot(replicated=True, others_work=0.1, long_turns=0.4, waits=[0, 4])
def callers_on_both_sides_of_a_failover(world):
    _can_fail_over(world)
    for caller in world.callers:  # so that the lock is free on both sides
        caller.cancel()
    world.clockwork.run(10, until=lambda: not world.history.turns)
    old = world.primary
    world.deal(faults.primary_cut_off, world.hosts[1:], world.chance.uniform(6, 15))
    _pause(world, 4, 6)
    _at_work(world, 1)
    _sends(world, "ask", world.hosts[1])
    _pause(world, 0.05, 0.5)  # so that it is waiting for the replica
    world.deal(faults.demote, old)


@plot(refused=(b"INFO",))
def snapshot_on_a_server_without_a_name(world):
    before = _snapshot_before_long_work(world)
    world.deal(faults.new_process)
    world.deal(faults.stall, [world.hosts[0]], world.chance.uniform(0.5, 2))
    world.deal(faults.restart_from_snapshot, 0.05, before)
