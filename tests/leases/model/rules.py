"""What the manual says of leases and transactions, as plain data with no lock behind it.

A method stands for one step of a program. It raises the error that the real step must raise.
"""

import collections
import contextlib
from dataclasses import dataclass, field

from django_redislock import LockBusy, LockLost

RESTING, IN_TRANSIT = "resting", "in transit"


class OwnError(Exception):
    """Raised by the program's own work."""


@dataclass(eq=False)
class Grant:
    """One name, from its `lock_acquired` to its end. Leases that re-enter it share it."""

    name: str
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


class Rules:
    def __init__(self, is_async):
        self.hooks_reenter = not is_async  # there they run for another task than the scopes'
        self.names = {}  # each that is taken, with its Grant, RESTING or IN_TRANSIT
        self.blocks = []
        self.leases = []
        self.committed = []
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

    # Taking.

    def enter(self, names, options, reenters=True):
        lease = self.acquire(names, options, reenters)
        self.blocks.append(Scope(lease, lease))
        return lease

    def acquire(self, names, options, reenters=False):
        ours = {name: self._ours(name, reenters) for name in sorted(names)}
        if any(name in self.names for name, grant in ours.items() if not grant):
            self.times_busy += 1
            raise LockBusy
        if options.get("on_lost") != "log" and any(g and g.lost for g in ours.values()):
            raise LockLost
        return self._lease([grant or self._grant(name) for name, grant in ours.items()], options)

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

    def _grant(self, name):
        self.names[name] = grant = Grant(name)
        self.signals[name].append("acquired")
        return grant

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

    # Ending.

    def leave(self, fails):
        block = self.blocks.pop()
        if isinstance(block, Atomic):
            self._leave_atomic(block, fails)
        else:
            self.release(block.lease, fails, whole_block=block.took_it)

    def release(self, lease, fails, whole_block=False, afterwards=None):
        if not lease.running:
            return
        lease.running = False
        if not (fails or lease.lost):
            lease.afterwards = afterwards or (RESTING if lease.options.get("min_hold") else None)
        if self.atomics and lease.options.get("until_commit", True):
            self.atomics[-1 if whole_block else 0].kept.append(lease)
        else:
            self._let_go(lease)
        if lease.must_stop:
            self._spoil_transaction()
            if not fails:
                raise LockLost

    def hand_over(self, lease):
        if lease.lost or not lease.running:
            raise LockLost
        self.release(lease, fails=False, afterwards=IN_TRANSIT)

    def _let_go(self, lease):
        lease.ended_lost = lease.lost
        self.leases.remove(lease)
        for grant in lease.grants:
            grant.leases.remove(lease)
            grant.afterwards = lease.afterwards or grant.afterwards
            if not (grant.leases or grant.lost):
                self.signals[grant.name].append("released")
                del self.names[grant.name]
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
                self.signals[grant.name].append("lost")
                del self.names[grant.name]

    # The database.

    def begin(self):
        self.blocks.append(Atomic())

    def write(self, value):
        if any(lease.must_stop for lease in self._guarding()):
            self._spoil_transaction()
            raise LockLost
        if self.atomics:
            self.atomics[-1].writes.append(value)
        else:
            self._check_commit(self._guarding())
            self.committed.append(value)

    def _guarding(self):
        taken_by_scopes = [scope.lease for scope in self.scopes if scope.took_it]
        fenced = [lease for lease in self.leases if lease.running and lease.options.get("fenced")]
        bare = [lease for lease in fenced if lease not in taken_by_scopes]
        return bare + [scope.lease for scope in reversed(self.scopes)]

    def _spoil_transaction(self):
        for atomic in self.atomics[-1:]:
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
        for lease in atomic.kept:
            lease.afterwards = None
            self._let_go(lease)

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
            for lease in atomic.kept:
                self._let_go(lease)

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
