"""Where a holder is: `show --stack`, and the admin's button."""

import asyncio
import os
import subprocess
import sys
import threading

import pytest
from asgiref.sync import ThreadSensitiveContext, sync_to_async

from django_redislock import distributed_lock, get_lock
from django_redislock.backends import get_backend

from ..support import jobs
from ..support.children import OtherRelease, program_environment
from ..support.operations import LOCKS, let_go, make_staff, redislock, redislock_json
from ..support.releases import release
from ..support.waiting import wait_until


def stack(name="a"):
    [holder] = redislock_json("show", name, "--stack")["holders"]
    return holder["stack"]


def own_functions(found):
    return [frame["function"] for frame in found["frames"] if frame["file"] == __file__]


def charge_card(parent, card_number):
    parent.send("charging")
    return parent.recv()


def check_out(parent):
    with distributed_lock("a") as lease:
        answer = charge_card(parent, "-".join(["4242"] * 4))
        lease.check()
    return answer


def test_it_gives_places_but_no_values_and_the_work_goes_on(deployment, spawn):
    child = spawn(check_out)
    child.recv()
    wait_until(lambda: stack()["frames"][-1]["function"] == "_recv")
    found = stack()
    assert (found["status"], found["runner"]) == ("running", "thread")
    assert own_functions(found) == ["check_out", "charge_card"]
    assert {tuple(frame) for frame in found["frames"]} == {
        ("file", "line", "function", "in_project")
    }
    text = redislock("show", "a", "--stack")
    line = charge_card.__code__.co_firstlineno + 2
    assert f'  > File "{__file__}", line {line}, in charge_card\n    File "' in text
    assert "4242-" not in text + str(found)
    assert child.ask("paid") == "paid"


@pytest.mark.parametrize("blocks_its_loop", [False, True])
def test_of_an_asyncio_task(server, threads, blocks_its_loop):
    done = threading.Event()

    def blocking_call():
        done.wait(60)

    async def fetch():
        blocking_call() if blocks_its_loop else await asyncio.to_thread(done.wait, 60)

    async def view():
        async with distributed_lock("a"):
            await fetch()

    work = threads.submit(asyncio.run, view())
    wait_until(lambda: get_lock("a"))
    expected = ["view", "fetch", *["blocking_call"] * blocks_its_loop]
    wait_until(lambda: own_functions(stack()) == expected)
    assert "The stack of its asyncio task" in redislock("show", "a", "--stack")
    done.set()
    work.result()


@pytest.mark.parametrize("thread_sensitive", [True, False])
def test_of_a_task_that_hangs_in_sync_to_async(server, threads, cleanup, thread_sensitive):
    done = threading.Event()
    cleanup.callback(done.set)

    def charge():
        done.wait(60)

    def ship():
        done.wait(60)

    async def view(name, work):
        async with ThreadSensitiveContext(), distributed_lock(name):  # as for an ASGI request
            await sync_to_async(work, thread_sensitive=thread_sensitive)()

    async def serve():
        await asyncio.gather(view("a", charge), view("b", ship))

    server_thread = threads.submit(asyncio.run, serve())
    wait_until(lambda: get_lock("a") and get_lock("b"))
    wait_until(lambda: own_functions(stack("a")) == ["view", "charge"])
    wait_until(lambda: own_functions(stack("b")) == ["view", "ship"])
    line = charge.__code__.co_firstlineno + 1
    assert f'> File "{__file__}", line {line}, in charge' in redislock("show", "a", "--stack")
    done.set()
    server_thread.result()


GREENLETS = """
from gevent import monkey; monkey.patch_all()
import django, gevent
django.setup()
from django_redislock import distributed_lock

def slow_query():
    gevent.sleep(60)

def view():
    with distributed_lock("a"):
        slow_query()

gevent.joinall([gevent.spawn(view), gevent.spawn(gevent.sleep, 60)])
"""


@pytest.mark.slow
@pytest.mark.versions
def test_of_a_greenlet(server, cleanup):
    program = subprocess.Popen([sys.executable, "-c", GREENLETS], env=program_environment())
    cleanup.enter_context(program)
    cleanup.callback(program.kill)
    wait_until(lambda: get_lock("a"), 60)
    wait_until(lambda: "slow_query" in str(stack()))
    found = stack()
    assert found["runner"] == "greenlet"
    assert [frame["function"] for frame in found["frames"]][-3:] == ["view", "slow_query", "sleep"]


