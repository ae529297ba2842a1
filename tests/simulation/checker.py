"""The invariants of docs/protocol.md, and the overlaps that no Redis lock can prevent."""

from collections import Counter, defaultdict

from django_redislock.backends.messages import EXCLUSIVE, GRACE, OFFER_LEASE, SHARED


class Violation(Exception):
    def __init__(self, invariant, text, name=None):
        super().__init__(f"{invariant}: {text}")
        self.invariant, self.name = invariant, name


class Turn:
    """One caller's time with one name, from its request to its release."""

    def __init__(self, host, holds, hold):
        self.host, self.hold, self.name, self.mode = host, hold, hold.name, hold.ticket.terms.mode
        self.id, self.holds = hold.ticket.id, holds
        self.outcome = None  # then "released", "lost" or "killed"
        self.excuse = None  # why it may be overtaken while it is sure
        self.trace_lost = False  # Redis can no longer tell it so

    def __str__(self):
        return f"{self.id} ({self.mode})"


def conflict(turns):
    modes = {turn.mode for turn in turns}
    if len(modes) > 1:
        return True
    room = {EXCLUSIVE: 1, SHARED: len(turns)}.get(mode := next(iter(modes), SHARED))
    return len(turns) > (int(mode) if room is None else room)


class Checker:
    def __init__(self, world):
        self.world = world
        self.counts = Counter()
        self.turns = {}  # by id, until they end
        self.names = {}  # by id, also after that
        self._working = defaultdict(list)
        self._contested = {}
        self._overlaps = []
        self._fences = defaultdict(lambda: [0, 0])  # the highest, and the highest exclusive
        self._split_until = -1.0
        self._heard_at = {}  # when a server last ran a command of each host

    # What excuses an overlap.

    def saw_command(self, node, host):
        self._heard_at[host] = self.world.clockwork.now
        waits = node.replica and b"INFO" not in self.world.refused
        if node.superseded and not waits and not node.state[b"replica"]:
            self._split_until = self.world.clockwork.now + self.world.longest_turn
            for turn in self.turns.values():
                if turn.host is host:
                    turn.excuse, turn.trace_lost = "two primaries", True

    def saw_message(self, node, text):
        now = self.world.clockwork.now
        if text.startswith(b"lost "):
            if turn := self.turns.get(text.split()[1].decode()):
                turn.excuse = turn.excuse or self.world.revocation
        elif text.startswith(b"offer "):
            if turn := self.turns.get(text.split()[1].decode()):
                self.world.clockwork.later(OFFER_LEASE + 0.1, self._check_offer, node, turn, now)
        elif text.startswith(b"roll ") and not text.startswith(b"roll 0"):
            if not node.roll_call or node.roll_call[2] != text:
                self.world.log(None, f"{node.name} begins a roll call")
                listeners = {one.host for one in node.subscribers.get(b"lock:0:all", ())}
                node.roll_call = (now, listeners, text)
        elif text.startswith(b"open") and node.roll_call:
            (began, listeners, _), node.roll_call = node.roll_call, None
            self.world.log(None, f"{node.name} ends the roll call")
            if node.primary_since + GRACE - 0.1 < now < began + GRACE:
                for turn in self.turns.values():
                    if turn.host not in listeners and not turn.host.listens_behind(node):
                        turn.excuse = turn.excuse or "a flush without a subscription"
                        turn.trace_lost |= b"INFO" in self.world.refused

    def saw_change_of_server(self):
        for turn in self.turns.values():
            turn.trace_lost |= bool(turn.excuse)

    # Callers.

    def asks(self, turn):
        self.turns[turn.id], self.names[turn.id] = turn, turn.name

    def starts(self, turn):
        """It is sure, and begins its work."""
        self.counts["grants"] += 1
        working, fence = self._working[turn.name], turn.hold.ticket.fence
        highest = self._fences[turn.name]
        excused = turn.excuse or self.world.clockwork.now <= self._split_until
        if fence <= highest[turn.mode != EXCLUSIVE] and not excused:
            raise Violation("fences rise", f"{turn} has {fence}, after {highest}", turn.name)
        highest[0] = max(highest[0], fence)
        if turn.mode == EXCLUSIVE:
            highest[1] = highest[0]
        working.append(turn)
        if len(working) > 1 and conflict(working):
            self._contested[turn.name] = working
            self._overlaps.append(list(working))

    def stops(self, turn):
        if turn in (working := self._working[turn.name]):
            working.remove(turn)
            if not conflict(working):
                self._contested.pop(turn.name, None)

    def ends(self, turn, outcome):
        self.stops(turn)
        turn.outcome = outcome
        self.turns.pop(turn.id, None)
        for overlap in [one for one in self._overlaps if all(t.outcome for t in one)]:
            self._overlaps.remove(overlap)
            self._judge(overlap)

    def after_each_step(self):
        for name, working in self._contested.items():
            sure = [turn for turn in working if turn.holds.sure]
            if conflict([turn for turn in sure if not turn.excuse]):
                raise Violation("one holder", f"{', '.join(map(str, sure))} are all sure", name)

    def _check_offer(self, node, turn, made_at):
        if self._heard_at[turn.host] < made_at and turn.id in node.live_tickets():
            raise Violation("progress", f"{turn} is silent, and keeps its offer", turn.name)

    def _judge(self, overlap):
        untold = [turn for turn in overlap if turn.outcome == "released"]
        if conflict([turn for turn in untold if not turn.trace_lost]):
            text = f"{', '.join(map(str, untold))} overlapped, and none was told"
            raise Violation("no silent overlap", text, overlap[0].name)
        excuse = next((turn.excuse for turn in overlap if turn.excuse), None)
        told = "untold" if conflict(untold) else "told"
        self.counts[f"overtaken {f'after {excuse}' if excuse else 'while not sure'}, {told}"] += 1


class Database:
    """What `fenced=True` keeps: the fence of each lock that is held. Each turn adds one."""

    def __init__(self):
        self._fences, self._values = {}, Counter()

    def claim(self, name, fence):
        """The value that the holder reads, or None if a later holder has been here."""
        if self._fences.get(name, 0) >= fence:
            return None
        self._fences[name] = fence
        return self._values[name]

    def commit(self, name, fence, read):
        if self._fences.get(name) == fence:
            if self._values[name] != read:
                raise Violation("no stale write", f"fence {fence} overwrote an update", name)
            self._values[name] += 1
            del self._fences[name]
