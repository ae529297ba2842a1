"""Carrying out requests on the tables: read, let the rules decide, and write.

A write of a whole row fails if another process has written it since the read, and the steps are
then decided anew. A holder that only renews or releases makes its second try as an edit of its own
ticket, which nobody else's writes can make fail. A caller that asks joins the line, where others
respect its turn.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass

from ...contract.messages import EXCLUSIVE, Intent, Request
from ...utils.batches import batches
from .rules import Answer, Lock
from .sql import Conflict
from .table import Table

_MOST_EDITS = 20  # in one statement, as each nests its SQL one level deeper


@dataclass(slots=True, eq=False)
class Step:
    """One intent of a request."""

    request: Request
    intent: Intent
    answer: Answer | None = None  # it stays None if the request names another epoch


class Exchange:
    """One job's requests."""

    def __init__(self, table: Table, process: str, on_write: Callable[[Lock], None]) -> None:
        self._table = table
        self._process = process
        self._on_write = on_write

    def try_short_cut(self, steps: Sequence[Step], in_line: Container[str]) -> None:
        """A lock with one holder at a time is taken in one statement, and freed in one.

        The steps are one request's. Those that get no answer are left to `carry_out`.
        """
        request = steps[0].request
        with contextlib.suppress(Conflict):
            if request.kind == "unlock":
                plain = [step.intent for step in steps if _is_plain_release(step.intent)]
                freed = self._table.free_if_alone(plain) if plain else ()
                for step in steps:
                    step.answer = Answer("freed") if step.intent.id in freed else None
            elif request.kind == "ask" and len(steps) == 1 and not request.adopts:
                self._try_to_take(steps[0], is_in_line=steps[0].intent.id in in_line)

    def _try_to_take(self, step: Step, is_in_line: bool) -> None:
        if is_in_line and step.intent.terms.mode != EXCLUSIVE:
            return  # the rules also call those behind it that can share the lock
        if fence := self._table.take_if_free(step.intent, step.request.epoch.id, is_in_line):
            step.answer = Answer("granted", fence)

    def carry_out(self, steps: Sequence[Step]) -> None:
        """Give each step its answer. Without any, it still finds the epoch."""
        single: list[Step] = []
        lists: dict[Request, list[Step]] = {}
        for step in steps:
            if step.request.kind == "ask" and len(step.request.intents) > 1:
                lists.setdefault(step.request, []).append(step)
            else:
                single.append(step)
        if single or not lists:
            self._settle(single)
        for its_steps in lists.values():
            self._take_all_or_none(its_steps)

    def _settle(self, steps: Sequence[Step]) -> None:
        beaten = collections.deque(_by_lock_and_kind(self._try(steps, may_edit=False)))
        while beaten:  # each try that fails has let another process through
            if again := self._try(beaten.popleft(), may_edit=True):
                beaten.append(again)

    def _try(self, steps: Sequence[Step], may_edit: bool) -> list[Step]:
        """Returns the steps whose write has failed. With `may_edit`, all are about one lock."""
        locks = self._read(steps)
        steps = self._in_this_epoch(steps)
        for step in steps:
            step.answer = _decide(locks[step.intent.name], step)
        changed = [lock for lock in locks.values() if lock.changed]
        if may_edit and changed and not changed[0].needs_whole_row:
            written = [lock for lock in changed if self._table.edit(lock)]
        else:
            for lock in changed:
                lock.bring_readers_along()
            written = self._table.write(changed)
        beaten = set(changed) - set(written)
        for lock in beaten:
            lock.keep_only_arrivals()
        self._follow_up([lock for lock in locks.values() if lock not in beaten])
        self._table.write_lines([lock for lock in changed if lock in beaten])
        return [step for step in steps if locks[step.intent.name] in beaten]

    def _take_all_or_none(self, steps: Sequence[Step]) -> None:
        """No statement can do that, so a part that was taken in a race is given back at once."""
        locks = self._read(steps)
        if not self._in_this_epoch(steps):
            return
        answer = self._take_if_all_are_free(steps, locks)
        if not answer:
            # Also what an earlier try has taken. To hold it while waiting could be a deadlock.
            intents = {step.intent.name: step.intent for step in steps}
            taken = [name for name, intent in intents.items() if intent.id in locks[name].holders]
            self.change(taken, lambda lock: lock.unlock(intents[lock.name]))
        for step in steps:
            step.answer = answer or Answer("apart")

    def _take_if_all_are_free(self, steps: Sequence[Step], locks: dict[str, Lock]) -> Answer | None:
        if any(lock.holders or lock.waiters for lock in locks.values()):
            return None
        last_fence = max(lock.fence for lock in locks.values())
        for lock in locks.values():
            lock.fence = last_fence  # so that all give the same next one
        answers = [locks[step.intent.name].ask(step.intent, may_queue=False) for step in steps]
        if any(answer.verdict != "granted" for answer in answers):
            return None
        written = self._table.write(list(locks.values()))
        self._follow_up(written)
        return answers[0] if len(written) == len(locks) else None

    def change(self, names: Sequence[str], change: Callable[[Lock], object]) -> None:
        """Change each of those locks atomically."""
        while names:
            locks = self._table.read(names)
            for lock in locks:
                change(lock)
            changed = [lock for lock in locks if lock.changed]
            written = self._table.write(changed)
            self._follow_up(written)
            names = [lock.name for lock in changed if lock not in written]

    def _read(self, steps: Sequence[Step]) -> dict[str, Lock]:
        names = dict.fromkeys(step.intent.name for step in steps)
        waiters = [step.intent.id for step in steps if not step.intent.fence]
        return {lock.name: lock for lock in self._table.read(names, waiters)}

    def _in_this_epoch(self, steps: Sequence[Step]) -> list[Step]:
        assert self._table.epoch
        return [step for step in steps if step.request.epoch.id == self._table.epoch.id]

    def _follow_up(self, locks: Sequence[Lock]) -> None:
        """Their rows are as they should be. Bring their lines up to date, and call who is next."""
        if any(lock.joined for lock in locks):
            self._table.listen(self._process)
        self._table.write_lines(locks)
        concerned: list[str] = []
        for lock in locks:
            if lock.changed or lock.departed:
                concerned += lock.called()
                concerned += lock.displaced
                self._on_write(lock)
        self._table.hint(concerned)


def _decide(lock: Lock, step: Step) -> Answer:
    request = step.request
    if request.kind == "unlock":
        return lock.unlock(step.intent)
    if request.kind == "renew":
        return lock.renew(step.intent)
    if request.adopts:
        return lock.adopt(step.intent, *request.adopts)
    return lock.ask(step.intent, request.may_queue)


def _is_plain_release(intent: Intent) -> bool:
    return bool(intent.fence) and not (intent.tombstone or intent.restore)


def _by_lock_and_kind(steps: Sequence[Step]) -> Iterator[Sequence[Step]]:
    """So that no step which needs the whole row holds a renewal back."""
    groups: dict[tuple[str, str], list[Step]] = {}
    for step in steps:
        groups.setdefault((step.intent.name, step.request.kind), []).append(step)
    for group in groups.values():
        yield from batches(group, _MOST_EDITS)
