"""Who may lose a lock, get an error, or be served first. The checks of safety are Redis's."""

from django_redislock.contract.messages import SHARED

from ..checks.history import REPLACED, Violation
from ..checks.safety import Safety, conflict

A_FEW = 12  # round trips
FIRST_GRACE_ENDS = 3.5


class SafetyAndOrder(Safety):
    def starts(self, turn, fence):
        super().starts(turn, fence)
        self._check_reader_was_not_starved(turn.call)
        history = self._history
        for other in history.turns.values():
            if other.name == turn.name and self._was_passed(other.call, turn.call):
                raise Violation("queue order", f"{turn} is served before {other}", turn.name)

    def _check_reader_was_not_starved(self, call):
        """Where all are readers, nothing but a lost race can hold one up."""
        if call in self._history.adoptions:  # it must win one, which is a stated limit
            return
        only_readers = (
            all(mode == SHARED for _, mode in self._world.locks) and call.terms.mode == SHARED
        )
        waited = self._clockwork.now - max(call.asked_at, FIRST_GRACE_ENDS)
        troubles = self._history.troubles
        one_ask = A_FEW * call.host.round_trip
        asks = 2 if one_ask > call.terms.ttl / 2 else 1  # a grant as old as that is asked for again
        if only_readers and not troubles and waited > 0.1 + asks * one_ask:
            raise Violation(
                "progress", f"{call} has waited {waited:.2f} s among readers", call.name
            )

    def _was_passed(self, earlier, later):
        history = self._history
        in_line_at = earlier.asked_at + 0.01 + A_FEW * earlier.host.round_trip
        return (
            earlier.waiting
            and in_line_at < later.asked_at
            and earlier.give_up_at > earlier.host.process.clock()
            and len(earlier.turns) == 1
            and conflict([earlier.turns[0], later.turns[0]])
            and not (earlier in history.adoptions or later in history.adoptions)
            and not history.troubles_of(earlier.host, earlier.asked_at)
            and not history.troubles_of(later.host, later.asked_at)
        )


class Progress:
    def __init__(self, world):
        self._world, self._history = world, world.history

    def saw_error(self, call, unavailable):
        """It was told that the lock is busy, or that the database is unavailable."""
        troubles = self._history.troubles_of(call.host, call.asked_at)
        has_time_left = call.host.process.clock() < call.give_up_at
        if has_time_left and not (unavailable and troubles):
            text = f"{call} gets an error while its wait has time left"
            raise Violation("trouble stays where it is", text, call.name)

    def saw_loss(self, call):
        if any(turn.excuse for turn in call.turns) or call.terms.max_hold:
            return
        ttl = call.terms.ttl
        troubles = self._history.troubles_of(call.host, call.asked_at)
        is_one_short_fault = len(troubles) == 1 and troubles[0].end - troubles[0].start < ttl / 2
        if ttl < A_FEW * call.host.round_trip or self._permit_was_put_back_twice(call, troubles):
            return
        if not troubles or (is_one_short_fault and ttl >= 30):
            kinds = ", ".join(one.kind for one in troubles) or "none"
            text = f"{call} lost its lock, and its troubles were: {kinds}"
            raise Violation("a healthy holder keeps its lock", text, call.name)

    def _permit_was_put_back_twice(self, call, troubles):
        """By a sender that had not heard yet that its token was used, and by the adopter."""
        return call.terms.mode.isdigit() and any(
            adoption.name == call.name and adoption.asked_at < one.start < adoption.asked_at + 8
            for adoption in self._history.adoptions
            for one in troubles
            if one.kind == REPLACED
        )