def test_it_follows_a_lease_to_the_thread_that_enters_it(server, threads):
    leases, done = [], threading.Event()
    taker = threading.Thread(target=lambda: leases.append(distributed_lock("a").acquire()))
    taker.start()
    taker.join()
    assert stack()["status"] == "ended"
    assert "has ended without releasing it" in redislock("show", "a", "--stack")

    def go_on():
        with leases[0]:
            done.wait(60)

    work = threads.submit(go_on)
    wait_until(lambda: own_functions(stack()) == ["go_on"])
    done.set()
    work.result()


def test_a_very_deep_stack_keeps_both_ends(server, take):
    def recurse(depth):
        return recurse(depth - 1) if depth else stack()

    take("a")
    found = recurse(400)
    assert (len(found["frames"]), found["left_out"] > 200) == (200, True)
    assert own_functions(found)[-1] == "stack"


@pytest.mark.slow
def test_a_process_that_does_not_answer(server, holder):
    child = holder("a", ttl=600)
    child.freeze()
    assert "did not answer within 1.5 s. It is frozen" in redislock("show", "a", "--stack")
    child.kill()
    wait_until(lambda: get_lock("a").stuck)
    assert stack()["status"] == "gone"


def test_each_holder_is_asked(server, holder, take):
    holder("a", shared=True), take("a", shared=True)
    holders = redislock_json("show", "a", "--stack")["holders"]
    assert {one["pid"] == os.getpid(): own_functions(one["stack"]) for one in holders} == {
        True: ["test_each_holder_is_asked"],
        False: [],
    }


def test_a_lock_that_no_code_has(server):
    distributed_lock("moving").acquire().hand_over(within=60)
    distributed_lock("resting", min_hold=60)(lambda: None)()
    server.client.set("lock:foreign", "token")
    assert "waiting for its task to start" in stack("moving")["explanation"]
    assert "min_hold keeps it taken" in stack("resting")["explanation"]
    assert "Another program set this key" in stack("foreign")["explanation"]


def test_the_database_backend_says_that_it_cannot_ask(use_database, take):
    use_database("sqlite")
    take("a")
    assert "needs the Redis backend" in redislock("show", "a", "--stack")


@pytest.mark.slow
def test_the_previous_release_answers(server, cleanup):
    child = OtherRelease(release("0.3"), jobs.hold, "a")
    cleanup.callback(child.kill)
    child.recv()
    wait_until(lambda: "hold" in [frame["function"] for frame in stack()["frames"]])
    assert child.ask() == "released"


def test_a_garbled_request_is_ignored(server, take):
    lease = take("a")
    channel = f"lock:0:{lease.id.partition('-')[0]}"
    with server.client.pubsub() as listener:
        listener.psubscribe("*")
        listener.get_message(timeout=20)
        requests = ["stack ", f"stack {lease.id}", f"stack {lease.id} all", b"stack \xff \xff"]
        for request in requests:
            assert server.client.publish(channel, request)
        assert get_backend().ask_for_stack("a", f"{lease.id}0", 20).status == "released"
        channels = [listener.get_message(timeout=20)["channel"] for _ in range(len(requests) + 2)]
    assert [one.startswith(b"lock:0:stack ") for one in channels] == [False] * 5 + [True]
    assert let_go(lease) == "released"


@pytest.mark.django_db
def test_the_admin_asks_only_for_those_who_may_release(server, client, spawn):
    child = spawn(check_out)
    child.recv()
    query = {"name": "a", "holder": get_lock("a").holders[0].id}
    client.force_login(make_staff("viewer", "view_lock"))
    assert "Show its stack" not in client.get(f"{LOCKS}detail/", query).text
    assert client.get(f"{LOCKS}stack/", query).status_code == 403
    client.force_login(make_staff("operator", "view_lock", "release_lock"))
    assert "Show its stack" in client.get(f"{LOCKS}detail/", query).text
    assert "<code>charge_card</code>" in client.get(f"{LOCKS}stack/", query).text
    child.ask()
    assert "That holder no longer has this lock." in client.get(f"{LOCKS}stack/", query).text
