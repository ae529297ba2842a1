"""Takes each step both in a real program and in the manual's rules, and compares them."""

import asyncio
import collections
import contextlib
import contextvars
import gc
import itertools
import sqlite3
import sys

from django.db import connections, transaction
from django.db.utils import ConnectionHandler
from django.test import override_settings
from hypothesis import strategies
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import django_redislock
from django_redislock import (
    LockBusy,
    LockError,
    LockLost,
    current_lease,
    distributed_lock,
    force_release,
    list_locks,
    signals,
)
from django_redislock.testing import lose_lease

from ...app.models import Account
from ...support.postgres import default_database
from ...support.waiting import wait_until
from .rules import EXCLUSIVE, IN_TRANSIT, RESTING, Grant, OwnError, Rules, mode_of

FAKE = {"BACKEND": "django_redislock.testing.FakeBackend", "WAIT": 0, "TTL": 600}
LONG = 3600
SIGNALS = {
    signals.lock_acquired: "acquired",
    signals.lock_released: "released",
    signals.lock_lost: "lost",
    signals.lock_busy: "busy",
}

NAMES = ["one", "two", "three", "book"]
keys = strategies.sampled_from([["one"], ["two"], ["three"], ["one", "two"], ["two", "three"]])
options = strategies.sampled_from(
    [
        {},
        {"fenced": True},
        {"min_hold": LONG},
        {"fenced": True, "min_hold": LONG},
        {"until_commit": False},
        {"on_lost": "log"},
    ]
)
# "book" is also taken by readers, and as a semaphore.
modes = strategies.sampled_from([{"shared": True}, {"limit": 2}, {}])
locks = strategies.one_of(
    strategies.tuples(keys, options),
    strategies.tuples(strategies.just(["book"]), modes),
    strategies.tuples(strategies.just(["book", "one"]), strategies.just({})),
)
picks = strategies.integers(0, 3)  # counted back from the latest
seldom = strategies.sampled_from([False, False, True])


def pick_from(candidates, pick):
    return candidates[-1 - pick % len(candidates)]


def outcome_of(step):
    try:
        return step(), None
    except (LockError, OwnError, asyncio.CancelledError) as error:
        return None, type(error)


def when(condition):
    """Django refuses every statement in a transaction that is marked for rollback."""

    def holds(self):
        transactions = self.rules.atomics + self.rules.others
        return condition(self) and not any(each.must_roll_back for each in transactions)

    return precondition(holds)


@contextlib.contextmanager
def other_database(entry):
    before = connections["other"]
    handler = ConnectionHandler({"default": {}, "other": dict(entry)})
    connections["other"] = handler["other"]
    try:
        yield
    finally:
        connections["other"].close()
        connections["other"] = before


