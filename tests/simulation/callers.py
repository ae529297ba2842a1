"""What the simulated programs do: take locks of every mode, work, and let go."""

import math

from django_redislock.contract.messages import EXCLUSIVE, SHARED, Terms
from django_redislock.core.hold import Hold
from django_redislock.exceptions import LockBusy, LockLost, LockUnavailable
from django_redislock.leases.options import Options
from django_redislock.leases.state import LeaseState
from django_redislock.orm.transaction import FAILED, SUCCEEDED

from .checks.history import Call
from .clockwork import Cancelled

SEMAPHORE = "the process's limit"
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
    (["pool"], SEMAPHORE),
    (["pool"], SEMAPHORE),
]
NAMES = sorted({name for names, _ in LOCKS for name in names})
LONGEST_WORK = 16
HAND_OVER_WITHIN, MIN_HOLD = 2, 0.3
_USUAL, _WITH_MIN_HOLD = Options(), Options(min_hold=MIN_HOLD)


class Caller:
    def __init__(self, world, host):
        is_victim = world.hosts[0] is host
        self._long_turns = world.long_turns if is_victim else world.others_long_turns
        self._short_work = world.pace if is_victim else world.others_work
        self.works_until = 0.0
        self.world, self.host, self.process, self.chance = world, host, host.process, world.chance
        self._history, self._safety, self._clockwork = world.history, world.safety, world.clockwork
        self._interruptible = False
        self.thread = self.process.start(self._run())

    def cancel(self):
        if self._interruptible:
            self.thread.cancel()

    async def _run(self):
        world, chance = self.world, self.chance
        while not world.stopping:
            if self.host.resting:
                await self.process.sleep(1)
            elif world.tokens and chance.random() < 0.5:
                # A message may be delivered twice.
                token = world.tokens.pop() if chance.random() < 0.7 else world.tokens[-1]
                await self.call(*token)
            else:
                names, mode = chance.choice(world.locks)
                await self.call(names, str(self.host.limit) if mode == SEMAPHORE else mode)
            await self.process.sleep(chance.random() * world.pace)
        world.callers.remove(self)

    async def call(self, names, mode, adopts=(), wait=None, ttl=None):
        """Returns whether the work began. With a `ttl`, it has no `max_hold` to shorten that."""
        world, chance = self.world, self.chance
        is_bounded = world.mixed and not ttl and chance.random() < 0.02
        max_hold = chance.uniform(1, 5) if is_bounded else None
        terms = Terms(mode, ttl or chance.choice(world.ttls), "work", max_hold)
        holds = [Hold(self.host.observer, name, terms) for name in names]
        lease = LeaseState(holds, _WITH_MIN_HOLD if chance.random() < 0.01 else _USUAL)
        wait = wait or chance.choice(world.waits)
        call = Call(self.host, lease, terms, wait, {hold.name: hold.ticket.id for hold in holds})
        self._history.begin(call)
        if adopts:
            self._history.adoptions.append(call)
        self._interruptible, began = True, False
        try:
            await lease.take(call.give_up_at, self.process, adopts)
            call.waiting, call.granted_at = False, self._clockwork.now
            await lease.confirm(self.process)
            if began := not lease.lost:
                await self._work(call)
        except (LockBusy, LockLost, LockUnavailable, Cancelled) as error:
            self._history.counts[type(error).__name__] += 1
            if isinstance(error, LockBusy | LockUnavailable):
                self._history.log(call.name, "%s is told: %s", call, str(error))
                world.progress.saw_error(call, isinstance(error, LockUnavailable))
        self._interruptible, self.works_until, call.waiting = False, 0.0, False
        await self._release(call, began)
        return began

    async def _work(self, call):
        world, chance, lease = self.world, self.chance, call.lease
        self._history.counts["grants"] += len(call.turns)
        for turn in call.turns:
            self._history.log(turn.name, "%s starts, with fence %d", turn, lease.fence)
            self._safety.starts(turn, lease.fence)
        self._safety.check_replica_has(call)
        long = chance.random() < self._long_turns and not world.stopping
        seconds = chance.uniform(0.3, LONGEST_WORK) if long else chance.random() * self._short_work
        self.works_until = self._clockwork.now + seconds
        await self.process.sleep(seconds)
        if (luck := chance.random()) < 0.5:  # as before a write
            await lease.confirm(self.process)
        elif luck < 0.55:  # as before a commit
            await lease.renew(self.process)

    async def _release(self, call, began):
        world, lease, luck = self.world, call.lease, self.chance.random()
        proof = f"proof-{call.turns[0].id}" if began and luck < 0.02 and not world.stopping else ""
        for turn in call.turns:
            self._safety.stops(turn)
        if proof:
            lease.hand_over_at_end(HAND_OVER_WITHIN, proof)
        lost = await lease.end(SUCCEEDED if began else FAILED, self.process)
        rests_for = HAND_OVER_WITHIN if proof else lease.options.min_hold
        self.host.had_ticket_at = max(self.host.had_ticket_at, self._clockwork.now + rests_for)
        self._history.end(call)
        for turn in call.turns if began else ():
            self._history.log(turn.name, "%s ends%s", turn, ", and is told: lost" * lost)
            self._safety.ends(turn, "lost" if lost else "released")
        if lost and call.granted_at < math.inf:
            self._history.counts["leases lost"] += 1
            world.progress.saw_loss(call)
        elif proof:
            names, adopts = [t.name for t in call.turns], [(t.id, proof) for t in call.turns]
            world.tokens.append((names, call.terms.mode, adopts))
