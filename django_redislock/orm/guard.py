"""The write guard, which sees each statement and the end of each transaction.

Each connection has one `Guard`, with two jobs:

- Before a write or a commit, it asks the leases that the calling code works under, and for a commit
  those that the transaction keeps. It waits for one that is in doubt, refuses for one that is lost,
  and has a fenced one pass its fence. In autocommit, that takes a transaction around the write.
- It owns the connection's `Transaction`, and tells it of each commit and rollback, so that the
  leases which it keeps can go.

The leases are found by a function that `leases/coverage.py` supplies. Under Django's `TestCase`
nothing commits, and `testcase.py` stands in.

Django has a hook for statements, and none before a commit or after a rollback. So this
module wraps those methods on each connection. It also reads a connection's undocumented
state: `atomic_blocks`, `autocommit`, `closed_in_transaction`, `execute_wrappers`,
`in_atomic_block`, `needs_rollback`, `run_on_commit` and `savepoint_ids`.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.transaction import get_connection

from ..utils.context import context_variable
from . import atomic, testcase
from .read_only import ReadOnlyWatch
from .sqlite import read_ahead
from .statements import may_write
from .transaction import (
    ABANDONED,
    FAILED,
    SUCCEEDED,
    CheckedHook,
    Connection,
    Ending,
    GuardedLease,
    Transaction,
    without_autocommit,
)

FindHolders = Callable[[], Sequence[GuardedLease]]

_WRAPPED = ("close", "commit", "rollback", "savepoint_rollback", "set_autocommit")

# The transactions whose `on_commit` hooks this code is part of.
_running_hooks_of = context_variable("django_redislock_hooks")


def guard_all_connections(holders_in_scope: FindHolders) -> None:
    def holders_here() -> Sequence[GuardedLease]:
        holders = holders_in_scope()
        for transaction in _running_hooks_of.get() or ():
            holders = [*holders, *transaction.holders()]
        return holders

    def guard(connection: Connection, **signal: Any) -> None:
        if not hasattr(connection, "redislock_guard"):
            connection.redislock_guard = Guard(connection, holders_here)
        connection.redislock_guard.start_afresh()

    def around_exit(block: Any, exit: Callable[..., None], error: tuple[Any, ...]) -> None:
        if guard := getattr(get_connection(block.using), "redislock_guard", None):
            guard.exit_atomic(block, functools.partial(exit, block), error)
        else:
            exit(block, *error)

    atomic.wrap_exit(around_exit)
    connection_created.connect(guard, weak=False)
    # A program that imports us late has connections already, which would stay unguarded.
    # Django lists only the calling thread's. With us in INSTALLED_APPS, this is skipped.
    if BaseDatabaseWrapper.__subclasses__():
        for candidate in gc.get_objects():
            # Not isinstance(), which wakes lazy objects.
            if issubclass(type(candidate), BaseDatabaseWrapper) and candidate.connection:
                guard(candidate)


def unguarded_cursor(connection: Connection) -> contextlib.AbstractContextManager[Any]:
    connection.ensure_connection()
    guard: Guard = connection.redislock_guard
    return guard.unguarded_cursor()


def _wait_until_all_are_sure(holders: Sequence[GuardedLease]) -> None:
    """During the wait for one, another that had passed may be lost."""
    had_to_wait = True
    while had_to_wait:
        had_to_wait = any(holder.wait_if_in_doubt() for holder in holders)


def _raise_if_any_is_lost(holders: Sequence[GuardedLease]) -> None:
    """After a commit. The release can show a loss that nobody here had heard of."""
    for holder in holders:
        holder.raise_if_lost()


class Guard:
    """One for each connection."""

    def __init__(self, connection: Connection, holders_here: FindHolders) -> None:
        self.connection = connection
        self.transaction = Transaction(connection)  # the one that is open, or the next
        self.committed: list[Transaction] = []  # their hooks are running, so they still keep leases
        self.read_only = ReadOnlyWatch()
        self._holders_here = holders_here
        self._ref = weakref.ref(self, without_autocommit.discard)
        self._used = False  # a statement has been sent since the last commit or rollback
        self._off = False  # for our own statements
        self._exiting: Transaction | None = None  # its outermost atomic block is ending
        # Looked up on the class for each call, so that others can still patch it there.
        self._django = type(connection)
        for method in _WRAPPED:
            setattr(connection, method, getattr(self, method))
        # Not last: a caller's execute_wrapper() block, which may be open, pops the last.
        connection.execute_wrappers.insert(0, self.execute)

    def start_afresh(self) -> None:
        self.end_transaction(FAILED)
        self._note_autocommit()

    @property
    def in_transaction(self) -> bool:
        connection = self.connection
        if connection.closed_in_transaction:
            return False
        if connection.atomic_blocks:
            return testcase.has_own_block(connection)
        return self._used and not connection.autocommit

    @property
    def between_transactions(self) -> bool:
        """Whether our own statements would be committed apart from the program's."""
        return not (self.connection.in_atomic_block or self.in_transaction)

    @contextlib.contextmanager
    def unguarded_cursor(self) -> Iterator[Any]:
        """For our own statements. If they begin a transaction, it ends with them."""
        connection = self.connection
        was_off = self._off
        alone = not connection.autocommit and self.between_transactions
        try:
            self._off = True
            with connection.cursor() as cursor:
                yield cursor
            if alone:
                with connection.wrap_database_errors:
                    connection.connection.commit()
        except BaseException:
            if alone:  # not Django's rollback(), which drops the hooks of the commit before
                with contextlib.suppress(connection.Database.Error):
                    connection.connection.rollback()
            raise
        finally:
            self._off = was_off

    # Statements.

    def execute(
        self, execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any
    ) -> Any:
        if self._off:
            return execute(sql, params, many, context)
        holders = self._holders_here()
        if holders and testcase.stands_in_for_autocommit(self.connection):
            testcase.allow_statement(self, holders, sql)
        elif holders:
            self.allow_statement(holders, sql)
            if self.is_fenced_by(holders) and self.connection.autocommit and may_write(sql):
                with self._own_transaction():  # whose commit passes the fence
                    self.read_only.note(sql)
                    return read_ahead(context, execute(sql, params, many, context))
        if (holders or self.transaction.kept) and self._is_in_fenced_transaction(holders):
            if self.read_only.is_last_chance(sql):
                self.allow_commit()
            self.read_only.note(sql)
        if not self._used:
            self._used = True
            self._note_autocommit()  # we miss the set_autocommit() that opens the connection
        return execute(sql, params, many, context)

    def allow_statement(self, holders: Sequence[GuardedLease], sql: object) -> None:
        alias = self.connection.alias
        for holder in holders:
            if not holder.sure and may_write(sql):
                _wait_until_all_are_sure(holders)
            fence = holder.commit_fence
            if fence and fence.database != alias and may_write(sql):
                fence.allow_write_to(alias)

    def is_fenced_by(self, holders: Sequence[GuardedLease]) -> bool:
        """Whether any of them has its fence in this database."""
        fences = [holder.commit_fence for holder in holders]
        return any(fence.database == self.connection.alias for fence in fences if fence)

    def _is_in_fenced_transaction(self, holders: Sequence[GuardedLease]) -> bool:
        return not self.connection.autocommit and (
            self.transaction.is_fenced or any(holder.commit_fence for holder in holders)
        )

    @contextlib.contextmanager
    def _own_transaction(self) -> Iterator[None]:
        # Not atomic(), which knows only the connections in django.db.connections.
        try:
            self.set_autocommit(False, force_begin_transaction_with_broken_autocommit=True)
            yield
            self.commit()
        except BaseException:
            self._abort()
            raise
        finally:
            self.set_autocommit(True)

    # The end of an atomic block.

    def exit_atomic(self, block: Any, exit: Callable[..., None], error: tuple[Any, ...]) -> None:
        connection = self.connection
        if testcase.stands_in_for_a_transaction(connection, block):
            testcase.exit_atomic(self, exit, error)
        elif self.transaction.kept and not connection.savepoint_ids:
            self._exit_outermost(exit, error)
        else:
            exit(*error)

    def _exit_outermost(self, exit: Callable[..., None], error: tuple[Any, ...]) -> None:
        """If this commits, the leases go only after the hooks, however those end."""
        transaction = self.transaction
        outer_hooks = _running_hooks_of.get()
        holders = transaction.holders()
        try:
            self._exiting = transaction
            exit(*error)
        finally:
            self._exiting = None
            if has_committed := transaction in self.committed:
                _running_hooks_of.set(outer_hooks)
                self.committed.remove(transaction)
                transaction.end(SUCCEEDED)
        if has_committed:
            _raise_if_any_is_lost(holders)

    # In place of the connection's methods.

    def commit(self) -> None:
        connection = self.connection
        if not connection.in_atomic_block:  # else Django refuses
            try:
                self._used = True  # so that the fence's statement stays in this transaction
                self.check_hooks()
                self.allow_commit()
            except BaseException:
                self._abort()  # atomic() rolls back only after the database's own errors
                raise
        self._django.commit(connection)
        self.read_only.reset()
        transaction = self.transaction
        if transaction is not self._exiting:
            return self.end_transaction(SUCCEEDED)
        self._used = False
        self.transaction = Transaction(connection)  # for the hooks' own
        self.committed.append(transaction)
        if connection.run_on_commit:
            _running_hooks_of.set([*(_running_hooks_of.get() or ()), transaction])
            transaction.announce_hooks()

    def rollback(self) -> None:
        self._django.rollback(self.connection)
        self.end_transaction(FAILED)

    def savepoint_rollback(self, sid: str) -> None:
        self._django.savepoint_rollback(self.connection, sid)
        self.transaction.roll_back_to(sid)

    def close(self) -> None:
        try:
            self._django.close(self.connection)
        finally:
            # Django leaves an SQLite database in memory open.
            if self.connection.connection is None or self.connection.closed_in_transaction:
                without_autocommit.discard(self._ref)
                self.end_transaction(ABANDONED)

    def set_autocommit(self, autocommit: bool, *args: Any, **kwargs: Any) -> None:
        connection = self.connection
        if connection.autocommit:
            self._used = False
        elif autocommit and not connection.in_atomic_block:
            if self._used and connection.vendor != "postgresql":  # which refuses
                self.commit()  # as the database is about to
            elif not self._used:
                self.transaction.end(FAILED)  # in case its end was interrupted
        try:
            self._django.set_autocommit(connection, autocommit, *args, **kwargs)
        finally:
            self._note_autocommit()

    # The parts of those. `testcase.py` uses them too.

    def check_hooks(self) -> None:
        registered = self.connection.run_on_commit
        hooks = [hook for _, hook, _ in registered if isinstance(hook, CheckedHook)]
        for hook in hooks:
            hook.before_commit(hooks)

    def allow_commit(self) -> None:
        holders = (*self._holders_here(), *self.transaction.holders())
        for holder in holders:
            holder.wait_if_in_doubt()
            fence = holder.commit_fence
            if fence and not holder.is_inherited and not fence.admits(self.connection):
                raise holder.overtaken()
        if holders:
            _wait_until_all_are_sure(holders)

    def _abort(self) -> None:
        try:
            self.rollback()
        except Error:
            self.close()

    def end_transaction(self, ending: Ending) -> None:
        self._used = False
        self.read_only.reset()
        if holders := self.transaction.holders():
            self.transaction.end(ending)
            if ending is SUCCEEDED:
                _raise_if_any_is_lost(holders)

    def _note_autocommit(self) -> None:
        if self.connection.autocommit:
            without_autocommit.discard(self._ref)
        else:
            without_autocommit.add(self._ref)
