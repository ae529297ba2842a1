"""Through these a healthy holder keeps its lock, and a healthy caller is served."""

from .. import conditions, faults
from ..callers import NAMES, SEMAPHORE
from .cues import (
    ONE_LOCK,
    at_work,
    delay_messages,
    pause,
    plot,
    replica_is_ready,
    reset,
    sends,
    snapshot_before_long_work,
)


@plot(mixed=False)
def flush_in_a_stall(world):
    at_work(world, 7)
    world.deal(faults.stall, [world.hosts[0]])
    world.deal(faults.flush)


@plot(mixed=False)
def flush_that_is_announced_late(world):
    at_work(world, 4)
    delay_messages(world, world.chance.uniform(0.5, 2))
    world.deal(faults.flush)


@plot(drawn=False, mixed=False, pace=0.05, long_turns=1, waits=[0])
def flush_beside_a_slow_link(world):
    """Busy callers have the roll call announced again before each of the far holder's replies."""
    world.deal(conditions.slow_link, world.hosts[0])
    at_work(world, 9)
    world.deal(faults.flush)


@plot(mixed=False)
def long_restart(world):
    at_work(world, 9)
    world.deal(faults.restart_empty, world.chance.uniform(3, 6))


@plot(mixed=False, others_work=0.5, long_turns=0.3)
def snapshot_from_before_the_grant(world):
    world.deal(faults.restart_from_snapshot, 0.05, snapshot_before_long_work(world))


@plot(mixed=False, replicated=True, may_evict=True)
def eviction_before_a_failover(world):
    replica_is_ready(world)
    at_work(world, 4)
    world.deal(faults.evict, NAMES)
    world.deal(faults.planned_failover)


@plot(mixed=False, replicated=True, sentinel=False)
def flush_in_a_stall_after_a_failover(world):
    replica_is_ready(world)
    world.deal(faults.planned_failover)
    pause(world, 4, 6)
    flush_in_a_stall(world)


@plot(mixed=False, waits=[10], long_turns=1)
def flush_just_after_a_return(world):
    """The process has been idle, and then perhaps frozen for longer than a roll call waits."""
    host = world.hosts[0]
    at_work(world, 0)
    host.link.presence.lingers = world.chance.random() < 0.7  # as after locks in quick succession
    host.resting = True
    world.clockwork.run(
        30, until=lambda: all(call.host is not host for call in world.history.calls)
    )
    pause(world, 0, 0.8)
    if world.chance.random() < 0.5:
        world.deal(faults.stall, [host], 12)
        world.clockwork.run(11.9)
    host.resting = False
    at_work(world, 2)
    world.deal(faults.stall, [host], 1.5)
    world.deal(faults.flush)


@plot(mixed=False, waits=[10], pace=0.3, **ONE_LOCK)
def ask_that_overtakes_its_subscription(world):
    """If that ask were granted, a roll call would not count its holder. No fault excuses that."""
    host = world.hosts[0]
    host.resting = True
    world.clockwork.run(60, until=lambda: host not in world.primary.listeners())
    host.resting = False
    sends(world, "ask")
    for connection in host.connections:
        if connection.channels:
            connection.held_until = world.clockwork.now + 0.7
    world.clockwork.run(0.1)
    world.deal(faults.flush)


@plot(replicated=True, sentinel=False, long_turns=1)
def failover_after_a_new_id(world):
    """A process whose subscription has broken draws a new id when it next has no ticket."""
    host = world.hosts[0]
    replica_is_ready(world)
    at_work(world, 6)
    reset(world, lambda connection: connection.channels)
    host.resting = True
    sends(world, "unlock")
    world.deal(faults.replica_lags, 2)
    pause(world, 0.2, 0.5)
    world.deal(faults.primary_dies, 1)


@plot(mixed=False, long_turns=0)
def flush_while_an_idle_process_is_frozen(world):
    world.deal(conditions.frozen_while_idle)
    pause(world, 0, 3)
    world.deal(faults.flush)


# Waiters are served in order, and one that freezes holds the others up only briefly.


@plot(mixed=False, pace=0.1, long_turns=0, others_work=0.3, waits=[10])
def crowd(world):
    world.deal(faults.new_process)


@plot(mixed=False, pace=0.3, others_work=1, waits=[10], locks=[(["pool"], SEMAPHORE)])
def deploy_with_another_limit(world):
    world.deal(faults.new_process)
    world.deal(faults.change_limit)


@plot(mixed=False, long_turns=0, others_work=1, waits=[10])
def stall_in_the_queue(world):
    sends(world, "ask")
    world.deal(faults.stall, [world.hosts[0]], world.chance.uniform(6, 8))


@plot(proxied=True, replicated=False, default_ttl=10, waits=[10], long_turns=0)
def failover_behind_a_proxy_in_a_roll_call(world):
    """It undoes the answers."""
    world.deal(faults.flush)
    world.clockwork.run(3, until=world.primary.is_calling_the_roll)
    snapshot = world.primary.snapshot()
    pause(world, 0.1, 1)
    world.deal(faults.hidden_failover, snapshot)
