"""Each fault starts something, and has it end by itself. Any may overlap with any other."""

import math

from django_redislock.backends.redis import scripts

from .callers import NAMES
from .checks.history import (
    DELAYED,
    DISCONNECTED,
    FORGOT,
    FROZEN,
    KILLED,
    OFFER_LEASE,
    REPLACED,
    SILENT_REPLICA,
    UNRESPONSIVE,
    Trouble,
)
from .servers import REGISTRY, Node

HALF_OPEN_FOR = 6  # until a process finds that a connection has no other end


def _lasting(world):
    """A moment, about the grace, or longer than some leases."""
    return world.chance.choice([0.3, 1, 2, 4, 5, 7]) * world.chance.uniform(0.7, 1.1)


def victim(world):
    """Faults matter most where they pile up on one process that holds a lock."""
    return world.hosts[0] if world.chance.random() < 0.7 else world.chance.choice(world.hosts)


def _some_hosts(world):
    others = world.chance.sample(world.hosts, world.chance.choice([0, 0, 0, 1, len(world.hosts)]))
    return list(dict.fromkeys([victim(world), *others]))


def _names(hosts):
    return ", ".join(host.process.name for host in hosts)


def _trouble(world, kind, hosts, seconds):
    for host in hosts:
        world.trouble(kind, seconds, host)
    return f"{_names(hosts)} for {seconds:.2f} s"


def flush(world):
    world.trouble(FORGOT)
    world.primary.flush()
    return world.primary.name


def evict(world, names=None):
    if world.primary.may_evict:
        names = names or [name for name in ["", *NAMES] if world.chance.random() < 0.5]
        keys = [REGISTRY + name.encode() for name in names]
        world.trouble(FORGOT)
        for key in keys:
            world.primary.delete(key)
        world.primary.replicate()
        return b" ".join(keys).decode()


def delete_by_hand(world):
    if not world.primary.may_evict:
        name = world.chance.choice(NAMES)
        world.primary.delete(REGISTRY + name.encode())
        for turn in world.history.turns.values():
            if turn.name == name:
                world.safety.saw_removal(turn, "a key deleted by hand")
        return name


def force_release(world):
    holders = {id_ for id_, state in world.primary.live_tickets().items() if state == "holding"}
    turns = [turn for turn in world.history.turns.values() if turn.id in holders]
    if turns and world.primary.running:
        host = victim(world)
        turn = world.chance.choice([turn for turn in turns if turn.host is host] or turns)
        world.safety.saw_removal(turn, "a forced release")
        world.operate(scripts.FORCE_UNLOCK, turn.name, turn.id.encode())
        return turn.id


def _restart(world, downtime, keys, stranded=()):
    old, downtime = world.primary, downtime or world.chance.choice([0.05, 0.3, _lasting(world)])
    if not old.running:
        return None
    old.stop()
    world.safety.saw_change_of_server()

    def start():
        if world.primary is old:
            new = Node(world, keys=keys, may_evict=old.may_evict, address=old.address)
            world.replace_primary(new, stranded)

    world.trouble(REPLACED, downtime)
    world.for_a_while(downtime, start)
    return f"{old.name} is down for {downtime:.2f} s"


def restart_empty(world, downtime=None, stranded=()):
    return _restart(world, downtime, None, stranded)


def restart_from_snapshot(world, downtime=None, keys=None):
    return _restart(world, downtime, keys or world.chance.choice(world.snapshots[-8:]))


def _fail_over(world, after, stranded=(), for_seconds=0.0):
    old, new = world.primary, world.primary.replica
    old.lag()
    old.failing_over = True
    if old.running:
        world.progress.saw_silent_primary()
    world.trouble(REPLACED, after + for_seconds + 1)  # a Sentinel's news takes up to a second

    def promote():
        if world.primary is old:
            new.promote()
            old.superseded = True
            world.replace_primary(new, stranded)
            if not world.sentinel and world.chance.random() < 0.7:
                for host in stranded:  # the address has moved, and only old connections go astray
                    host.node = new
            world.for_a_while(for_seconds, rejoin)

    def rejoin():
        old.become_replica()
        world.route(stranded)
        if old.running and world.primary is new and not new.replica:
            new.attach(old)

    world.for_a_while(after, promote)
    return f"{new.name} takes over from {old.name} in {after:.2f} s"


def can_fail_over(world):
    node = world.primary
    settled = world.clockwork.now > node.replica_since + 2
    return node.running and node.replica and settled and not node.failing_over


def primary_dies(world, downtime=None):
    if can_fail_over(world):
        world.primary.stop()
        world.safety.saw_change_of_server()
        return _fail_over(world, downtime or _lasting(world))


def planned_failover(world):
    """The old primary takes writes for a moment more, and then lives on as a replica."""
    if can_fail_over(world):
        old = world.primary
        text = _fail_over(world, 0.01, for_seconds=world.chance.uniform(0, 2))
        world.clockwork.later(0.01, setattr, old, "replica", None)
        return text


def primary_cut_off(world, hosts=None, seconds=None):
    """With some callers. It still counts its replica as online."""
    if can_fail_over(world):
        hosts, after = hosts or _some_hosts(world), world.chance.uniform(0.1, 2)
        for connection in list(world.primary.connections):
            if connection.host not in hosts:
                connection.reset(silently=world.chance.random() < 0.5)
        seconds = seconds or _lasting(world) + 3
        _trouble(world, DISCONNECTED, world.hosts, after + HALF_OPEN_FOR)
        text = _fail_over(world, after, hosts, seconds)
        return f"{text}, but for {_names(hosts)}"