class Leases(RuleBasedStateMachine):
    def __init__(self, program, database, other):
        super().__init__()
        self.rules, self.program = Rules(program.is_async), program
        self.real = {}  # the real lease for each of the rules'
        self.tasks = []  # each of the rules', with what runs a function there
        self.generators = {}  # by the rules' leases, each with its real lease
        self.tokens = {}  # by their senders
        self.values = itertools.count()
        self.heard, self.seen_by_hooks = [], []
        self.cleanup = cleanup = contextlib.ExitStack()
        cleanup.callback(program.close)
        # "twin" grants the same names again, as a Redis that has lost its data does.
        down = {"LOCATION": f"unix://{database['NAME']}.no-redis", "WAIT": 0}
        aliases = {"default": FAKE, "twin": FAKE, "down": down}
        cleanup.enter_context(override_settings(REDISLOCK=aliases))
        for connected in (default_database(database), other_database(other)):
            program.run(connected.__enter__)
            cleanup.callback(program.run, connected.__exit__, None, None, None)
        self.onlooker = sqlite3.connect(database["NAME"], isolation_level=None)
        cleanup.callback(self.onlooker.close)
        self.onlooker.execute("ATTACH ? AS other", [other["NAME"]])
        self.onlooker.executescript(
            "PRAGMA synchronous=OFF; PRAGMA other.synchronous=OFF; DELETE FROM app_account; "
            "DELETE FROM other.app_account; DELETE FROM django_redislock_fence"
        )
        for signal in SIGNALS:
            signal.connect(self.hear)
            cleanup.callback(signal.disconnect, self.hear)

    def hear(self, signal, name, using, id=None, **details):
        if using == "default" and name in NAMES:  # other tests' leases may be collected now
            self.heard.append((SIGNALS[signal], name, id))

    def step(self, expected, real):
        """Returns the results of both, which are None if they raised."""
        modelled, expected_error = outcome_of(expected)
        result, error = outcome_of(real)
        assert error == expected_error
        self.follow_losses()
        return modelled, result

    def take(self, expected, real):
        modelled, lease = self.step(expected, real)
        if modelled:
            self.real[modelled] = lease

    def follow_losses(self):
        while self.rules.refused:  # only the database knew of the later holder, so tell the backend
            force_release(self.rules.refused.pop())
        if self.program.is_async:
            self.follow_cancellation()

    def follow_cancellation(self):
        lost = [s for s in self.rules.scopes if s.lease.running and s.lease.must_stop]
        assert self.program.was_cancelled() == bool(lost)
        error = asyncio.CancelledError
        while lost and lost[0] in self.rules.blocks:
            self.rules.leave(fails=True)
            _, error = outcome_of(lambda error=error: self.program.leave(error()))
        assert error is LockLost or not lost

    # Taking.

    @when(lambda self: len(self.rules.blocks) < 6)
    @rule(lock=locks, then=strategies.sampled_from([["task", "loss"], ["task"], ["loss"], [], []]))
    def with_lock(self, lock, then=()):
        """With what often follows, since single steps would seldom bring three together."""
        names, options = lock
        self.take(
            lambda: self.rules.enter(names, options),
            lambda: self.program.enter(distributed_lock(names, **options)),
        )
        if "task" in then:
            self.start_task()
        if "loss" in then and self.losable():
            self.lose(pick=0)

    @when(lambda self: True)
    @rule(lock=locks)
    def acquire(self, lock):
        names, options = lock
        self.take(
            lambda: self.rules.acquire(names, options),
            lambda: self.program.call(distributed_lock(names, **options), "acquire"),
        )

    @when(lambda self: not any(lease.lost for lease in self.rules.leases))
    @rule()
    def with_unavailable_lock(self):
        lock = distributed_lock("unavailable", using="down", on_unavailable="run")
        self.take(self.rules.enter_unavailable, lambda: self.program.enter(lock))

    @when(lambda self: self.real)
    @rule(pick=picks)
    def with_lease(self, pick):
        lease = pick_from(list(self.real), pick)
        if not lease.must_stop:
            self.step(
                lambda: self.rules.enter_lease(lease), lambda: self.program.enter(self.real[lease])
            )

    @when(lambda self: any(sender not in self.rules.leases for sender in self.tokens))
    @rule(pick=picks)
    def resume(self, pick):
        sender = pick_from([each for each in self.tokens if each not in self.rules.leases], pick)
        self.take(
            lambda: self.rules.resume(sender),
            lambda: self.program.call(django_redislock, "resume", self.tokens[sender]),
        )

    # Tasks and generators.

    @when(lambda self: self.rules.scopes)
    @rule()
    def start_task(self):
        self.tasks.append((self.rules.start_task(), self.program.start_task()))

    @when(lambda self: self.tasks)
    @rule(pick=picks)
    def write_in_task(self, pick):
        task, run_there = pick_from(self.tasks, pick)
        value = next(self.values)
        self.step(
            lambda: self.rules.write_in_task(task, value), lambda: run_there(lambda: write(value))
        )

    @when(lambda self: len(self.generators) < 2)
    @rule(lock=locks)
    def start_generator(self, lock):
        names, options = lock
        lease, started = self.step(
            lambda: self.rules.start_generator(names, options),
            lambda: self.program.start_generator(distributed_lock(names, **options)),
        )
        if lease:
            self.generators[lease] = started

    @when(lambda self: self.generators)
    @rule(pick=picks, ends=seldom, is_lost=seldom)
    def step_generator(self, pick, ends, is_lost):
        lease = pick_from(list(self.generators), pick)
        generator, real = self.generators[lease]
        if is_lost and not lease.lost:
            self.step(lambda: self.rules.lose(lease), lambda: lose_lease(real))
            return
        value = None if ends else next(self.values)
        function = None if ends else lambda: write(value)
        self.step(
            lambda: self.rules.step_generator(lease, value),
            lambda: self.program.step_generator(generator, function),
        )
        if not lease.running:
            del self.generators[lease]

    @precondition(lambda self: self.generators)
    @rule(pick=picks)
    def close_generator(self, pick):
        lease = pick_from(list(self.generators), pick)
        generator, _ = self.generators.pop(lease)
        self.step(
            lambda: self.rules.release(lease, fails=True),
            lambda: self.program.close_generator(generator),
        )

    # Ending.

    @precondition(lambda self: self.rules.blocks)
    @rule(fails=seldom)
    def leave_block(self, fails):
        def expected():
            self.rules.leave(fails)
            if fails:
                raise OwnError

        self.step(expected, lambda: self.program.leave(OwnError() if fails else None))

    @precondition(lambda self: self.rules.atomics)
    @rule()
    def leave_transaction(self):
        while self.rules.atomics:
            self.leave_block(fails=False)

    @precondition(lambda self: self.real)
    @rule(pick=picks, fails=seldom)
    def release(self, pick, fails):
        lease = pick_from(list(self.real), pick)
        self.release_lease(lease, fails)

    def release_lease(self, lease, fails):
        def real():
            if fails:
                self.program.release_in_finally(self.real[lease], OwnError())
            else:
                self.program.call(self.real[lease], "release")

        self.step(lambda: self.rules.release(lease, fails, goes_on=True), real)

    def alone(self):
        return [each for each in self.real if each.alone and mode_of(each.options) == EXCLUSIVE]

    @when(alone)
    @rule(pick=picks)
    def hand_over(self, pick):
        lease = pick_from(self.alone(), pick)
        _, token = self.step(
            lambda: self.rules.hand_over(lease),
            lambda: self.program.call(self.real[lease], "hand_over", within=LONG),
        )
        if token:
            self.tokens[lease] = token

    def droppable(self):
        scoped = [scope.current for scope in self.rules.scopes]
        scoped += [scope.current for task, _ in self.tasks for scope in task.scopes]
        bare = [each for each in self.alone() if each.running and each not in scoped]
        # A name is noticed to be dropped only with the last lease that has ever had it.
        uses = collections.Counter(grant for each in self.real for grant in each.grants)
        only = [each for each in bare if all(uses[grant] == 1 for grant in each.grants)]
        return [each for each in only if not each.options.get("fenced")]

    @precondition(droppable)
    @rule(pick=picks)
    def drop(self, pick):
        lease = pick_from(self.droppable(), pick)
        del self.real[lease]
        self.rules.drop(lease)
        self.program.run(gc.collect)  # the traceback of an earlier step may refer to it
        self.the_right_signals_were_sent()
        for grant in lease.grants:
            if grant.name not in self.rules.names:
                force_release(grant.name)  # as its TTL would

    # What others do.

    def losable(self):
        return [lease for lease in self.real if lease in self.rules.leases and not lease.lost]

    @precondition(losable)
    @rule(pick=picks)
    def lose(self, pick):
        lease = pick_from(self.losable(), pick)
        self.step(lambda: self.rules.lose(lease), lambda: lose_lease(self.real[lease]))

    def overtakable(self):
        if self.rules.atomics:  # SQLite has one writer at a time
            return []
        grants = [grant for grant in self.rules.names.values() if isinstance(grant, Grant)]
        return [grant for grant in grants if grant.fenced and not grant.afterwards]

    @precondition(overtakable)
    @rule(pick=picks)
    def overtake(self, pick):
        """A later holder comes and goes, and only the database knows."""
        grant = pick_from(self.overtakable(), pick)
        grant.overtaken = True
        later = distributed_lock(grant.name, fenced=True, using="twin")
        self.program.run(contextvars.Context().run, later(lambda: None))

    @precondition(lambda self: RESTING in self.rules.names.values() and not self.rules.atomics)
    @rule()
    def end_min_holds(self):
        for lock in list_locks():
            if self.rules.names[lock.name] == RESTING:
                del self.rules.names[lock.name]
                self.program.run(force_release, lock.name, lock.holders[0].id)

    # The database.

    @when(lambda self: len(self.rules.atomics) < 3)
    @rule()
    def atomic(self):
        self.step(self.rules.begin, lambda: self.program.enter_sync(transaction.atomic()))

    @when(lambda self: True)
    @rule()
    def write(self):
        value = next(self.values)
        self.step(lambda: self.rules.write(value), lambda: self.program.run(write, value))

    @when(lambda self: not self.rules.others and len(self.rules.blocks) < 5)
    @rule()
    def atomic_on_other(self):
        block = transaction.atomic(using="other")
        self.step(self.rules.begin_on_other, lambda: self.program.enter_sync(block))

    @when(lambda self: True)
    @rule()
    def write_to_other(self):
        value = next(self.values)
        self.step(
            lambda: self.rules.write_to_other(value),
            lambda: self.program.run(write, value, "other"),
        )

    @when(lambda self: self.rules.atomics)
    @rule(action=strategies.sampled_from(["look", "lock", "write", "raise"]), names=keys)
    def on_commit(self, action, names):
        argument = names[0] if action == "lock" else next(self.values)
        self.step(
            lambda: self.rules.on_commit(action, argument),
            lambda: self.program.run(transaction.on_commit, lambda: self.hook(action, argument)),
        )

    @when(lambda self: len(self.rules.blocks) < 5)
    @rule(names=keys, options=options, fails=strategies.booleans())
    def atomic_around_lock(self, names, options, fails):
        """The commonest shape of all, which single steps would seldom finish."""
        depth = len(self.rules.blocks)
        self.atomic()
        self.with_lock((names, options))
        while len(self.rules.blocks) > depth:
            self.check()
            self.leave_block(fails and len(self.rules.blocks) == depth + 1)

    def hook(self, action, argument):
        self.seen_by_hooks.append(sorted(lock.name for lock in list_locks()))
        if action == "raise":
            raise OwnError
        if action == "write":
            write(argument)
        if action == "lock":
            with contextlib.suppress(LockBusy), distributed_lock(argument):
                self.seen_by_hooks.append(argument)

    # What must be so after each step.

    @invariant()
    def check(self):
        self.the_right_names_are_taken()
        self.each_lease_knows_its_state()
        self.the_right_writes_have_landed()
        self.the_right_signals_were_sent()

    def the_right_names_are_taken(self):
        expected = {
            name: "held" if isinstance(state, Grant) else state
            for name, state in self.rules.names.items()
        }
        found = list_locks()
        assert {lock.name: state_of(lock) for lock in found} == expected
        for lock in found:
            assert len(lock.holders) == max(len(self.rules.holders[lock.name]), 1)

    def each_lease_knows_its_state(self):
        for lease, real in self.real.items():
            assert real.lost == lease.lost
            assert outcome_of(real.check)[1] == (
                None if lease.running and not lease.lost else LockLost
            )
        for lease, (_, real) in self.generators.items():
            assert real.lost == lease.lost
        scopes = self.rules.scopes
        assert self.program.run(current_lease) is (
            self.real[scopes[-1].current] if scopes else None
        )

    def the_right_writes_have_landed(self):
        rows = self.onlooker.execute("SELECT balance FROM app_account ORDER BY id")
        assert [value for (value,) in rows] == self.rules.committed
        rows = self.onlooker.execute("SELECT balance FROM other.app_account ORDER BY id")
        assert [value for (value,) in rows] == self.rules.committed_to_other
        assert self.seen_by_hooks == self.rules.seen_by_hooks

    def the_right_signals_were_sent(self):
        due = sum(map(len, self.rules.signals.values())) + self.rules.times_busy
        wait_until(lambda: len(self.heard) >= due, 5)  # a loss may be reported by another thread
        by_name, by_grant = collections.defaultdict(list), collections.defaultdict(list)
        for signal, name, id_ in self.heard:
            if signal != "busy":
                by_name[name].append(signal)
                by_grant[name, id_].append(signal)
        assert (by_name, len(self.heard)) == (self.rules.signals, due)
        assert all(sent[0] == "acquired" and len(sent) <= 2 for sent in by_grant.values())

    def teardown(self):
        with self.cleanup:
            if sys.exc_info()[0]:  # the rules and the program have parted
                return self.give_up()
            while self.rules.blocks:
                self.leave_block(fails=False)
            for pick in range(len(self.tasks)):
                self.write_in_task(pick)
            while self.generators:
                self.close_generator(pick=0)
            for lease in list(self.rules.leases):
                self.release_lease(lease, fails=False)
            self.check()
            held = "SELECT name FROM django_redislock_fence WHERE holder != ''"
            assert self.onlooker.execute(held).fetchall() == []

    def give_up(self):
        """A lease that stayed would send its last signal during another example."""
        self.program.leave_all()
        for lease in self.real.values():
            with contextlib.suppress(LockLost):
                self.program.release_in_finally(lease, OwnError())
        for generator, _ in self.generators.values():
            self.program.close_generator(generator)


def write(value, database="default"):
    Account.objects.using(database).create(balance=value)


def state_of(lock):
    return IN_TRANSIT if lock.holders[0].in_transit else RESTING if lock.resting else "held"
