"""Each fault starts something, and has it end by itself. Any may overlap with any other."""

from django_redislock.backends.database.exchange import Exchange

from ..checks.history import DELAYED, DISCONNECTED, FROZEN, KILLED, REPLACED
from .server import Server


def _lasting(world):
    """A moment, about the grace, or longer than some leases."""
    return world.chance.choice([0.3, 1, 2, 4, 5, 7]) * world.chance.uniform(0.7, 1.1)


def _victim(world):
    """Faults matter most where they pile up on one process that holds a lock."""
    return world.hosts[0] if world.chance.random() < 0.7 else world.chance.choice(world.hosts)


def _trouble(world, kind, field, of=lambda host: host, aftermath=0, host=None):
    host, seconds = host or _victim(world), _lasting(world)
    until = max(getattr(of(host), field), world.clockwork.now + seconds)
    setattr(of(host), field, until)
    world.trouble(kind, seconds + aftermath, host)
    return f"{host.process.name} for {seconds:.2f} s"


def fail_over(world, rows=None, downtime=None):
    """To a standby that lacks the latest writes. A crash that undoes some looks the same."""
    old, chance = world.primary, world.chance
    if not old.running:
        return None
    backlog = old.what_a_standby_may_have()
    if rows is None:
        rows = chance.choice(backlog[-chance.choice([1, 3, len(backlog)]) :])
    if downtime is None:
        downtime = chance.choice([0, 0.05, 0.3, _lasting(world)])
    old.running = False
    world.safety.saw_change_of_server()
    world.trouble(REPLACED, downtime)
    world.for_a_while(downtime, lambda: world.replace_primary(Server(world, rows)))
    return f"{old.name} is gone, and the next comes in {downtime:.2f} s"


def freeze(world):
    return _trouble(world, FROZEN, "stalled_until", of=lambda host: host.process)


def cut_off(world):
    return _trouble(world, DISCONNECTED, "cut_until")


def lose_and_delay(world, host=None):
    """Some replies are lost, and some statements arrive long after they were given up."""
    return _trouble(world, DELAYED, "unlucky_until", aftermath=6, host=host)


def kill(world):
    host = world.chance.choice(world.hosts)
    world.trouble(KILLED, host=host)
    world.kill(host)
    return f"{host.process.name}, and {world.start_host().process.name} starts"


def force_release(world):
    host = _victim(world)
    turns = [turn for turn in world.history.turns.values() if not turn.call.waiting]
    if not (turns and world.primary.running):
        return None
    turn = world.chance.choice([turn for turn in turns if turn.host is host] or turns)
    exchange = Exchange(world.primary.table(), process="", on_write=lambda lock: None)
    exchange.change([turn.name], lambda lock: lock.revoke(turn.id))
    world.safety.saw_removal(turn, "a forced release")
    world.safety.saw_revocation(turn.id)
    return turn.id


FAULTS = (fail_over, fail_over, fail_over, freeze, cut_off, lose_and_delay, kill, force_release)
