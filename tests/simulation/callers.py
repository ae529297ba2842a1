"""What the simulated programs do: take locks of every mode, work, and let go."""

from django_redislock.api.options import Options
from django_redislock.api.state import LeaseState
from django_redislock.backends.messages import EXCLUSIVE, SHARED, Terms
from django_redislock.core.hold import Hold
from django_redislock.exceptions import LockBusy, LockLost, LockUnavailable
from django_redislock.orm.transaction import SUCCEEDED

from .checker import Turn, Violation
from .clockwork import Cancelled

LOCKS = [
    (["a"], EXCLUSIVE),
    (["a"], EXCLUSIVE),
    (["b"], EXCLUSIVE),
    (["c"], EXCLUSIVE),
    (["d"], EXCLUSIVE),
    (["a", "b"], EXCLUSIVE),
    (["c", "d", "e"], EXCLUSIVE),
    (["book"], EXCLUSIVE),
    (["book"], SHARED),
    (["book"], SHARED),
    (["pool"], "2"),
    (["pool"], "2"),
]
LONGEST_WORK = 16
NAMES = sorted({name for names, _ in LOCKS for name in names})


class Caller:
    def __init__(self, world, host):
        is_victim = world.hosts[0] is host
        self._long_turns = world.long_turns if is_victim else world.others_long_turns
        self._short_work = world.pace if is_victim else world.others_work
        self.works_until = 0.0
        self.world, self.host, self.process, self.chance = world, host, host.process, world.chance
        self.checker = world.checker
        self._interruptible = False
        self.thread = self.process.start(self._run())

    def cancel(self):
        if self._interruptible:
            self.thread.cancel()

    async def _run(self):
        world, chance = self.world, self.chance
        while not world.stopping:
            if world.tokens and chance.random() < 0.5:
                # A message may be delivered twice.
                token = world.tokens.pop() if chance.random() < 0.7 else world.tokens[-1]
                await self.turn(*token)
            else:
                await self.turn(*chance.choice(world.locks))
            await self.process.sleep(chance.random() * world.pace)
        world.callers.remove(self)

    async def turn(self, names, mode, proof="", ids=(), wait=None):
        """Returns whether the work began."""
        chance, clock = self.chance, self.process.clock
        max_hold = chance.uniform(1, 5) if self.world.mixed and chance.random() < 0.02 else None
        terms = Terms(mode, chance.choice(self.world.ttls), "work", max_hold)
        holds = LeaseState([Hold(self.host.observer, name, terms) for name in names], Options())
        turns = [Turn(self.host, holds, hold) for hold in holds.holds]
        for turn in turns:
            self.checker.asks(turn)
        wait = wait or chance.choice(self.world.waits)
        self._interruptible, began = True, False
        try:
            await holds.take(clock() + wait, self.process, [(id_, proof) for id_ in ids])
            if began := await self._become_sure(holds):
                await self._work(holds, turns)
        except (LockBusy, LockLost, LockUnavailable, Cancelled) as error:
            self.checker.counts[type(error).__name__] += 1
        self._interruptible, self.works_until = False, 0.0
        await self._release(holds, turns, began)
        return began

    async def _become_sure(self, holds):
        await holds.confirm(self.process)
        return not holds.lost

    async def _work(self, holds, turns):
        world, chance, fence = self.world, self.chance, holds.fence
        for turn in turns:
            world.log(turn.name, f"{turn} starts, with fence {turn.hold.ticket.fence}")
            self.checker.starts(turn)
        fenced = [turn.name for turn in turns if turn.mode == EXCLUSIVE]
        read = {name: world.database.claim(name, fence) for name in fenced}
        long = chance.random() < self._long_turns and not world.stopping
        seconds = chance.uniform(0.3, LONGEST_WORK) if long else chance.random() * self._short_work
        self.works_until = world.clockwork.now + seconds
        await self.process.sleep(seconds)
        if chance.random() < 0.5:  # as the write guard does
            await self._become_sure(holds)
        for name, value in read.items():  # even if lost: only the fence may stop this
            if value is not None:
                world.database.commit(name, fence, value)

    async def _release(self, holds, turns, began):
        world, luck, proof = self.world, self.chance.random(), f"proof-{holds.holds[0].ticket.id}"
        handing_over = began and luck < 0.02 and not world.stopping
        for turn, hold in zip(turns, holds.holds, strict=True):
            self.checker.stops(turn)
            if handing_over:
                hold.hand_over(2, proof)
            elif began and luck > 0.99:
                hold.rest_for(0.3)
        await holds.end(SUCCEEDED, self.process)
        for turn, hold in zip(turns, holds.holds, strict=True):
            # Work that ended while its holder was sure doesn't fail for want of an answer.
            turn.trace_lost |= bool(turn.excuse) and hold.ticket.state in ("leaving", "parking")
            if began:
                world.log(turn.name, f"{turn} ends{', and is told: lost' * hold.ticket.lost}")
                self.checker.counts["leases lost"] += hold.ticket.lost
                self._check_it_was_spared(turn, hold)
            self.checker.ends(turn, "lost" if hold.ticket.lost else "released")
        if handing_over and not any(hold.ticket.lost for hold in holds.holds):
            ids = [hold.ticket.id for hold in holds.holds]
            world.tokens.append(([hold.name for hold in holds.holds], turns[0].mode, proof, ids))

    def _check_it_was_spared(self, turn, hold):
        ticket = hold.ticket
        had_whole_lease = ticket.kept_until - ticket.asked_at > ticket.ttl * 0.9
        if hold.ticket.lost and had_whole_lease and not (self.world.mixed or turn.excuse):
            raise Violation("progress", f"{turn} lost its lock to a single fault", turn.name)
