"""A database transaction, as far as locks care: the leases that it keeps until it has ended.

A lease whose work ends inside a transaction asks it to `keep()` it. The connection's `Guard` owns
the transaction, and says when it has ended. The leases then release their own names.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Final, Literal, NamedTuple, Protocol

from django.db import connections

from ..core.hold import Hold
from ..core.keeper import Keeper
from ..utils.threads import register_at_fork

Connection = Any

# How a lease's work, or a transaction, has ended.
Ending = Literal["succeeded", "failed quietly", "failed", "abandoned"]
SUCCEEDED: Final = "succeeded"
FAILED_QUIETLY: Final = "failed quietly"  # its caller may go on, and so must be told of a loss
FAILED: Final = "failed"  # an exception is on its way, or nobody is left to tell
ABANDONED: Final = "abandoned"  # failed, and its database connection can't be used to tidy up

# For all threads. They let most callers skip the slow look at this thread's connections.
without_autocommit: set[weakref.ref[Any]] = set()
_keeping: set[weakref.ref[Transaction]] = set()


class GuardedLease(Protocol):
    """What a connection asks of a lease."""

    holds: Sequence[Hold]
    commit_fence: Any
    min_hold: float

    @property
    def is_handed_over(self) -> bool: ...

    @property
    def is_inherited(self) -> bool: ...

    @property
    def options(self) -> Any: ...

    @property
    def lost(self) -> bool: ...

    @property
    def sure(self) -> bool: ...

    def wait_if_in_doubt(self) -> bool:
        """Wait while it is in doubt, and say whether it was. Raises `LockLost` if it is lost."""

    def raise_if_lost(self) -> None: ...

    def overtaken(self) -> Exception:
        """Its fence has shown a later holder. Returns the error to raise."""

    # These two are for all of a transaction's leases at once, so that they share round trips.

    @staticmethod
    def transaction_committed(leases: Sequence[Any], transaction: Transaction) -> None:
        """Called only if there are hooks to run before the transaction ends."""

    @staticmethod
    def transaction_ended(leases: Sequence[Any], transaction: Transaction, ending: Ending) -> None:
        """They may be told twice."""


class CheckedHook(ABC):
    """An `on_commit` hook that can refuse the commit."""

    @abstractmethod
    def before_commit(self, hooks: Sequence[CheckedHook]) -> None:
        """Raise to roll back. `hooks` are all of this kind that the commit will run, in order."""


class _Kept(NamedTuple):
    holder: GuardedLease
    savepoints: Collection[object]  # rolling back to one of these undoes all its work


class Transaction:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.kept: list[_Kept] = []
        self.is_fenced = False  # by a lease that it keeps, or has kept
        self._by_name: dict[tuple[Keeper, str], tuple[GuardedLease, Hold]] = {}
        self._ref = weakref.ref(self, _keeping.discard)

    def holders(self) -> list[GuardedLease]:
        return [kept.holder for kept in self.kept]

    def keep(self, holder: GuardedLease, began_in_block: bool) -> None:
        savepoints = tuple(self.connection.savepoint_ids) if began_in_block else ()
        self.kept.append(_Kept(holder, savepoints))
        self._index(holder)
        self.is_fenced = self.is_fenced or bool(holder.commit_fence)
        _keeping.add(self._ref)

    def find(self, keeper: Keeper, names: Collection[str]) -> list[tuple[GuardedLease, Hold]]:
        """For each name that it keeps, its hold, and the lease that reserves it for longest."""
        return [found for name in names if (found := self._by_name.get((keeper, name)))]

    def mark_for_rollback(self) -> None:
        if self.connection.in_atomic_block:
            self.connection.set_rollback(True)

    def announce_hooks(self) -> None:
        """It has committed, and its hooks are about to run."""
        if holders := self.holders():
            holders[0].transaction_committed(holders, self)

    def end(self, ending: Ending) -> None:
        """After an interruption, call it again."""
        self._let_go(ending, lambda kept: True)

    def roll_back_to(self, savepoint: object) -> None:
        self._let_go(FAILED, lambda kept: savepoint in kept.savepoints)

    def end_early_for(self, hold: Hold) -> None:
        """After the commit, while its hooks run."""
        self._let_go(SUCCEEDED, lambda kept: hold in kept.holder.holds)

    def forget(self) -> None:
        self._keep_only([])

    def _let_go(self, ending: Ending, goes: Callable[[_Kept], bool]) -> None:
        if going := [kept.holder for kept in self.kept if goes(kept)]:
            going[0].transaction_ended(going, self, ending)
            self._keep_only([kept for kept in self.kept if not goes(kept)])

    def _keep_only(self, staying: list[_Kept]) -> None:
        self.kept = staying
        self._by_name = {}
        for kept in staying:
            self._index(kept.holder)
        if not staying:
            self.is_fenced = False
            _keeping.discard(self._ref)

    def _index(self, holder: GuardedLease) -> None:
        for hold in holder.holds:
            earlier, its_hold = self._by_name.get((hold.keeper, hold.name), (holder, None))
            earlier_lasts_longer = its_hold is hold and _reservation(earlier) > _reservation(holder)
            if not earlier_lasts_longer:
                self._by_name[hold.keeper, hold.name] = (holder, hold)


def _reservation(holder: GuardedLease) -> tuple[bool, float]:
    return holder.is_handed_over, holder.min_hold


def transaction_in_any_thread() -> bool:
    """Whether there may be one. It spares async code the trip to its ORM thread."""
    return bool(without_autocommit)


def transactions_in_this_thread() -> Sequence[Transaction]:
    if not without_autocommit:
        return ()
    return [guard.transaction for guard in _guards_of_this_thread() if guard.in_transaction]


def anything_is_kept() -> bool:
    return bool(_keeping)


def kept_in_any_thread(keeper: Keeper, names: Collection[str]) -> bool:
    return any(transaction.find(keeper, names) for transaction in _all_that_keep())


def kept_in_this_thread(
    keeper: Keeper, names: Collection[str]
) -> Iterator[tuple[GuardedLease, Hold]]:
    """By its open transactions, and by those whose hooks are running."""
    for guard in _guards_of_this_thread():
        for transaction in (*guard.committed, guard.transaction):
            yield from transaction.find(keeper, names)


def leases_kept_in_this_thread() -> Iterator[GuardedLease]:
    for guard in _guards_of_this_thread():
        for transaction in (*guard.committed, guard.transaction):
            for kept in transaction.kept:
                yield kept.holder


def stop_keeping_for_hooks(hold: Hold) -> None:
    """That releases it, if only a committed transaction of this thread still needs it."""
    for guard in _guards_of_this_thread():
        for transaction in guard.committed:
            transaction.end_early_for(hold)


def _all_that_keep() -> list[Transaction]:
    return [transaction for ref in list(_keeping) if (transaction := ref())]


def _forget_inherited_leases() -> None:
    """A forked child that closed its copy of a connection would else free its parent's locks."""
    for transaction in _all_that_keep():
        transaction.forget()


register_at_fork(after_in_child=_forget_inherited_leases)


def _guards_of_this_thread() -> list[Any]:
    opened = connections.all(initialized_only=True)
    return [guard for one in opened if (guard := getattr(one, "redislock_guard", None))]
