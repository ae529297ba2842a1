"""What a ticket's record says about its holder."""

import pytest

from django_redislock.backends.messages import Epoch, Intent, Request, Shard, Terms
from django_redislock.backends.redis import protocol, scripts
from django_redislock.backends.redis.records import parse_holder

from ..support.scripts import Scripts, claim


def encoded(intent):
    request = Request("renew", Shard(b"lock:"), Epoch(), [intent], sequence=1)
    return protocol.command(request, b"", b"", listening=True)[-1]


@pytest.mark.parametrize("mode", ["exclusive", "shared", "1"])
def test_a_busy_reply_shows_a_holder_that_has_said_it_is_finishing(server, mode):
    lua, terms = Scripts(server.client), Terms(mode, 3, "job")
    fence = lua.run(scripts.ACQUIRE, "a", "try", encoded(Intent("p-1", "a", terms, "waiting", 3)))
    for finishing in (False, True):
        renewal = Intent("p-1", "a", terms._replace(finishing=finishing), "holding", 3, fence)
        assert lua.run(scripts.RENEW, "a", f"{fence} 0", encoded(renewal)) == b"1"
        busy = lua.run(scripts.ACQUIRE, "a", "try", claim("q-1"))
        holder = parse_holder(busy.removeprefix(b"busy "))
        assert (holder.label, holder.finishing) == ("job", finishing)
