"""What the manual says of leases and transactions, as plain data with no lock behind it.

A method stands for one step of a program. It raises the error that the real step must raise.
"""

import collections
import contextlib
from dataclasses import dataclass, field

from django_redislock import InvalidLock, LockBusy, LockLost

RESTING, IN_TRANSIT = "resting", "in transit"
EXCLUSIVE, SHARED = "exclusive", "shared"


def mode_of(options):
    return SHARED if options.get("shared") else options.get("limit", EXCLUSIVE)


class OwnError(Exception):
    """Raised by the program's own work."""


@dataclass(eq=False)
class Grant:
    """One name, from its `lock_acquired` to its end. Leases that re-enter it share it."""

    name: str
    mode: object = EXCLUSIVE  # or SHARED, or a semaphore's limit
    leases: list = field(default_factory=list)
    lost: bool = False
    overtaken: bool = False  # the database would refuse its fenced leases
    afterwards: str | None = None  # RESTING or IN_TRANSIT

    @property
    def fenced(self):
        return any(lease.options.get("fenced") for lease in self.leases)


@dataclass(eq=False)
class Lease:
    grants: list
    options: dict
    running: bool = True  # when it stops, a transaction may still keep its grants
    afterwards: str | None = None
    kept_by: int = 0  # that many transactions
    is_bare: bool = False
    ended_lost: bool | None = None  # None until it has let its grants go

    @property
    def lost(self):
        return any(g.lost for g in self.grants) if self.ended_lost is None else self.ended_lost

    @property
    def must_stop(self):
        return self.lost and self.options.get("on_lost") != "log"

    @property
    def overtaken(self):
        fenced = self.options.get("fenced") and self.ended_lost is None
        return bool(fenced) and any(grant.overtaken for grant in self.grants)

    @property
    def alone(self):
        return all(grant.leases == [self] and not grant.afterwards for grant in self.grants)


@dataclass(eq=False)
class Scope:
    lease: Lease
    current: Lease  # what the program sees. `with lease:` re-enters with a lease that it doesn't.
    took_it: bool = True  # else the lease began before the block


@dataclass(eq=False)
class Atomic:
    writes: list = field(default_factory=list)
    hooks: list = field(default_factory=list)
    kept: list = field(default_factory=list)
    fenced: list = field(default_factory=list)  # the grants whose fence rows it has written
    must_roll_back: bool = False


@dataclass(eq=False)
class OtherAtomic:
    """A transaction on the second database."""

    writes: list = field(default_factory=list)
    kept: list = field(default_factory=list)
    must_roll_back: bool = False


@dataclass(eq=False)
class Task:
    """Work that began inside these scopes, and after those fenced leases had been acquired."""

    scopes: list
    bare: list


