"""What the checks know of a run: who asked for what, and what went wrong for whom."""

import math
from collections import Counter
from dataclasses import dataclass, field

# The manual's figures, in seconds.
SURE_FOR = 2.5
GRACE = 2.75
OFFER_LEASE = 3.0

AFTERMATH = 3.5  # of a trouble: a request times out, and is tried again after a pause

# Troubles of one process.
FROZEN = "frozen"
DELAYED = "delayed"  # its packets come late
DISCONNECTED = "disconnected"  # or are lost, or go to a server that was replaced
KILLED = "killed"
# Troubles of the primary, and so of all.
FORGOT = "forgot"
UNRESPONSIVE = "unresponsive"
SILENT_REPLICA = "silent replica"
REPLACED = "replaced"


class Violation(Exception):
    def __init__(self, promise, text, name=None):
        super().__init__(f"{promise}: {text}")
        self.promise, self.name = promise, name


class Call:
    """One caller's time with some names, from its request to its release."""

    granted_at = math.inf
    waiting = True

    def __init__(self, host, lease, terms, wait, ids):
        """`ids` has each name's ticket."""
        self.host, self.lease, self.terms = host, lease, terms
        self.asked_at = host.clockwork.now
        self.give_up_at = host.process.clock() + wait  # by that clock, unlike the other times
        self.turns = [Turn(self, name, id_) for name, id_ in ids.items()]
        self.name = self.turns[0].name

    @property
    def offered(self):
        """The ids of its tickets whose names came from the queue."""
        return {turn.id for turn in self.turns if turn.offered_at > -math.inf}

    def __str__(self):
        return str(self.turns[0])


class Turn:
    """A call's share in one name."""

    outcome = None  # then "released", "lost" or "killed"
    excuse, excused_until = None, -math.inf  # why it may be overtaken while it is sure
    overlapped_at = math.inf  # when it first worked beside one that it conflicts with
    offered_at = -math.inf  # when its name last came to it from the queue
    was_uncounted = False  # a fault left it without a subscription in a roll call
    trace_lost = False  # Redis can no longer tell it so

    def __init__(self, call, name, id_):
        self.call, self.host, self.mode = call, call.host, call.terms.mode
        self.name, self.id = name, id_

    def __str__(self):
        return f"{self.id} ({self.mode})"


@dataclass
class Trouble:
    kind: str
    host: object  # None for the primary's
    start: float
    end: float
    idle: bool = False  # its process had had no ticket for a while
    kept: set = field(default_factory=set)  # tickets whose whole leases Redis had, and keeps


class History:
    def __init__(self, clockwork):
        self.counts = Counter()
        self.calls = {}  # until they end
        self.turns = {}  # by id, until they end
        self.names = {}  # by id, also after that
        self.adoptions = []  # the calls that came with a hand-over's token
        self.troubles = []
        self.lines = []
        self._clockwork = clockwork

    def log(self, name, text, *values):
        """`name` is the lock that the line is about, if any."""
        self.lines.append((self._clockwork.now, name, text, values))

    def begin(self, call):
        self.calls[call] = None
        for turn in call.turns:
            self.turns[turn.id], self.names[turn.id] = turn, turn.name

    def end(self, call):
        del self.calls[call]
        for turn in call.turns:
            del self.turns[turn.id]

    def troubles_since(self, time):
        """Those that were felt then or later."""
        return [one for one in self.troubles if one.end + AFTERMATH > time]

    def troubles_of(self, host, since):
        return [one for one in self.troubles_since(since) if one.host in (host, None)]
