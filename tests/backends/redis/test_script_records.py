"""What the scripts store for a ticket, and for how long."""

import pytest

from django_redislock.backends.redis import protocol, scripts
from django_redislock.backends.redis.records import parse_holder
from django_redislock.contract.messages import Epoch, Intent, Request, Shard, Terms

from ...support.scripts import Scripts, intent_text


def encoded(intent):
    request = Request("renew", Shard(b"lock:"), Epoch(), [intent], sequence=1)
    return protocol.command(request, b"", b"", pid=1, listening=True)[-1]


@pytest.mark.parametrize("mode", ["exclusive", "shared", "1"])
def test_a_busy_reply_shows_a_holder_that_has_said_it_is_finishing(server, mode):
    lua, terms = Scripts(server.client), Terms(mode, 3, "job")
    fence = lua.run(scripts.ACQUIRE, "a", "try", encoded(Intent("p-1", "a", terms, "waiting", 3)))
    for finishing in (False, True):
        renewal = Intent("p-1", "a", terms._replace(finishing=finishing), "holding", 3, fence)
        assert lua.run(scripts.RENEW, "a", f"{fence} 0", encoded(renewal)) == b"1"
        busy = lua.run(scripts.ACQUIRE, "a", "try", intent_text("q-1"))
        holder = parse_holder(busy.removeprefix(b"busy "), lua.epoch)
        assert (holder.label, holder.finishing) == ("job", finishing)


@pytest.mark.parametrize(("held", "wanted"), [("2", "3"), ("3", "2")])
def test_a_caller_with_another_limit_queues_until_the_holders_have_left(server, held, wanted):
    lua = Scripts(server.client)
    lua.run(scripts.ACQUIRE, "a", "try", intent_text("p-1", mode=held))
    assert lua.run(scripts.ACQUIRE, "a", "try", intent_text("q-0", mode=wanted)).startswith(
        b"busy "
    )
    for n in range(1, 5):
        assert (
            lua.run(scripts.ACQUIRE, "a", "queue", intent_text(f"q-{n}", mode=wanted)) == b"queued"
        )
    lua.run(scripts.UNLOCK, "a", "p-1")
    holders = [id_ for id_, text in lua.fields("ticket").items() if text.startswith("holding")]
    assert sorted(holders) == ["q-1", "q-2", "q-3"][: int(wanted)]


def test_a_heartbeat_names_the_tickets_that_do_not_hold_and_extends_nothing(server):
    lua = Scripts(server.client)
    lua.run(scripts.ACQUIRE, "a", "try", intent_text("p-1"))
    lua.run(scripts.ACQUIRE, "a", "queue", intent_text("p-2"))
    lua.rest("b", "p-3", 60)
    fence = lua.run(scripts.ACQUIRE, "c", "try", intent_text("p-5"))
    before = lua.fields("ticket")
    lua.seconds += 1
    witnesses = [f"p-{n} {fence - 1}" for n in range(1, 6)]  # the last has been granted anew
    assert lua.run(scripts.RENEW, [], "0 0", *witnesses) == b"p-2 p-4 p-5"
    assert lua.fields("ticket") == before


def test_records_that_have_rested_are_swept_as_fast_as_they_are_made(server):
    lua = Scripts(server.client)
    for turn in range(40):
        names = [f"{turn}.{n}" for n in range(100)]
        fence = lua.run(
            scripts.ACQUIRE, names, "try", *[intent_text(f"p-{name}") for name in names]
        )
        resting = [intent_text(f"p-{name}", "resting", fence=fence, lease=1500) for name in names]
        assert lua.run(scripts.RENEW, names, "0 0", *resting) == b"1" * 100
        lua.seconds += 1
    assert len(lua.fields("ticket")) < 600  # of 4,000, and the last 200 were alive


FINDERS = {
    "a caller": (scripts.ACQUIRE, "a", "try", intent_text("q-1")),
    "a sweep": (scripts.ACQUIRE, "b", "try", intent_text("q-1")),
    "a renewal": (scripts.RENEW, "a", "0 0", intent_text("q-1")),
    "a release": (scripts.UNLOCK, "a", "q-1"),
    "a listing": (scripts.INSPECT, "a"),
    "a forced release": (scripts.FORCE_UNLOCK, "a", "q-1"),
}


@pytest.mark.parametrize("finder", FINDERS)
def test_whoever_drops_a_dead_holder_reports_it_once(server, finder):
    lua = Scripts(server.client)
    lua.run(scripts.ACQUIRE, "a", "try", intent_text("p-1"))
    lua.seconds += 4
    lua.run(*FINDERS[finder])
    lua.run(*FINDERS[finder])
    assert lua.expiries == [("a", "p-1")]


def test_a_min_hold_and_an_offer_that_run_out_are_not_reported(server):
    lua = Scripts(server.client)
    lua.rest("a", "p-1", 1)
    lua.run(scripts.ACQUIRE, "b", "try", intent_text("p-2"))
    lua.run(scripts.ACQUIRE, "b", "queue", intent_text("p-3"))
    lua.run(scripts.UNLOCK, "b", "p-2")
    lua.seconds += 4
    lua.run(scripts.INSPECT, "ab")
    assert (lua.fields("ticket"), lua.expiries) == ({}, [])
