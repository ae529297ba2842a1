"""Holders that wait for each other."""

import asyncio
import threading
from dataclasses import replace

import pytest

from django_redislock import (
    HolderInfo,
    LockInfo,
    WaiterInfo,
    distributed_lock,
    force_release,
    get_lock,
    list_locks,
)
from django_redislock.backends import get_backend
from django_redislock.contract.info import FoundNames
from django_redislock.contract.stacks import Stack
from django_redislock.operations.deadlocks import find_circles

from ..support.operations import LOCKS, make_staff, redislock, redislock_json
from ..support.waiting import wait_until

MODES = {"x": "exclusive", "r": "shared", "s": "semaphore"}


def lock(name, holders, waiters="", limit=None):
    """Runners are given as a mode's letter and a number: "r1 r2"."""

    def id_of(word, role):
        return f"process-{name}{role}-{word[1:]}"

    held = tuple(HolderInfo(id_of(one, "h"), expires_in=9) for one in holders.split())
    queue = tuple(WaiterInfo(id_of(w, "w"), "", 1, "", MODES[w[0]], 9) for w in waiters.split())
    return LockInfo(name, "default", MODES[holders[0]], limit, held, len(queue), queue)


CASES = {
    "two": ([lock("a", "x1", "x2"), lock("b", "x2", "x1")], {1: "ba", 2: "ab"}),
    "three": (
        [lock("a", "x1", "x3"), lock("b", "x2", "x1"), lock("c", "x3", "x2")],
        {1: "bca", 2: "cab", 3: "abc"},
    ),
    "a chain": ([lock("a", "x1", "x3"), lock("b", "x2", "x1")], {}),
    "a holder that is only behind a circle": (
        [lock("a", "x1", "x2 x3"), lock("b", "x2", "x1"), lock("c", "x3", "x4")],
        {1: "ba", 2: "ab"},
    ),
    "a permit that will come free": ([lock("a", "s1 s3", "s2", 2), lock("b", "x2", "x1")], {}),
    "a permit that will come free in turn": (
        [lock("a", "s1 s3", "s2", 2), lock("b", "x2", "x1"), lock("c", "x4", "x3")],
        {},
    ),
    "all permits": (
        [lock("a", "s1 s3", "s2", 2), lock("b", "x2", "x1 x3")],
        {1: "ba", 2: "ab", 3: "ba"},
    ),
    "a writer needs every permit": (
        [lock("a", "s1 s3", "x2", 2), lock("b", "x2", "x1")],
        {1: "ba", 2: "ab"},
    ),
    "one reader of two": ([lock("a", "r1 r3", "x2"), lock("b", "x2", "x1")], {1: "ba", 2: "ab"}),
    "a reader behind a writer": (
        [lock("a", "r1", "x3 r2"), lock("b", "x2", "x1")],
        {1: "ba", 2: "ab"},
    ),
    "threads that feed pools": ([lock("a", "s1 s2", "s1 s2", 2)], {}),
    "unknown runners": ([lock("a", "x0", "x0"), lock("b", "x0", "x0")], {}),
}


@pytest.mark.parametrize("case", CASES)
def test_which_circles_are_deadlocks(case):
    locks, expected = CASES[case]
    found = find_circles(locks)
    assert {int(id_[-1]): "".join(circle) for id_, circle in found.items()} == expected


@pytest.mark.parametrize("state", ["resting", "in_transit"])
def test_a_runner_that_has_let_go_holds_nobody_up(state):
    a, b = CASES["two"][0]
    assert not find_circles([replace(a, holders=(replace(a.holders[0], **{state: True}),)), b])


@pytest.fixture
def looks(monkeypatch):
    """The backend gives these lists of locks, one for each look at all of them."""

    def looks(*all_looks, answer="unsupported"):
        backend, remaining = get_backend(), list(all_looks)
        names = [one.name for one in all_looks[0]]
        monkeypatch.setattr(backend, "find_names", lambda *args: FoundNames(names, True))
        monkeypatch.setattr(backend, "inspect", lambda names: remaining.pop(0) if names else [])
        monkeypatch.setattr(backend, "ask_for_stack", lambda *args: Stack(answer))

    return looks


