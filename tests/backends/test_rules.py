"""The queue's rules exist in Lua and in Python. Both get the same requests, and must agree.

The Lua runs on a real server, with a clock that the test moves.
"""

import copy
import itertools
import random
from dataclasses import dataclass

import pytest

from django_redislock.backends.database.rules import Lock
from django_redislock.backends.database.tickets import SECOND, Row
from django_redislock.backends.redis import scripts
from django_redislock.contract.messages import Intent, Terms

from ..support.scripts import TTL_MS, Scripts, intent_text

NAMES = ("a", "b")
TTL = TTL_MS // 1000
LETTERS = {"stands": b"1", "freed": b"f", "revoked": b"r", "gone": b"0"}


@dataclass(eq=False)
class Caller:
    id: str
    name: str
    mode: str
    state: str = "waiting"
    alive: bool = True
    # Lua counts fences for all names together, and Python for each.
    lua_fence: int = 0
    python_fence: int = 0

    def intent(self, state, lease=TTL, **more):
        terms = Terms(self.mode, TTL, "")
        return Intent(self.id, self.name, terms, state, lease, self.python_fence, **more)

    def text(self, state, lease=TTL, proof="", restore=False):
        about = f'["host",1,"label",null,false,null,"{proof}"]'
        fence = 0 if state == "waiting" else self.lua_fence
        return intent_text(self.id, state, self.mode, fence, restore, lease * 1000, about)


class Both(Scripts):
    """Each method sends one request to both, and checks that they give the same answer."""

    def __init__(self, client):
        super().__init__(client)
        self.rows = dict.fromkeys(NAMES, Row())
        self.lines = {name: [] for name in NAMES}
        self.arrivals = itertools.count()
        self.fences = dict.fromkeys(NAMES, (0, 0))

    def lock(self, name):
        now = self.seconds * SECOND
        line = [copy.copy(ticket) for ticket in self.lines[name] if ticket.expires >= now]
        return Lock(name, now, self.rows[name], line)

    def tick(self):
        """Redis goes by its own clock, so it expires no key unless we do."""
        self.seconds += 1
        for key in (f"lock:{name}" for name in NAMES):
            if 0 < self.client.pexpiretime(key) < self.seconds * 1000:
                self.client.delete(key)

    def in_python(self, name, request):
        lock = self.lock(name)
        answer = request(lock)
        if lock.changed:
            self.rows[name] = lock.as_row()
        self.lines[name] = list(lock.waiters.values())
        for ticket in lock.joined:  # the test's clock stands still between them
            ticket.since += next(self.arrivals) - 10_000
        return answer

    def ask(self, caller, may_queue=True):
        how = "queue" if may_queue else "try"
        return self._ask(caller, how, lambda lock: lock.ask(caller.intent("waiting"), may_queue))

    def adopt(self, caller, id_, proof):
        intent = caller.intent("waiting")
        return self._ask(caller, f"{id_} {proof}", lambda lock: lock.adopt(intent, id_, proof))

    def _ask(self, caller, how, request):
        reply = self.run(scripts.ACQUIRE, [caller.name], how, caller.text("waiting"))
        answer = self.in_python(caller.name, request)
        if answer.verdict != "granted":
            assert reply.split()[0].decode() == answer.verdict
        elif caller.state == "holding":
            assert (reply, answer.fence) == (caller.lua_fence, caller.python_fence)
        else:
            last_lua, last_python = self.fences[caller.name]
            assert reply > last_lua
            assert answer.fence > last_python
            caller.state, caller.lua_fence, caller.python_fence = "holding", reply, answer.fence
            self.fences[caller.name] = reply, answer.fence
        return answer.verdict

    def renew(self, caller, state, lease=TTL, proof=""):
        reply = self.run(scripts.RENEW, [caller.name], "0 0", caller.text(state, lease, proof))
        intent = caller.intent(state, lease, proof=proof)
        verdict = self.in_python(caller.name, lambda lock: lock.renew(intent)).verdict
        assert reply == LETTERS[verdict]
        return verdict

    def unlock(self, caller, tombstone=False):
        text = f"{caller.id} {caller.lua_fence} 0 {tombstone:d}"
        reply = self.run(scripts.UNLOCK, [caller.name], text)
        intent = caller.intent("leaving", tombstone=tombstone)
        verdict = self.in_python(caller.name, lambda lock: lock.unlock(intent)).verdict
        assert (b"f" if reply in (1, 2) else reply) == LETTERS[verdict]
        return verdict

    def force(self, caller):
        freed = self.in_python(caller.name, lambda lock: lock.revoke(caller.id))
        assert self.run(scripts.FORCE_UNLOCK, [caller.name], caller.id) == freed
        return freed

    def compare_what_is_stored(self):
        registry = self.client.hgetall("lock:")
        stored = {name: walk(registry, name) for name in NAMES}
        for name, records in stored.items():
            lock = self.lock(name)
            in_lua = [(id_, r[0], int(r[2]) * 1000) for id_, r in records]
            in_lua = [ticket for ticket in in_lua if ticket[2] >= lock.now]
            # Lua makes a waiter a holder when its turn comes, and Python when it next asks.
            inside = lock.occupants()
            waiting = [ticket for ticket in lock.waiters.values() if ticket not in inside]
            in_python = [(t.id, t.state.replace("waiting", "holding"), t.expires) for t in inside]
            in_python += [(ticket.id, ticket.state, ticket.expires) for ticket in waiting]
            held = len(inside)
            assert set(in_lua[:held]) == set(in_python[:held])
            assert in_lua[held:] == in_python[held:]
            assert self.client.exists(f"lock:{name}") == bool(held)
        fields = [field for field in registry if field.startswith(b"ticket")]
        assert len(fields) == sum(map(len, stored.values()))


