"""The core with no threads and no store. A test is its clock, and gives each reply."""

import collections
import itertools
import random
import types

from django_redislock.contract.messages import (
    EXCLUSIVE,
    Epoch,
    Message,
    Reply,
    Shard,
    Subscription,
    Terms,
)
from django_redislock.core.keeper import Keeper
from django_redislock.core.ports import run_blocking
from django_redislock.history.recorder import History

SHARD = Shard(b"lock:")
START = 1000.0
FENCE = 50


class Owner:
    runner = None

    def __init__(self):
        self.losses = 0

    def report_loss_soon(self):
        self.losses += 1


class Rig:
    """A keeper, for which this is the backend, the driver and the port. Its epoch has the id 10."""

    longest_sleep = 0.2
    retired = False
    most_names_in_an_ask = 100
    can_post = True

    def __init__(self):
        self.now, self.subscription, self.owner, self.history = (
            START,
            Subscription(),
            Owner(),
            History(),
        )
        self.subscription.longest_roll_call = 30
        self.jobs, self.sent, self.posted, self.timeouts, self.sleeps = [], [], [], [], []
        self.outcomes = collections.deque()  # what the next requests get, before the usual reply
        self.during_sleep, self.round_trip, self.rings = lambda: None, 0.0, 0
        self._ids = itertools.count(1)
        self.keeper = Keeper(self, "p", lambda: self.now, self, random.Random(1))
        self.table = self.keeper.table
        self.schedule = self.table.schedule_of(SHARD)
        self.tracker = self.schedule.tracker
        self.learn(10)
        self.tracker.owes_answer = False

    # Tickets, each brought into a state by the usual way.

    def new(self, ttl=30, shard=SHARD, **terms):
        terms = Terms(EXCLUSIVE, ttl, "work", **terms)
        return self.table.new_ticket("a", terms, shard, lambda: self.owner)

    def ask(self, ticket, *outcome, **details):
        self.reply(self.table.ask(self.now, [ticket]), *outcome, **details)
        return ticket

    def waiter(self, **options):
        return self.ask(self.new(**options), "queued")

    def holder(self, **options):
        return self.ask(self.new(**options), "granted", fence=FENCE)

    def released(self, ticket, rest=0, proof=""):
        ticket.release(self.now, rest and self.now + rest, proof)
        self.table.file(ticket)
        return ticket

    def resting(self, rest=600, proof=""):
        ticket = self.released(self.holder(), rest, proof)
        self.reply(self.request(ticket), "stands")
        return ticket

    # Requests and replies.

    def request(self, *tickets):
        [request] = self.table.requests_for(self.now, tickets)
        return request

    def heartbeat(self, **details):
        request = self.table.heartbeat(self.now, self.schedule)
        self.reply(request, **details)
        return request

    def reply(self, request, *outcome, **details):
        """With verdicts, or with an error."""
        failed = outcome and isinstance(outcome[0], Exception)
        self.keeper.apply(
            request, outcome[0] if failed else Reply(self.subscription, outcome, **details)
        )

    def learn(self, id_, **details):
        details = {"server": "one", "address": "here", "began": self.now, **details}
        self.heartbeat(epoch=Epoch(id_, **details))

    def hear(self, kind, ticket=None, number=0, sequence=0):
        shard = SHARD if kind in ("roll", "open") else None
        id_ = ticket.id if ticket else ""
        self.keeper.hear(Message(kind, self.subscription, shard, id_, number, sequence))

    def flush(self, id_=20):
        self.hear("roll", number=id_)
        self.learn(id_, calling=True)

    # Running the keeper.

    def round(self):
        """Also the exchanges that it starts. Returns when the keeper wants the next."""
        next_round, jobs = self.keeper._round(self.now), self.jobs
        self.jobs = []
        for job in jobs:
            run_blocking(job(self))
        return self.now if jobs else next_round

    def run(self, seconds):
        """Returns the requests that were sent meanwhile."""
        ends_at, before = self.now + seconds, len(self.sent)
        for _ in range(10_000):
            if (next_round := self.round()) > ends_at:
                self.now = max(self.now, ends_at)
                return self.sent[before:]
            self.now = max(self.now, next_round)
        raise AssertionError("The keeper spins.")

    # What the keeper and callers use.

    async def exchange(self, backend, requests, timeout=2.0):
        self.sent += requests
        self.timeouts.append(timeout)
        self.now += self.round_trip
        return [self.outcomes.popleft() if self.outcomes else self._usual(r) for r in requests]

    def _usual(self, request):
        if request.kind == "ask":
            return Reply(self.subscription, ["granted"], FENCE)
        verdict = "freed" if request.kind == "unlock" else "stands"
        return Reply(self.subscription, [verdict] * len(request.intents))

    def alarm(self):
        rung = []

        def ring():
            self.rings += 1
            rung.append(True)

        async def wait(seconds):
            assert len(self.sleeps) < 1000, "A caller spins."
            self.sleeps.append(seconds)
            self.during_sleep()
            self.now += 0 if rung else seconds

        return types.SimpleNamespace(ring=ring, wait=wait)

    def once(self, run):
        return lambda: None

    def spawn(self, job):
        self.jobs.append(job)

    def draw_id(self):
        return str(next(self._ids))

    def post(self, shard, make_requests):
        if self.can_post:
            self.posted += make_requests()

    def note_no_tickets(self):
        pass

    def server_of(self, shard):
        return shard.prefix

    def neighbours(self, shard):
        return ()
