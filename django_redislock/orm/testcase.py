"""Under Django's `TestCase` nothing ever commits, as each test runs inside atomic blocks.

There, the outermost `atomic` block of the test's own stands in for the transaction. This module
reads which blocks are whose from `atomic_blocks`, `savepoint_ids` and `_from_testcase`, which
Django doesn't document.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ..exceptions import LockError
from .statements import may_write
from .transaction import FAILED, SUCCEEDED, Connection, Ending, GuardedLease, Transaction


class Guard(Protocol):
    """What this module needs of the one in `guard.py`, which imports it."""

    connection: Connection
    transaction: Transaction

    def allow_statement(self, holders: Sequence[GuardedLease], sql: object) -> None: ...

    def is_fenced_by(self, holders: Sequence[GuardedLease]) -> bool: ...

    def check_hooks(self) -> None: ...

    def allow_commit(self) -> None: ...

    def end_transaction(self, ending: Ending) -> None: ...


def has_own_block(connection: Connection) -> bool:
    """Whether the innermost of the blocks that are open is the program's own."""
    return not connection.atomic_blocks[-1]._from_testcase


def stands_in_for_a_transaction(connection: Connection, block: Any) -> bool:
    blocks = connection.atomic_blocks
    return len(blocks) > 1 and blocks[-2]._from_testcase and not block._from_testcase


def stands_in_for_autocommit(connection: Connection) -> bool:
    """Whether this is a test that has no block of its own that could be rolled back."""
    blocks = connection.atomic_blocks
    if not (blocks and blocks[0]._from_testcase):
        return False
    own = sum(not block._from_testcase for block in blocks)
    savepoints = connection.savepoint_ids
    return not any(savepoints[len(savepoints) - own :])


def allow_statement(guard: Guard, holders: Sequence[GuardedLease], sql: object) -> None:
    """In place of autocommit, where each write passes the fence, and a refusal breaks nothing."""
    try:
        guard.allow_statement(holders, sql)
        if guard.is_fenced_by(holders) and may_write(sql):
            guard.allow_commit()
    except LockError:
        if not guard.connection.needs_rollback:
            _mend_before_the_next_statement(guard.connection)
        raise


def _mend_before_the_next_statement(connection: Connection) -> None:
    """The ORM is about to mark the test's own transaction as broken, though nothing was sent."""

    def mend(execute: Callable[..., Any], *statement: Any) -> Any:
        connection.execute_wrappers.remove(mend)
        connection.needs_rollback = False
        return execute(*statement)

    connection.execute_wrappers.insert(0, mend)


def exit_atomic(guard: Guard, exit: Callable[..., None], error: tuple[Any, ...]) -> None:
    """End the block that stands in for a transaction, with all the checks of a commit."""
    connection = guard.connection
    has_savepoint = connection.savepoint_ids[-1]
    if not (guard.transaction.kept or has_savepoint):
        return exit(*error)
    ending: Ending = FAILED
    try:
        if error[0] is None and not connection.needs_rollback:
            guard.check_hooks()
            guard.allow_commit()
            ending = SUCCEEDED
    except BaseException as refusal:
        error = (type(refusal), refusal, refusal.__traceback__)
        raise
    finally:
        exit(*error)
        guard.end_transaction(ending)
