"""The scripts across servers whose clocks differ."""

from django_redislock.backends.redis import scripts

from ...support.scripts import Scripts, intent_text


def test_a_released_lock_is_dropped_by_a_new_server_whose_clock_is_behind(server):
    lua = Scripts(server.client)
    lua.run(scripts.ACQUIRE, "a", "try", intent_text("p-1"))
    lua.seconds += 2
    lua.run(scripts.ACQUIRE, "a", "try", intent_text("p-1"))  # a repeat, which extends the lease
    lua.seconds, lua.server = lua.seconds - 1, "another"
    lua.begin_epoch()
    lua.run(scripts.RENEW, [], "0 1")  # its process answers without it
    lua.seconds += 3
    assert isinstance(lua.run(scripts.ACQUIRE, "a", "try", intent_text("q-1")), int)