def test_a_circle_must_be_there_in_two_looks(looks):
    looks(CASES["two"][0], [lock("a", "x3", "x2"), lock("b", "x2", "x3")])
    assert [one.stuck for one in list_locks()] == [None, None]


@pytest.mark.parametrize(("answer", "is_stuck"), [("silent", False), ("unsupported", True)])
def test_a_process_that_is_slow_to_answer_may_have_passed_its_lease_on(looks, answer, is_stuck):
    looks(CASES["two"][0], CASES["two"][0], answer=answer)
    assert [bool(one.stuck) for one in list_locks()] == [is_stuck] * 2


def test_a_long_circle_is_abridged(looks):
    locks = [lock(f"n{n}", f"x{n + 1}", f"x{(n - 1) % 9 + 1}") for n in range(9)]
    looks(locks, locks)
    assert list_locks()[0].stuck.endswith(
        "“n5”, and so on through 3 more locks, whose holder waits for “n0”"
    )


def take_both(parent, first, second):
    with distributed_lock(first, on_lost="log") as lease:
        parent.send("has the first")
        parent.recv()
        with distributed_lock(second, wait=120):
            return "lost" if lease.lost else "done"


@pytest.fixture
def deadlock(spawn):
    """Two processes. The second has held its first lock for the shorter time."""

    def start():
        children = []
        for names in ("ab", "ba"):
            children.append(spawn(take_both, *names))
            children[-1].recv()
        for child in children:
            child.send()
        wait_until(lambda: all(get_lock(name).stuck for name in "ab"))
        return children

    return start


@pytest.mark.django_db
def test_it_is_spelled_out_and_one_release_ends_it(deployment, deadlock, client):
    older, newer = deadlock()
    reason = "it is in a deadlock: its holder waits for “b”, whose holder waits for “a”"
    assert [one["stuck"] for one in redislock_json("list", "a", "--stuck")] == [reason]
    assert f"(pid {newer.pid})" in redislock("show", "a").split("Waits for")[1].splitlines()[0]
    [holder] = redislock_json("show", "a")["holders"]
    assert (holder["waits_for"], holder["deadlock"]) == ("b", ["b", "a"])
    client.force_login(make_staff("viewer", "view_lock"))
    assert reason in client.get(LOCKS, {"stuck": "yes"}).text
    assert 'name=b">“b”, held by' in client.get(f"{LOCKS}detail/?name=a").text

    assert redislock("release", "--stuck", "--noinput").count("Released ") == 1
    assert (older.recv(), newer.recv()) == ("done", "lost")


def test_it_is_found_on_the_database_backend(use_database, deadlock):
    use_database("sqlite")
    deadlock()
    assert get_lock("a").holders[0].deadlock == ("b", "a")


def test_tasks_of_one_thread_are_told_apart(server, threads):
    async def take(first, second):
        async with distributed_lock(first, on_lost="log"):
            await asyncio.to_thread(wait_until, lambda: get_lock(second))
            async with distributed_lock(second, wait=60):
                pass

    async def main():
        await asyncio.gather(take("a", "b"), take("b", "a"), take("c", "a"))

    work = threads.submit(asyncio.run, main())
    wait_until(lambda: [one.name for one in list_locks() if one.stuck] == ["a", "b"])
    wait_until(lambda: redislock_json("show", "c")["holders"][0]["waits_for"] == "a")
    force_release("a")
    work.result()


@pytest.mark.parametrize("backend", ["server", "use_database"])
def test_a_lease_that_another_thread_has_entered_is_in_no_circle(request, backend, spawn, threads):
    fixture = request.getfixturevalue(backend)
    if backend == "use_database":
        fixture("sqlite")
    entered, done = threading.Event(), threading.Event()

    def work(lease):
        with lease:
            entered.set()
            done.wait(60)

    def pass_on_and_take_another():
        threads.submit(work, distributed_lock("a").acquire())
        entered.wait(60)
        distributed_lock("b", wait=60).acquire().release()

    other = spawn(take_both, "b", "a")
    other.recv()
    first = threads.submit(pass_on_and_take_another)
    entered.wait(60)
    other.send()
    wait_until(lambda: sum(w.waiting_for > 0.6 for one in list_locks() for w in one.queue) == 2)
    assert find_circles(list_locks())
    assert not any(one.stuck for one in list_locks())
    done.set()
    first.result()
    assert other.recv() == "done"
