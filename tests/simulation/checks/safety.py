"""One holder, no silent overlap and rising fences, but for what no Redis lock can prevent."""

import math
from collections import defaultdict

from .history import FORGOT, FROZEN, GRACE, REPLACED, SILENT_REPLICA, SURE_FOR, Violation

# A holder that misses the message finds its subscription dead in 5 s, or is in doubt by then.
NEWS_WITHIN = 5.25 + SURE_FOR
LOOK_UP_COUNTS_FOR = 0.2
_DRIFT = 0.02

TWO_PRIMARIES = "two primaries"
HIDDEN_FAILOVER = "a hidden failover"


def conflict(turns):
    """Whether they can't all hold the lock together. Each semaphore's own limit counts."""
    modes = {turn.mode for turn in turns}
    if len(turns) < 2 or modes == {"shared"}:
        return False
    return not all(mode.isdigit() and len(turns) <= int(mode) for mode in modes)


class Safety:
    def __init__(self, world):
        self._world, self._history, self._clockwork = world, world.history, world.clockwork
        self._working = defaultdict(list)
        self._contested = {}
        self._overlaps = []
        self._fences = defaultdict(lambda: [(0, None), (0, None)])  # highest, highest exclusive
        self._removed = {}  # what an operator did to a ticket that is yet to be revoked
        self._roll_calls = {}  # of each server: its message, its start, and who has listened since
        self.releasing = {}  # turns with an excuse: what has become of their releases

    # The cases that no lock can prevent. Each excuses a sure holder for a limited time.

    def _excuse(self, turn, why, until):
        if turn.excuse != TWO_PRIMARIES:
            turn.excuse = why
        turn.excused_until = max(turn.excused_until, until + _DRIFT)

    def saw_removal(self, turn, how):
        """An operator has released its lock, or deleted the key."""
        self._removed[turn.id] = how
        if b"PUBLISH" in self._world.refused:  # no message will say when Redis notices
            self._excuse(turn, how, self._clockwork.now + NEWS_WITHIN)

    def saw_revocation(self, id_):
        if (how := self._removed.pop(id_, None)) and (turn := self._history.turns.get(id_)):
            self._excuse(turn, how, self._clockwork.now + NEWS_WITHIN)

    def saw_delivery(self, text):
        """A process has read this message."""
        turn = text.startswith(b"lost ") and self._history.turns.get(text.split()[1].decode())
        if turn and turn.excuse != TWO_PRIMARIES:
            turn.excused_until = -math.inf

    def saw_second_primary(self, node, host):
        """A server that was replaced has run a script of that host's."""
        counts_replica = node.lists_replica() and b"INFO" not in self._world.refused
        is_misled = self._clockwork.now < host.misled_at + LOOK_UP_COUNTS_FOR + host.round_trip
        if not counts_replica or is_misled or host.primary_by_look_up() is node:
            for turn in self._history.turns.values():
                if turn.host is host:
                    self._excuse(turn, TWO_PRIMARIES, self._clockwork.now + SURE_FOR)
                    turn.trace_lost = True

    def saw_roll_call(self, node, text):
        if text != self._roll_calls.get(node, [None])[0]:
            self._history.log(None, "%s begins a roll call", node.name)
            self._roll_calls[node] = text, self._clockwork.now, node.listeners()

    def saw_unsubscription(self, node, host):
        if node in self._roll_calls:
            self._roll_calls[node][2].discard(host)

    def saw_end_of_roll_call(self, node):
        if node not in self._roll_calls:
            return
        _, began, listeners = self._roll_calls.pop(node)
        self._history.log(None, "%s ends the roll call", node.name)
        was_short = node.primary_since + GRACE - 0.1 < self._clockwork.now < began + GRACE
        for turn in self._history.turns.values():
            if turn.host not in listeners and self._may_lack_subscription(turn.host, began):
                turn.was_uncounted = True
                if was_short:
                    self._excuse(turn, "a flush without a subscription", began + SURE_FOR)
                    turn.trace_lost |= b"INFO" in self._world.refused

    def _may_lack_subscription(self, host, at):
        """Only a fault may leave a holder without one, and only until it can have another."""
        return at < host.met_server_at + 1.5 or any(
            trouble.kind not in (FROZEN, FORGOT, SILENT_REPLICA, REPLACED)
            for trouble in self._history.troubles_of(host, at)
        )

    def saw_hidden_failover(self):
        """A ticket may go later, with a lease that was shortened. So the time starts then."""
        self.saw_forgetting()
        for turn in self._history.turns.values():
            # Like any failover, it can undo the forced release that the holder was to hear of.
            turn.trace_lost |= turn.excuse not in (None, HIDDEN_FAILOVER)
            self._excuse(turn, HIDDEN_FAILOVER, math.inf)

    def saw_forgetting(self):
        for turn in self._history.turns.values() if b"PUBLISH" in self._world.refused else ():
            turn.trace_lost |= bool(turn.excuse)  # with no message, only a tombstone could tell it
        # Only the lack of its ticket could tell one that a hidden failover let another pass.
        for overlap in self._overlaps:
            for turn in overlap:
                turn.trace_lost |= turn.excuse == HIDDEN_FAILOVER and not turn.outcome

    def saw_change_of_server(self):
        for turn in self._history.turns.values():
            turn.trace_lost |= bool(turn.excuse)

    def saw_new_primary(self, old, new):
        """It can bring back a holder that was overtaken, with no sign of what came between."""
        self.saw_change_of_server()
        hides, counts_nobody = (word in self._world.refused for word in (b"INFO", b"PUBSUB"))
        for turn in (turn for overlap in self._overlaps for turn in overlap if not turn.outcome):
            turn.trace_lost |= hides and new.has_ticket(turn.id)
            missed_it = new.promoted and old.lagging_since < turn.overlapped_at
            turn.trace_lost |= missed_it and (turn.was_uncounted or counts_nobody)

    def saw_exchange(self, host, ids, outcome):
        """A request of that host's has come back. It was to end the tickets with these ids."""
        for turn, seen in self.releasing.items():
            if turn.host is host and outcome != "verdict":
                seen.add("failure")
            if turn.id in ids:
                seen.add(outcome)

    # Callers.

    def starts(self, turn, fence):
        """It is sure, and begins its work."""
        self._check_fence(turn, fence)
        working = self._working[turn.name]
        working.append(turn)
        if len(working) > 1 and conflict(working):
            self._contested[turn.name] = working
            self._clockwork.after_each_step = self._check_one_holder
            self._overlaps.append(list(working))
            for one in working:
                one.overlapped_at = min(one.overlapped_at, self._clockwork.now)
                one.excused_until = min(one.excused_until, self._latest_end_of_excuse(one))

    def _latest_end_of_excuse(self, turn):
        hidden = turn.excuse == HIDDEN_FAILOVER
        return self._clockwork.now + SURE_FOR + _DRIFT if hidden else math.inf

    def _check_fence(self, turn, fence):
        highest = self._fences[turn.name]
        last, other = highest[turn.mode != "exclusive"]
        excused = self._clockwork.now < turn.excused_until
        if fence <= last and not excused and other.excuse != TWO_PRIMARIES:
            raise Violation("fences rise", f"{turn} has {fence}, and {other} had {last}", turn.name)
        for index in range(1 + (turn.mode == "exclusive")):
            if fence > highest[index][0]:
                highest[index] = fence, turn

    def stops(self, turn):
        """Its work is over, and its release begins."""
        if turn in (working := self._working[turn.name]):
            working.remove(turn)
            if turn.excuse:
                self.releasing[turn] = set()
            if turn.name in self._contested and not conflict(working):
                del self._contested[turn.name]
                self._clockwork.after_each_step = self._contested and self._check_one_holder

    def ends(self, turn, outcome):
        turn.outcome = outcome
        seen = self.releasing.pop(turn, ())
        turn.trace_lost |= "failure" in seen and "verdict" not in seen
        # A hidden failover leaves no tombstone, so it looks like the work of such a try.
        turn.trace_lost |= "no reply" in seen and turn.excuse == HIDDEN_FAILOVER
        for overlap in [one for one in self._overlaps if all(t.outcome for t in one)]:
            self._overlaps.remove(overlap)
            self._check_someone_was_told(overlap)

    def _check_one_holder(self):
        for name, working in self._contested.items():
            sure = [turn for turn in working if turn.call.lease.sure]
            if conflict([turn for turn in sure if turn.excused_until < self._clockwork.now]):
                raise Violation("one holder", f"{', '.join(map(str, sure))} are all sure", name)

    def _check_someone_was_told(self, overlap):
        untold = [turn for turn in overlap if turn.outcome == "released"]
        if conflict([turn for turn in untold if not turn.trace_lost]):
            text = f"{', '.join(map(str, untold))} overlapped, and none was told"
            raise Violation("no silent overlap", text, overlap[0].name)
        excuse = next((turn.excuse for turn in overlap if turn.excuse), None)
        how = f"after {excuse}" if excuse else "while not sure"
        self._history.counts[f"overtaken {how}, {'untold' if conflict(untold) else 'told'}"] += 1

    def check_replica_has(self, call):
        """A failover must not be able to undo a grant that its holder relies on."""
        world, node = self._world, self._world.primary
        settled = node.replica and call.asked_at > node.replica_since + 2 and not world.refused
        if settled and not node.replica.has_ticket(call.turns[0].id):
            # What a process last learned of the replica may be from before its own trouble.
            troubles = self._history.troubles_of(call.host, call.asked_at)
            since = min([call.asked_at, *(one.start for one in troubles)])
            troubles = self._history.troubles_of(call.host, since)
            upset = any(one.kind in (FORGOT, SILENT_REPLICA, REPLACED) for one in troubles)
            if node.has_ticket(call.turns[0].id) and not upset:
                raise Violation(
                    "one holder", f"{call} is sure before the replica has it", call.name
                )
