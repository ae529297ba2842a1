"""The Lua scripts, on a real server with a clock that we move, against a simple model."""

import itertools
from dataclasses import dataclass

from hypothesis import HealthCheck, settings, strategies
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from django_redislock.backends.redis import scripts

from ..support.scripts import Scripts, claim

NAMES = ("a", "b")

picks = strategies.integers(0, 20)


@dataclass(eq=False)
class Ticket:
    id: str
    name: str
    mode: str
    alive: bool = True
    fence: int = 0


class ModelLock:
    def __init__(self):
        self.holders, self.queue, self.last_fence = [], [], 0

    def has_room(self, mode):
        if any(holder.mode != mode for holder in self.holders):
            return False
        return len(self.holders) < {"exclusive": 1, "shared": 99, "2": 2}[mode]

    def drop(self, *tickets):
        self.holders = [ticket for ticket in self.holders if ticket not in tickets]
        self.queue = [ticket for ticket in self.queue if ticket not in tickets]
        while self.queue and self.has_room(self.queue[0].mode):
            self.holders.append(self.queue.pop(0))


class Locks(Scripts, RuleBasedStateMachine):
    def __init__(self, client):
        RuleBasedStateMachine.__init__(self)
        Scripts.__init__(self, client)
        self.model = {name: ModelLock() for name in NAMES}
        self.serials, self.ended = itertools.count(), []

    def request(self, ticket, state, restore=False):
        fence = ticket.fence if state == "holding" else 0
        return claim(ticket.id, state, ticket.mode, fence, restore)

    def ask(self, ticket, may_queue=True):
        request = self.request(ticket, "waiting")
        return self.run(scripts.ACQUIRE, [ticket.name], "queue" if may_queue else "try", request)

    def renew(self, tickets, restore=False):
        requests = [self.request(t, "holding" if t.fence else "waiting", restore) for t in tickets]
        return self.run(scripts.RENEW, [t.name for t in tickets], "0 0", *requests)

    def tickets(self, alive=True):
        locks = self.model.values()
        return [t for lock in locks for t in lock.holders + lock.queue if t.alive == alive]

    def pick(self, n):
        return self.tickets()[n % len(self.tickets())]

    def end(self, *tickets):
        # A dead waiter keeps its place until it reaches the head, and may still come back.
        self.ended.extend(ticket for ticket in tickets if ticket.alive or ticket.fence)
        for lock in self.model.values():
            lock.drop(*tickets)

    @rule(
        name=strategies.sampled_from(NAMES),
        mode=strategies.sampled_from(["exclusive", "shared", "2"]),
        callers=strategies.integers(1, 3),
        may_queue=strategies.sampled_from([True, True, False]),
    )
    def arrive(self, name, mode, callers, may_queue):
        for _ in range(callers):
            self.acquire(name, mode, may_queue)

    def acquire(self, name, mode, may_queue):
        ticket, lock = Ticket(f"p-{next(self.serials)}", name, mode), self.model[name]
        reply = self.ask(ticket, may_queue)
        if not lock.queue and lock.has_room(mode):
            assert isinstance(reply, int)
            lock.holders.append(ticket)
        elif may_queue:
            assert reply == b"queued"
            lock.queue.append(ticket)
        else:
            assert reply.startswith(b"busy")

    @precondition(tickets)
    @rule(n=picks)
    def replay_acquire(self, n):
        ticket = self.pick(n)
        assert self.ask(ticket) == (ticket.fence or b"queued")

    @precondition(tickets)
    @rule(n=picks)
    def unlock(self, n):
        ticket = self.pick(n)
        verdict = self.run(scripts.UNLOCK, [ticket.name], ticket.id)
        assert verdict in ((1, 2) if ticket.fence else (b"0",))
        self.end(ticket)

    @precondition(lambda self: self.ended)
    @rule(n=picks)
    def come_back_too_late(self, n):
        ticket = self.ended[n % len(self.ended)]
        assert self.renew([ticket]) in (b"0", b"r")
        assert self.run(scripts.UNLOCK, [ticket.name], ticket.id) in (b"0", b"r")
        assert self.run(scripts.FORCE_UNLOCK, [ticket.name], ticket.id) == 0

    @precondition(tickets)
    @rule(n=picks)
    def force(self, n):
        ticket = self.pick(n)
        assert self.run(scripts.FORCE_UNLOCK, [ticket.name], ticket.id) == bool(ticket.fence)
        if ticket.fence:
            self.end(ticket)

    @precondition(tickets)
    @rule(n=picks)
    def delete_the_key(self, n):
        ticket = self.pick(n)
        self.client.delete(f"lock:{ticket.name}")
        self.renew([ticket])
        self.end(*self.model[ticket.name].holders)

    @precondition(tickets)
    @rule(n=picks)
    def die(self, n):
        self.pick(n).alive = False

    @rule()
    def outlast_the_dead(self):
        dead = self.tickets(alive=False)
        for _ in range(4):
            self.seconds += 1
            self.renew(self.tickets())
            for ticket in self.tickets():
                if not ticket.fence:
                    self.ask(ticket)
        for name, lock in self.model.items():
            if not any(ticket.alive for ticket in lock.holders + lock.queue):
                self.client.delete(f"lock:{name}")  # as its expiry would have
                self.run(scripts.INSPECT, [name])
        self.end(*dead)

    @rule(everything=strategies.booleans())
    def forget(self, everything):
        self.outlast_the_dead()
        self.agrees_with_the_model()
        self.seconds += 1
        self.client.flushall() if everything else self.client.delete("lock:")
        self.begin_epoch()
        for ticket in self.tickets():
            if not ticket.fence:
                assert self.ask(ticket) == b"recovering"
        holders = [ticket for ticket in self.tickets() if ticket.fence]
        assert self.renew(holders, restore=True) == b"1" * len(holders)
        self.outlast_the_dead()

    @invariant()
    def agrees_with_the_model(self):
        registry, *keys = self.snapshot()
        stored = {name: self.stored(registry, name) for name in NAMES}
        for (name, lock), key in zip(self.model.items(), keys, strict=True):
            records = [(id_, r) for id_, r in stored[name] if int(r[2]) >= self.seconds * 1000]
            held = {id_: int(record[6]) for id_, record in records if record[0] == "holding"}
            assert held.keys() == {ticket.id for ticket in lock.holders}
            assert [id_ for id_, _ in records[len(held) :]] == [t.id for t in lock.queue]
            assert key == bool(held)
            for ticket in lock.holders:
                if not ticket.fence:
                    assert held[ticket.id] > lock.last_fence
                    ticket.fence = lock.last_fence = held[ticket.id]
                assert held[ticket.id] == ticket.fence
        fields = [field for field in registry if field.startswith(b"ticket")]
        assert len(fields) == sum(map(len, stored.values()))

    def snapshot(self):
        """The registry, and whether each name has a key."""
        pipe = self.client.pipeline(transaction=False).hgetall("lock:")
        for name in NAMES:
            pipe.exists(f"lock:{name}")
        return pipe.execute()

    def stored(self, registry, name):
        """Walk a lock's list, checking its links and counts."""
        header = registry.get(f"lock lock:{name}".encode(), b"- - - 0 0")
        first, next_up, last, holders, waiters = header.decode().split()[:5]
        records, previous, id_ = [], "-", first
        while id_ != "-":
            record = registry[f"ticket {id_}".encode()].decode().split()
            assert record[8] == previous
            records.append((id_, record))
            previous, id_ = id_, record[9]
        assert (previous, len(records)) == (last, int(holders) + int(waiters))
        assert next_up == [*(id_ for id_, _ in records), "-"][int(holders)]
        return records


def test_the_scripts_agree_with_the_model(start_redis):
    client = start_redis().client
    seeded = settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=60,
        stateful_step_count=40,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Locks(client), settings=seeded)