def walk(registry, name):
    """A lock's records in the registry, after a check of their links and counts."""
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


class Locks:
    def __init__(self, client):
        self.both, self.serials = Both(client), itertools.count()
        self.callers, self.ended, self.tokens = [], [], []

    def new_caller(self, name, mode):
        return Caller(f"p-{next(self.serials)}", name, mode)

    def living(self, *states):
        return [c for c in self.callers if c.alive and (not states or c.state in states)]

    def end(self, caller):
        self.callers.remove(caller)
        self.ended.append(caller)

    def arrive(self, name, mode, callers, may_queue):
        for _ in range(callers):
            caller = self.new_caller(name, mode)
            if self.both.ask(caller, may_queue) != "busy":
                self.callers.append(caller)

    def ask_again(self, caller, may_queue):
        if self.both.ask(caller, may_queue) == "busy":
            self.end(caller)
            # Lua lets those behind it in only with the next request.
            self.both.unlock(self.new_caller(caller.name, "exclusive"))

    def unlock(self, caller, tombstone):
        assert self.both.unlock(caller, tombstone) == ("freed" if caller.lua_fence else "gone")
        self.end(caller)
        if tombstone:
            assert self.both.ask(caller) == "gone"

    def come_back_too_late(self, caller):
        assert self.both.renew(caller, caller.state) != "stands"
        assert self.both.unlock(caller) != "freed"
        assert not self.both.force(caller)

    def force(self, caller):
        if self.both.force(caller):
            self.end(caller)

    def rest(self, caller, seconds, hands_over):
        proof = f"proof-of-{caller.id}" if hands_over else ""
        assert self.both.renew(caller, "resting", seconds, proof) == "stands"
        caller.alive, caller.state = False, "resting"
        if hands_over:
            self.tokens.append((caller, proof))

    def resume(self, sender, proof, then):
        caller = self.new_caller(sender.name, sender.mode)
        if self.both.adopt(caller, sender.id, "forged" if then == "forges" else proof) != "granted":
            return
        assert self.both.adopt(caller, sender.id, proof) == "granted"
        if then == "missed the reply":
            caller.lua_fence = caller.python_fence = 0
            self.both.unlock(caller, tombstone=True)
        elif then == "works":
            assert self.both.renew(caller, "holding") == "stands"
            self.callers.append(caller)

    def die(self, caller):
        caller.alive = False

    def exit_at_work(self, caller):
        assert self.both.renew(caller, "expiring", lease=1) == "gone"
        self.die(caller)

    def time_passes(self, seconds):
        for _ in range(seconds):
            self.both.tick()
            for caller in self.living():
                if self.both.renew(caller, caller.state) != "stands":
                    assert self.both.ask(caller) == "granted"  # it was a waiter, and its turn came
                    self.take_up_offers()
            for name in NAMES:  # any request drops the tickets that have expired
                self.both.unlock(self.new_caller(name, "exclusive"))
            self.take_up_offers()
        for caller in [c for c in self.callers if c.state == "holding"]:
            if caller.id not in self.both.lock(caller.name).holders:
                assert not caller.alive
                self.end(caller)

    # What only happens to Redis.

    def delete_the_key(self, caller):
        name = caller.name
        self.both.client.delete(f"lock:{name}")
        holders = list(self.both.lock(name).holders)
        self.both.in_python(name, lambda lock: [lock.revoke(id_) for id_ in holders])
        self.both.unlock(self.new_caller(name, "exclusive"))
        for holder in [c for c in self.callers if c.id in holders]:
            self.end(holder)

    def forget(self, everything):
        """The living put back what they had, so Python has only its tombstones to forget."""
        both = self.both
        self.time_passes(9)
        both.tick()
        both.client.flushall() if everything else both.client.delete("lock:")
        both.begin_epoch()
        holders = self.living("holding")
        texts = [caller.text("holding", restore=True) for caller in holders]
        for caller in self.living("waiting"):
            reply = both.run(scripts.ACQUIRE, [caller.name], "queue", caller.text("waiting"))
            assert reply == b"recovering "
        assert both.run(scripts.RENEW, [c.name for c in holders], "0 0", *texts) == b"1" * len(
            texts
        )
        for name in NAMES:
            lock = both.lock(name)
            lock.left, lock.revoked = {}, {}
            both.rows[name] = lock.as_row()
        self.time_passes(TTL + 1)

    def take_up_offers(self):
        admitted = {id_ for name in NAMES for id_ in self.both.lock(name).called()}
        offered = [caller for caller in self.living("waiting") if caller.id in admitted]
        for caller in offered:
            assert self.both.ask(caller) == "granted"

    def agree(self):
        self.both.compare_what_is_stored()
        self.take_up_offers()
        for lock in map(self.both.lock, NAMES):
            modes = [ticket.mode for ticket in lock.holders.values()]
            assert len(set(modes)) <= 1
            assert not modes or len(modes) <= int(
                {"exclusive": 1, "shared": 999}.get(modes[0], modes[0])
            )
            assert list(lock.waiters) == [c.id for c in self.callers if c.id in lock.waiters]