def hidden_failover(world, keys=None):
    """A proxy keeps its name and our connections, and the latest writes are gone."""
    if world.proxied and world.primary.running:
        world.trouble(REPLACED)
        world.safety.saw_hidden_failover()
        world.primary.roll_back(keys or world.chance.choice(world.snapshots[-2:]))
        return world.primary.name


def demote(world, node):
    """A primary that was replaced learns of it before its callers do."""
    if node.superseded:
        node.become_replica()
        return node.name


def replica_lags(world, seconds=None):
    node, seconds = world.primary, seconds or _lasting(world)
    if can_fail_over(world) and not node.lagging:
        node.lag()
        world.trouble(SILENT_REPLICA, seconds)
        world.clockwork.later(seconds, lambda: setattr(node, "lagging", node.failing_over))
        return f"for {seconds:.2f} s"


def cut_network(world, hosts=None, seconds=None):
    """What was sent meanwhile arrives afterwards."""
    hosts, seconds = hosts or _some_hosts(world), seconds or _lasting(world)
    for host in hosts:
        host.cut_until = max(host.cut_until, world.clockwork.now + seconds)
    return _trouble(world, DELAYED, hosts, seconds)


def lose_and_delay(world):
    hosts, seconds = _some_hosts(world), world.chance.uniform(0.2, 2)
    for host in hosts:
        host.unlucky_until = world.clockwork.now + seconds
    _trouble(world, DISCONNECTED, hosts, seconds + HALF_OPEN_FOR)
    return f"{_names(hosts)} for {seconds:.2f} s"


def delay_requests(world, connection, seconds):
    connection.held_until = world.clockwork.now + seconds
    return f"on a connection of {_trouble(world, DELAYED, [connection.host], seconds)}"


def delay_replies(world, connection, seconds):
    connection.free_at[True] = max(connection.free_at[True], world.clockwork.now + seconds)
    return f"on a connection of {_trouble(world, DELAYED, [connection.host], seconds)}"


def lose_a_reply(world, connection):
    connection.loses_a_reply = True
    world.trouble(DISCONNECTED, HALF_OPEN_FOR, connection.host)
    return _names([connection.host])


def drop_connections(world):
    hosts, silently = _some_hosts(world), world.chance.random() < 0.4
    only_subscriptions = world.chance.random() < 0.4
    for host in hosts:
        for connection in list(host.connections):
            if connection.channels or not only_subscriptions:
                connection.reset(silently)
    _trouble(world, DISCONNECTED, hosts, HALF_OPEN_FOR * silently)
    return _names(hosts) + ", subscriptions" * only_subscriptions + ", half open" * silently


def stall(world, hosts=None, seconds=None):
    hosts, seconds = hosts or [victim(world)], seconds or _lasting(world)
    for host in hosts:
        host.process.stalled_until = max(host.process.stalled_until, world.clockwork.now + seconds)
    return _trouble(world, FROZEN, hosts, seconds)


def _unresponsive(world, seconds):
    world.trouble(UNRESPONSIVE, seconds).kept.update(world.primary.live_tickets(OFFER_LEASE + 1))
    return f"for {seconds:.2f} s"


def server_stalls(world, seconds=None):
    """As while it forks, or swaps. What it was sent meanwhile is served afterwards."""
    node, seconds = world.primary, seconds or _lasting(world)
    node.stalled_until = max(node.stalled_until, world.clockwork.now + seconds)
    return _unresponsive(world, seconds)


def server_is_busy(world):
    """Another client's script is slow. After a time, every command is answered with -BUSY."""
    node, seconds, now = world.primary, _lasting(world), world.clockwork.now
    node.stalled_until = max(node.stalled_until, now + seconds * world.chance.choice([0, 0, 0.5]))
    node.busy_until = max(node.busy_until, now + seconds)
    return _unresponsive(world, seconds)


def kill(world):
    host = world.chance.choice(world.hosts)
    world.trouble(KILLED, 0, host)
    world.kill(host)
    world.start_host()
    return host.process.name


def vanish(world):
    """Its machine goes, and the server is never told that its connections have."""
    host = world.chance.choice(world.hosts)
    world.history.troubles.append(Trouble(FROZEN, host, world.clockwork.now, math.inf))
    world.kill(host, silently=True)
    world.start_host()
    return host.process.name


def new_process(world):
    if len(world.hosts) < 6:
        return world.start_host().process.name


def change_limit(world):
    """A deploy reaches some processes before the others."""
    hosts, limit = _some_hosts(world), world.chance.choice([1, 3, 4])
    for host in hosts:
        host.limit = limit
    return f"{limit} in {_names(hosts)}"


def cancel(world):
    for caller in world.chance.sample(world.callers, min(4, len(world.callers))):
        caller.cancel()
    return "four callers"


FAULTS = (
    *[flush] * 3,
    evict,
    delete_by_hand,
    force_release,
    restart_empty,
    *[restart_from_snapshot] * 2,
    primary_dies,
    planned_failover,
    primary_cut_off,
    replica_lags,
    *[cut_network] * 2,
    *[lose_and_delay] * 2,
    *[drop_connections] * 2,
    *[stall] * 3,
    kill,
    vanish,
    new_process,
    change_limit,
    server_stalls,
    server_is_busy,
    cancel,
)
