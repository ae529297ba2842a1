"""Plots deal together what chance seldom does. The first host is their victim."""

from django_redislock.backends.database.sql import EPOCH
from django_redislock.contract.messages import EXCLUSIVE, SHARED

from ..callers import SEMAPHORE
from ..checks.history import FROZEN
from .faults import fail_over, lose_and_delay

PLOTS = {}
_QUICK = {"has_short_cut": True, "has_hints": True, "has_pooler": False}  # polls are few
_POOL = {"locks": [(["pool"], SEMAPHORE)], "others_work": 0.5, "pace": 1, **_QUICK}


def plot(**traits):
    """`traits` are those that its world must have."""

    def register(function):
        function.traits = traits
        PLOTS[function.__name__] = function
        return function

    return register


def _victim_works(world, for_another):
    return world.clockwork.run(30, until=lambda: world.is_at_work(world.hosts[0], for_another))


def _rows_without_locks(world):
    return {EPOCH: world.primary.rows()[EPOCH]}


def _fail_over_while_frozen(world, rows, seconds):
    victim = world.hosts[0]
    victim.process.stalled_until = world.clockwork.now + seconds
    world.trouble(FROZEN, seconds, victim)
    world.deal(fail_over, rows=rows, downtime=0)
    world.start_host()  # so that there are rivals enough


@plot(has_pooler=True, has_short_cut=True, has_hints=False, waits=[0], pace=0.1)
def hidden_failover(world):
    """Connections go on, and the first statement on the new server may be a short cut."""
    if _victim_works(world, for_another=3):
        world.deal(fail_over, rows=_rows_without_locks(world), downtime=0)


@plot(pace=0.05, others_work=0.05, long_turns=0, waits=[10], **_QUICK)
def crowd(world):
    world.clockwork.run(1)


@plot(**_QUICK)
def release_is_lost(world):
    if _victim_works(world, for_another=0.5):
        rows = world.primary.rows()
        world.clockwork.run(20, until=lambda: not world.is_at_work(world.hosts[0], 0))
        world.clockwork.run(0.5)
        world.deal(fail_over, rows=rows, downtime=0)


@plot()
def standby_has_nothing(world):
    """Not even the row of the first epoch."""
    if _victim_works(world, for_another=3):
        _fail_over_while_frozen(world, {}, seconds=1)


@plot(mixed=False)
def long_outage(world):
    """The victim can account for the time only because it keeps finding the server down."""
    if _victim_works(world, for_another=7):
        world.deal(fail_over, rows={}, downtime=5)


@plot(**_POOL)
def away_and_forgotten(world):
    """The victim misses the grace, and others use its permit meanwhile."""
    if _victim_works(world, for_another=7):
        _fail_over_while_frozen(world, _rows_without_locks(world), seconds=5)


@plot(**_POOL)
def away_and_remembered(world):
    if _victim_works(world, for_another=7):
        _fail_over_while_frozen(world, world.primary.rows(), seconds=5)


@plot(**_POOL)
def ends_while_away(world):
    if _victim_works(world, for_another=1):
        _fail_over_while_frozen(world, _rows_without_locks(world), seconds=17)


@plot(locks=[(["a"], EXCLUSIVE)], pace=0.03, long_turns=0, others_work=0.03, mixed=False)
def adoption_is_lost(world):
    adoptions = world.history.adoptions
    if world.clockwork.run(20, until=lambda: adoptions):
        rows = world.primary.rows()
        for caller in world.callers:
            caller._long_turns = 1
        world.clockwork.run(2, until=lambda: not adoptions[0].waiting)
        world.deal(fail_over, rows=rows, downtime=0)


@plot(
    locks=[(["book"], SHARED)],
    has_far_host=True,
    pace=0.02,
    latency=0.0005,
    long_turns=0,
    waits=[10],
    mixed=False,
)
def far_asker(world):
    """Near readers come and go all the time, and the victim wants to join them."""
    world.clockwork.run(1)
    for host in world.hosts[1:]:
        host.resting = True


@plot(locks=[(["book"], SHARED)], ttls=[2], has_far_host=True, pace=0.03, latency=0.0005)
def far_reader(world):
    """Near readers come and go far more often than its statements make a round trip."""
    near = world.hosts[1:]
    for host in near:
        host.resting = True
    _victim_works(world, for_another=4)
    for host in near:
        host.resting = False
    world.clockwork.run(4)
    for host in near:
        host.resting = True


@plot(locks=[(["book"], SHARED)], has_far_host=True, pace=0.05, latency=0.0005, long_turns=0)
def far_reader_gets_no_reply(world):
    """So its releases need tombstones, while near readers come and go."""
    world.deal(lose_and_delay, host=world.hosts[0])