def next_step(locks, chance):
    """One of the steps that are possible now, and its arguments."""
    one_of, either = chance.choice, chance.random() < 0.5
    mode = one_of(["exclusive", "shared", "2", "3"])
    steps = [
        (6, locks.arrive, [one_of(NAMES), mode, chance.randint(1, 3), chance.random() < 0.7]),
        (4, locks.time_passes, [one_of([1, 1, TTL + 1])]),
        (1, locks.forget, [either]),  # it takes many requests
    ]
    if living := locks.living():
        caller = one_of(living)
        steps += [(3, step, [caller, either]) for step in (locks.ask_again, locks.unlock)]
        steps += [(2, step, [caller]) for step in (locks.force, locks.die, locks.delete_the_key)]
    if holders := locks.living("holding"):
        steps.append((4, locks.rest, [one_of(holders), one_of([1, 6]), either]))
        steps.append((1, locks.exit_at_work, [one_of(holders)]))
    if locks.ended:
        steps.append((2, locks.come_back_too_late, [one_of(locks.ended)]))
    if locks.tokens:
        then = one_of(["works", "dies", "missed the reply", "forges"])
        steps.append((5, locks.resume, [*one_of(locks.tokens[-3:]), then]))
    [(_, step, args)] = chance.choices(steps, [weight for weight, _, _ in steps])
    return step, args


@pytest.mark.parametrize(
    "seeds", [range(5), pytest.param(range(5, 60), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_the_scripts_agree_with_the_rules(start_redis, seeds):
    """Not with Hypothesis, whose choices depend on which modules other tests have imported."""
    client = start_redis().client
    for seed in seeds:
        locks, chance = Locks(client), random.Random(seed)
        for _ in range(40):
            step, args = next_step(locks, chance)
            print(seed, step.__name__, *args)  # shown if it fails
            step(*args)
            locks.agree()


def test_both_let_a_token_work_again_once_its_adopter_is_silent(start_redis):
    """Random steps seldom get here."""
    locks = Locks(start_redis().client)
    locks.arrive("a", "exclusive", callers=1, may_queue=False)
    locks.rest(*locks.living(), seconds=6, hands_over=True)
    [token] = locks.tokens
    locks.resume(*token, then="dies")
    locks.resume(*token, then="works")
    assert not locks.living()
    locks.time_passes(TTL + 1)
    locks.resume(*token, then="works")
    assert locks.living("holding")
    locks.agree()
