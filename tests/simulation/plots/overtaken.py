"""Through these a holder may lose its lock, and then it must be told."""

from .. import conditions, faults
from .cues import (
    ONE_LOCK,
    at_work,
    forget,
    go_away,
    learns_of_an_epoch,
    pause,
    plot,
    replica_is_ready,
    reset,
    sends,
    snapshot_before_long_work,
)


@plot()
def two_flushes_in_one_stall(world):
    at_work(world, 8)
    world.deal(faults.stall, [world.hosts[0]], world.chance.uniform(6, 8))
    world.deal(faults.flush)
    pause(world, 4.5, 6)
    world.deal(faults.flush)


@plot(long_turns=0.9)
def frozen_through_two_roll_calls(world):
    at_work(world, 2)
    world.deal(faults.stall, [world.hosts[0]], 18)
    world.deal(faults.flush)
    pause(world, 5, 7)
    world.deal(faults.flush)


@plot()
def away_while_redis_forgets_twice(world):
    """Others come and go in between, and it is back for the second roll call."""
    at_work(world, 8)
    go_away(world, world.chance.uniform(5, 8))
    forget(world)
    pause(world, 4, 6)
    forget(world)


@plot()
def away_just_as_it_hears_of_a_loss(world):
    at_work(world, 6)
    forget(world)
    learns_of_an_epoch(world)
    go_away(world, world.chance.uniform(4, 6))


@plot()
def work_ends_while_it_is_away(world):
    working = at_work(world, 6)
    go_away(world, world.chance.choice([6, 12]) * world.chance.uniform(0.9, 1.2))
    forget(world)
    pause(world, 4, 5)
    for caller in working:
        caller.cancel()


@plot()
def flush_behind_a_grant(world):
    if connection := sends(world, "ask"):
        world.deal(faults.delay_replies, connection, world.chance.uniform(0.5, 1.9))
    pause(world, 0.03, 0.2)
    world.deal(faults.flush)


@plot(long_turns=0)
def late_request(world):
    if connection := sends(world, world.chance.choice(["ask", "ask", "renew", "unlock"])):
        world.deal(faults.delay_requests, connection, world.chance.uniform(2.5, 7))


@plot(waits=[10])
def revocation(world):
    at_work(world, 3)
    world.deal(faults.force_release)


@plot(ttls=[2], waits=[10], locks=[(["a"], "exclusive")], pace=0.5, long_turns=0.9)
def late_reply_and_a_stall(world):
    """The lease has begun well before its holder hears of it, and is not renewed again."""
    if world.chance.random() < 0.5:
        at_work(world, 5)
        connection = sends(world, "renew")
    else:
        connection = sends(world, "ask")
    if connection:
        world.deal(faults.delay_replies, connection, 0.4)
        pause(world, 0.41, 0.5)
        world.deal(faults.stall, [world.hosts[0]], 3)


@plot(waits=[10], **ONE_LOCK)
def unheard_revocation_and_a_lost_reply(world):
    working = at_work(world, 3)
    reset(world, lambda connection: connection.channels, silently=True)
    world.deal(faults.force_release)
    pause(world, 0.5, 2)
    for caller in working:
        caller.cancel()
    if connection := sends(world, "unlock"):
        world.deal(faults.lose_a_reply, connection)


@plot(replicated=True, others_work=0.1, long_turns=0.4, waits=[0, 4])
def callers_on_both_sides_of_a_failover(world):
    replica_is_ready(world)
    for caller in world.callers:  # so that the lock is free on both sides
        caller.cancel()
    world.clockwork.run(10, until=lambda: not world.history.turns)
    old = world.primary
    world.deal(faults.primary_cut_off, world.hosts[1:], world.chance.uniform(6, 15))
    pause(world, 4, 6)
    at_work(world, 1)
    sends(world, "ask", world.hosts[1])
    pause(world, 0.05, 0.5)  # so that it is waiting for the replica
    world.deal(faults.demote, old)


@plot(replicated=True, others_work=0.1, waits=[0, 4])
def failover_while_going_on_alone(world):
    """The replica has long been silent when the holder is cut off with the primary."""
    replica_is_ready(world)
    world.deal(faults.replica_lags, 20)
    pause(world, 3, 5)
    at_work(world, 8)
    world.deal(faults.primary_cut_off, world.hosts[:1], 10)


@plot(proxied=True, replicated=False, waits=[0, 4])
def failover_behind_a_proxy(world):
    world.deal(faults.hidden_failover, snapshot_before_long_work(world))


@plot(proxied=True, replicated=False, waits=[0, 4], **ONE_LOCK)
def slow_release_behind_a_proxy(world):
    """It takes so long that the keeper sends it too."""
    world.deal(conditions.slow_link, world.hosts[0])
    world.deal(faults.hidden_failover, snapshot_before_long_work(world))
    pause(world, 0.2, 1)
    for caller in world.callers:
        caller.cancel()


@plot(refused=(b"INFO",))
def snapshot_on_a_server_without_a_name(world):
    before = snapshot_before_long_work(world)
    world.deal(faults.new_process)
    world.deal(faults.stall, [world.hosts[0]], world.chance.uniform(0.5, 2))
    world.deal(faults.restart_from_snapshot, 0.05, before)
