"""taken.lua answers only where the answer is plain, and then as inspect.lua would."""

import pytest

from django_redislock.backends.redis import scripts

from ...support.scripts import Scripts, intent_text


@pytest.fixture
def lua(server):
    lua = Scripts(server.client)
    lua.run(scripts.ACQUIRE, "a", "try", intent_text("p-1"))
    return lua


def test_a_holder_a_foreign_key_and_a_free_name(lua):
    lua.client.hset("lock:b", "field", "theirs")
    assert [lua.run(scripts.TAKEN, name) for name in "abc"] == [1, 1, 0]


def test_not_for_a_holder_that_has_expired(lua):
    lua.seconds += 4
    assert lua.run(scripts.TAKEN, "a") is None


def test_not_for_a_key_that_may_have_been_evicted(lua):
    lua.client.delete("lock:a")
    assert lua.run(scripts.TAKEN, "a") is None


def test_not_after_a_flush_nor_in_its_roll_call(lua):
    lua.client.flushall()
    assert lua.run(scripts.TAKEN, "a") is None
    lua.begin_epoch()
    assert lua.run(scripts.TAKEN, "a") is None


def test_not_for_records_from_another_server(lua):
    lua.server = "another"
    assert [lua.run(scripts.TAKEN, name) for name in "ac"] == [None, None]


def test_not_for_a_holder_that_was_carried_over_and_not_renewed(lua):
    lua.run(scripts.ACQUIRE, "b", "try", intent_text("p-2", lease=60_000))
    lua.server, lua.seconds = "another", lua.seconds + 1
    lua.begin_epoch()
    lua.seconds += 4
    lua.run(scripts.RENEW, [], "0 0")  # which ends the roll call
    assert [lua.run(scripts.TAKEN, name) for name in "bc"] == [None, 0]
