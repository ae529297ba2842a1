"""Trouble stays where it is: who may be held up, for how long, and who may lose a lock."""

import math

from .history import (
    AFTERMATH,
    DISCONNECTED,
    FORGOT,
    FROZEN,
    GRACE,
    OFFER_LEASE,
    REPLACED,
    SILENT_REPLICA,
    Violation,
)

LOOK_EVERY = 0.25
A_FEW = 8  # requests
WITH_A_LOOK_UP = 4  # round trips of a request, while the replica is silent
WITHOUT_REPLICA_WITHIN = 5
HEARD_WITHIN = 1.5  # a heartbeat each second, and a margin
# Through any other trouble, a caller gets no error while its wait has time left.
MAY_END_A_WAIT = (DISCONNECTED, REPLACED)


class Progress:
    def __init__(self, world):
        self._world, self._history, self._clockwork = world, world.history, world.clockwork
        self._held_up = {}  # calls that wait for free locks with no good reason, and since when
        self._roll_calls, self._on_new_server = [-math.inf], False  # when each began
        self._silent_since = math.inf  # of a primary, until its replica runs a script
        self._silent_failover = (-math.inf, -math.inf)  # the start and the end of the latest
        self._clockwork.later(LOOK_EVERY, self._look)

    def saw_silent_primary(self):
        """It is to be replaced, and does not refuse connections meanwhile."""
        self._silent_since = self._clockwork.now

    def saw_first_script(self, node, on_new_server):
        """The first since that server forgot, which begins a roll call."""
        if node is self._world.primary:
            self._roll_calls.append(self._clockwork.now)
            self._on_new_server = on_new_server or node.promoted
            if on_new_server:
                self._silent_failover = self._silent_since, self._clockwork.now
                self._silent_since = math.inf

    # A healthy caller gets a free lock.

    def _look(self):
        now, held_up = self._clockwork.now, {}
        for call in self._history.calls:
            if call.waiting and now > call.asked_at + LOOK_EVERY and self._is_held_up(call):
                held_up[call] = since = self._held_up.get(call, now)
                if now > since + 1 + self._a_few_requests(call.host):
                    text = f"{call} is healthy, and has waited {now - since:.2f} s for a free lock"
                    raise Violation("trouble stays where it is", text, call.name)
        self._held_up = held_up
        self._clockwork.later(LOOK_EVERY, self._look)

    def _a_few_requests(self, host):
        recent = self._history.troubles_since(self._clockwork.now)
        silent = any(one.kind == SILENT_REPLICA for one in recent)
        return A_FEW * host.round_trip * (WITH_A_LOOK_UP if silent else 1)

    def _is_held_up(self, call):
        return self._is_free(call) and not self._may_be_held_up(call, self._clockwork.now)

    def _is_free(self, call):
        """Whether nobody else has one of its names, or is in trouble in the queue for one."""
        history, node = self._history, self._world.primary
        ours = {turn.name: turn.id for turn in call.turns}
        if any(node.value_of(name) not in (None, id_) for name, id_ in ours.items()):
            return False
        troubled = {one.host for one in history.troubles_since(self._clockwork.now)}
        for id_, state in node.live_tickets().items():
            if ours.get(history.names[id_], id_) != id_:
                turn = history.turns.get(id_)
                if state != "waiting" or not turn or turn.host in troubled:
                    return False
        return True

    def _may_be_held_up(self, call, at):
        if self._ttl_is_too_short(call):
            return True
        for trouble in self._history.troubles_of(call.host, at):
            if trouble.kind == SILENT_REPLICA:
                if at < trouble.start + WITHOUT_REPLICA_WITHIN:
                    return True
            elif trouble.kind != FORGOT:
                return True
        # A server that refuses our commands has pauses of its own.
        return bool(self._world.refused) or at < self._latest_end_of_roll_call()

    def _ttl_is_too_short(self, call):
        ttl = min(call.terms.ttl, call.terms.max_hold or math.inf)
        return ttl < A_FEW * call.host.round_trip

    def _latest_end_of_roll_call(self):
        world, began = self._world, self._roll_calls[-1]
        # Who has lost a subscription distrusts the server's count of them for the grace.
        troubles = self._history.troubles_since(began - GRACE)
        recounts = any(one.kind not in (FORGOT, FROZEN, SILENT_REPLICA) for one in troubles)
        end = began + GRACE * (recounts or self._on_new_server)
        longest = began + max(world.config.ttl, GRACE)
        for trouble in troubles:
            if trouble.kind != FORGOT and trouble.start < end + 1 and self._is_awaited(trouble):
                end = max(end, min(trouble.end + AFTERMATH, longest))
        return end + 0.5 + max(map(self._a_few_requests, world.hosts))

    def _is_awaited(self, trouble):
        """Not a process that was idle when it froze, nor one that has missed a whole roll call."""
        *earlier, latest = self._roll_calls
        lasts = max(self._world.config.ttl, GRACE) + 1
        missed = any(trouble.start < began < latest - lasts for began in earlier)
        return not (trouble.kind == FROZEN and (trouble.idle or missed))

    def saw_error(self, call, unavailable):
        """It was told that the lock is busy, or that Redis is unavailable."""
        # A request on a new connection takes several round trips, and so can outlast its cause.
        began = self._clockwork.now - self._a_few_requests(call.host)
        # A process that was frozen learns only now how its request ended.
        frozen = [one for one in self._history.troubles_of(call.host, began) if one.kind == FROZEN]
        since = min([began, *(one.start for one in frozen)])
        troubles = self._history.troubles_of(call.host, since)
        if call.host.process.clock() < call.give_up_at:
            if not (unavailable and any(one.kind in MAY_END_A_WAIT for one in troubles)):
                text = f"{call} gets an error while its wait has time left"
                raise Violation("trouble stays where it is", text, call.name)
        elif unavailable and not self._may_be_held_up(call, began):
            text = f"{call} is healthy, and finds Redis unavailable"
            raise Violation("trouble stays where it is", text, call.name)

    # A healthy holder keeps its lock.

    def saw_loss(self, call):
        if any(turn.excuse for turn in call.turns) or call.terms.max_hold:
            return
        world, ttl = self._world, call.terms.ttl
        since = call.asked_at if len(call.turns) > 1 else call.granted_at - call.host.round_trip
        troubles = self._history.troubles_of(call.host, since)
        if self._in_first_moment(call, troubles) or self._ttl_is_too_short(call):
            return
        if self._roll_call_is_too_short(call.host, troubles):
            return
        if self._failover_was_too_long(call) or self._permit_was_put_back_twice(call, troubles):
            return
        harmless = (FORGOT,) if ttl < 10 else (FORGOT, SILENT_REPLICA)
        if all(one.kind in harmless for one in troubles):
            # Such servers have pauses of their own, or may have gone back to an earlier epoch.
            spared = not (troubles and world.mixed and (world.refused or world.proxied))
        else:
            single = len(troubles) == 1 or not world.mixed
            short = all(one.end - one.start < ttl / 2 for one in troubles)
            spared = single and short and ttl >= 30 and not world.refused
        if spared:
            kinds = ", ".join(one.kind for one in troubles) or "none"
            text = f"{call} lost its lock, and its troubles were: {kinds}"
            raise Violation("a healthy holder keeps its lock", text, call.name)

    def _roll_call_is_too_short(self, host, troubles):
        """For a far holder that must first connect anew, or sit out a WAIT and a look-up."""
        kinds = {one.kind for one in troubles}
        is_delayed = REPLACED in kinds or {FORGOT, SILENT_REPLICA} <= kinds
        return is_delayed and max(self._world.config.ttl, GRACE) < 1 + 2 * A_FEW * host.round_trip

    def _failover_was_too_long(self, call):
        """The old primary may have gone on alone, been flushed, and stopped waiting for it."""
        began, ended = self._silent_failover
        last_heard = began - HEARD_WITHIN - 2 * call.host.round_trip
        return ended > call.asked_at and ended > last_heard + self._world.config.ttl

    def _permit_was_put_back_twice(self, call, troubles):
        """Without messages, a sender learns only from its next poll that its token was used."""
        if not (b"PUBLISH" in self._world.refused and call.terms.mode.isdigit()):
            return False
        return any(
            adoption.name == call.name and adoption.asked_at < one.start < adoption.granted_at + 1
            for adoption in self._history.adoptions
            if adoption.granted_at < math.inf
            for one in troubles
        )

    def _in_first_moment(self, call, troubles):
        """A waiter's turn begins with a short lease, until Redis has heard from it."""
        claimed_at = call.granted_at + 0.1 + 3 * call.host.round_trip
        return any(
            one.start < claimed_at and one.kind != FORGOT and call.offered - one.kept
            for one in troubles
        )

    # A silent waiter holds up its queue only briefly.

    def saw_offer(self, node, id_):
        if turn := self._history.turns.get(id_):
            turn.offered_at = node.clockwork.now
            self._clockwork.later(
                OFFER_LEASE + 0.1, self._check_offer, node, turn, node.clockwork.now
            )

    def _check_offer(self, node, turn, made_at):
        is_latest = made_at == turn.offered_at  # a server that has gone back offers it anew
        if is_latest and turn.host.heard_at < made_at and turn.id in node.live_tickets():
            raise Violation("progress", f"{turn} is silent, and keeps its offer", turn.name)