class Rules:
    def __init__(self, is_async):
        self.hooks_reenter = not is_async  # there they run for another task than the scopes'
        self.names = {}  # each that is taken, with its Grant, RESTING or IN_TRANSIT
        self.holders = collections.defaultdict(list)  # all of a name's grants
        self.blocks = []
        self.leases = []
        self.committed = []
        self.committed_to_other = []
        self.signals = collections.defaultdict(list)
        self.times_busy = 0
        self.seen_by_hooks = []
        self.refused = []  # the names of a lease whose commit the database has refused

    @property
    def scopes(self):
        return [block for block in self.blocks if isinstance(block, Scope)]

    @property
    def atomics(self):
        return [block for block in self.blocks if isinstance(block, Atomic)]

    @property
    def others(self):
        return [block for block in self.blocks if isinstance(block, OtherAtomic)]

    @property
    def in_transaction(self):
        return bool(self.atomics or self.others)

    # Taking.

    def enter(self, names, options, reenters=True):
        lease = self._take(names, options, reenters)
        self.blocks.append(Scope(lease, lease))
        return lease

    def acquire(self, names, options):
        lease = self._take(names, options, reenters=False)
        lease.is_bare = True
        return lease

    def _take(self, names, options, reenters):
        mode = mode_of(options)
        ours = {name: self._ours(name, reenters) for name in sorted(names)}
        if any(grant and grant.mode not in (EXCLUSIVE, mode) for grant in ours.values()):
            raise InvalidLock
        if not all(grant or self._has_room(name, mode) for name, grant in ours.items()):
            self.times_busy += 1
            raise LockBusy
        if options.get("on_lost") != "log" and any(g and g.lost for g in ours.values()):
            raise LockLost
        grants = [grant or self._grant(name, mode) for name, grant in ours.items()]
        return self._lease(grants, options)

    def _has_room(self, name, mode):
        if name not in self.names:
            return True
        holders = self.holders[name]
        if mode == EXCLUSIVE or not holders or holders[0].mode != mode:
            return False
        return mode == SHARED or len(holders) < mode

    def _lease(self, grants, options):
        lease = Lease(grants, options)
        for grant in grants:
            if options.get("fenced") and not grant.fenced:
                grant.overtaken = False
                for atomic in self.atomics[-1:]:
                    atomic.fenced.append(grant)
            grant.leases.append(lease)
        self.leases.append(lease)
        return lease

    def _ours(self, name, reenters):
        """The grant that an enclosing scope has, or that is kept for the transaction alone."""
        for lease in [scope.lease for scope in reversed(self.scopes) if reenters]:
            for grant in lease.grants:
                if grant.name == name and lease.running:
                    return grant
        for lease in reversed(self.leases):
            for grant in lease.grants:
                if grant.name == name and not lease.running:
                    in_the_way = any(other.running or other.afterwards for other in grant.leases)
                    return None if in_the_way else grant
        return None

    def _grant(self, name, mode):
        self.names[name] = grant = Grant(name, mode)
        self.holders[name].append(grant)
        self.signals[name].append("acquired")
        return grant

    def _end_grant(self, grant, signal):
        self.signals[grant.name].append(signal)
        self.holders[grant.name].remove(grant)
        del self.names[grant.name]
        for other in self.holders[grant.name]:
            self.names[grant.name] = other

    def enter_lease(self, lease):
        if not lease.running or lease.must_stop:
            raise LockLost
        if any(scope.lease is lease for scope in self.scopes):
            inner = self._lease(lease.grants, {**lease.options, "min_hold": None})
            self.blocks.append(Scope(inner, lease))
        else:
            self.blocks.append(Scope(lease, lease, took_it=False))

    def enter_unavailable(self):
        """The work goes ahead on a lease that is lost from the start."""
        lease = self._lease([Grant("unavailable", lost=True)], {"on_lost": "log"})
        self.blocks.append(Scope(lease, lease))
        return lease

    def resume(self, sender):
        if sender.afterwards != IN_TRANSIT or sender.lost:
            raise LockLost
        sender.afterwards = None
        names = [grant.name for grant in sender.grants]
        for name in names:
            del self.names[name]
        return self.acquire(names, sender.options)

    # Work that goes on beside the program's own.

    def start_task(self):
        return Task(self.scopes, self._bare_and_fenced())

    def write_in_task(self, task, value):
        """A scope that has ended still counts, if its lease was lost."""
        scopes = [s for s in task.scopes if s in self.blocks or s.lease.must_stop]
        bare = [lease for lease in task.bare if lease.running]
        self.write(value, bare + [scope.lease for scope in reversed(scopes)])

    def start_generator(self, names, options):
        """The call leaves its lease to the generator, and a transaction keeps the names too."""
        lease = self._take(names, options, reenters=True)
        call = self._lease(lease.grants, {**options, "min_hold": None})
        self.release(call, fails=False, whole_block=True)
        return lease

    def step_generator(self, lease, value):
        """It writes the value, or ends if there is none."""
        try:
            if lease.must_stop:
                raise LockLost
            if value is not None:
                self.write(value, self._guarding(lease))
        except LockLost:
            self.release(lease, fails=True)
            raise
        if value is None:
            self.release(lease, fails=False)

    # Ending.

    def leave(self, fails):
        block = self.blocks.pop()
        if isinstance(block, Atomic):
            self._leave_atomic(block, fails)
        elif isinstance(block, OtherAtomic):
            self._leave_other(block, fails)
        else:
            self.release(block.lease, fails, whole_block=block.took_it)

    def release(self, lease, fails, whole_block=False, afterwards=None, goes_on=False):
        if not lease.running:
            return
        lease.running = False
        if not (fails or lease.lost):
            lease.afterwards = afterwards or (RESTING if lease.options.get("min_hold") else None)
        if self.in_transaction and lease.options.get("until_commit", True):
            atomics = self.atomics[-1:] if whole_block else self.atomics[:1]
            for transaction in atomics + self.others:
                transaction.kept.append(lease)
                lease.kept_by += 1
        else:
            self._let_go(lease)
        if lease.must_stop:
            self._spoil(self.atomics)
            self._spoil(self.others)
            if goes_on or not fails:
                raise LockLost

    def hand_over(self, lease):
        if lease.lost or not lease.running:
            raise LockLost
        self.release(lease, fails=False, afterwards=IN_TRANSIT)

    def _stop_keeping(self, transaction, committed):
        for lease in transaction.kept:
            lease.kept_by -= 1
            if not committed:
                lease.afterwards = None
            if not lease.kept_by:
                self._let_go(lease)

    def _let_go(self, lease):
        lease.ended_lost = lease.lost
        self.leases.remove(lease)
        for grant in lease.grants:
            grant.leases.remove(lease)
            grant.afterwards = lease.afterwards or grant.afterwards
            if not (grant.leases or grant.lost):
                self._end_grant(grant, "released")
                if grant.afterwards:
                    self.names[grant.name] = grant.afterwards

    def drop(self, lease):
        """Nothing renews it any more, so it counts as lost."""
        self.lose(lease)
        self._let_go(lease)

    def lose(self, lease):
        for grant in lease.grants:
            if not grant.lost:
                grant.lost = True
                self._end_grant(grant, "lost")

    # The database.

    def begin(self):
        self.blocks.append(Atomic())

    def write(self, value, guarding=None):
        guarding = self._guarding() if guarding is None else guarding
        if any(lease.must_stop for lease in guarding):
            self._spoil(self.atomics)
            raise LockLost
        if self.atomics:
            self.atomics[-1].writes.append(value)
        else:
            self._check_commit(guarding)
            self.committed.append(value)

    def _guarding(self, *innermost):
        scoped = [scope.lease for scope in reversed(self.scopes)]
        return [*self._bare_and_fenced(), *innermost, *scoped]

    def _bare_and_fenced(self):
        bare = [lease for lease in self.leases if lease.is_bare and lease.running]
        return [lease for lease in bare if lease.options.get("fenced")]

    def _spoil(self, atomics):
        for atomic in atomics[-1:]:
            atomic.must_roll_back = True

    def _check_commit(self, leases):
        """The manual leaves open which lease is asked first, so this order is the product's."""
        for lease in leases:
            if lease.overtaken and not lease.lost:
                self.refused += [grant.name for grant in lease.grants]
                self.lose(lease)
            if lease.must_stop:
                raise LockLost

    def _leave_atomic(self, atomic, fails):
        if fails or atomic.must_roll_back:
            self._roll_back(atomic)
        elif self.atomics:
            outer = self.atomics[-1]
            outer.writes += atomic.writes
            outer.hooks += atomic.hooks
            outer.kept += atomic.kept
            outer.fenced += atomic.fenced
        else:
            self._commit(atomic)

    def _roll_back(self, atomic):
        for grant in atomic.fenced:
            grant.overtaken = True
        self._stop_keeping(atomic, committed=False)

    def _commit(self, atomic):
        try:
            self._check_commit(self._guarding() + atomic.kept)
        except LockLost:
            self._roll_back(atomic)
            raise
        self.committed += atomic.writes
        try:
            for hook in atomic.hooks:
                self.run_hook(*hook)
        finally:
            self._stop_keeping(atomic, committed=True)

    def on_commit(self, *hook):
        if self.atomics:
            self.atomics[-1].hooks.append(hook)
        else:
            self.run_hook(*hook)

    def run_hook(self, action, argument):
        self.seen_by_hooks.append(sorted(self.names))
        if action == "raise":
            raise OwnError
        if action == "write":
            self.write(argument)
        if action == "lock":
            with contextlib.suppress(LockBusy):
                self.enter([argument], {}, self.hooks_reenter)
                self.seen_by_hooks.append(argument)
                self.leave(fails=False)

    # The second database, which the fence doesn't protect.

    def begin_on_other(self):
        self.blocks.append(OtherAtomic())

    def write_to_other(self, value):
        """The manual leaves open which of the two errors comes first, so this is the product's."""
        guarding = self._guarding()
        for lease in guarding:
            is_refused = lease.lost and any(each.must_stop for each in guarding)
            if is_refused or (lease.options.get("fenced") and lease.ended_lost is None):
                self._spoil(self.others)
                raise LockLost if is_refused else InvalidLock
        (self.others[0].writes if self.others else self.committed_to_other).append(value)

    def _leave_other(self, atomic, fails):
        commits = not (fails or atomic.must_roll_back)
        is_refused = commits and any(each.must_stop for each in self._guarding() + atomic.kept)
        if commits and not is_refused:
            self.committed_to_other += atomic.writes
        self._stop_keeping(atomic, committed=commits and not is_refused)
        if is_refused:
            raise LockLost
