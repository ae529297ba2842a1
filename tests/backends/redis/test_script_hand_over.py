"""Adopting a lock that is in transit, and when that uses its token up."""

import json

import pytest

from django_redislock.backends.redis import scripts
from django_redislock.backends.redis.records import parse_holder

from ...support.scripts import TTL_MS, Scripts, intent_text

WEEK = 7 * 24 * 3600
# This label looks like what the scripts add to an adopter's record.
LABEL = 'x,{"adopted":["a",1,2,3,'
IN_TRANSIT = json.dumps(["host", 1, LABEL, None, True, None, "proof"], separators=(",", ":"))
ADOPTER = json.dumps(["host", 2, LABEL, None, True, None, None, False], separators=(",", ":"))


class HandOver(Scripts):
    def __init__(self, client, mode):
        super().__init__(client)
        self.mode = mode
        self.rest("a", "sender-1", WEEK, mode, IN_TRANSIT)

    def adopt(self, id_, proof="proof"):
        ticket = intent_text(id_, mode=self.mode, about=ADOPTER)
        return self.run(scripts.ACQUIRE, "a", f"sender-1 {proof}", ticket)

    def begin_work(self, id_, fence):
        renewal = intent_text(id_, "holding", self.mode, fence, about=ADOPTER)
        return self.run(scripts.RENEW, "a", "0 0", renewal)

    def holder(self):
        busy = self.run(scripts.ACQUIRE, "a", "try", intent_text("other-1"))
        return parse_holder(busy.removeprefix(b"busy "), self.epoch)


@pytest.fixture(params=["exclusive", "shared", "2"])
def lua(request, server):
    return HandOver(server.client, request.param)


def test_the_first_renewal_uses_the_token_up(lua):
    assert lua.adopt("p-1", "another proof") == b"gone"
    fence = lua.adopt("p-1")
    assert (lua.holder().id, lua.holder().label, lua.holder().in_transit) == ("p-1", LABEL, False)
    assert lua.adopt("q-1") == b"unsent"
    assert lua.begin_work("p-1", fence) == b"1"
    assert lua.adopt("q-1") == b"gone"
    assert lua.holder().expires_in == TTL_MS / 1000


def test_a_release_with_the_fence_uses_the_token_up(lua):
    assert lua.adopt("p-1")
    assert lua.run(scripts.UNLOCK, "a", "p-1") == 1
    assert lua.adopt("q-1") == b"gone"


def test_an_adopter_that_never_saw_its_grant_leaves_the_hand_over_as_it_was(lua):
    before = lua.holder()
    fence = lua.adopt("p-1")
    for _ in range(2):
        lua.run(scripts.UNLOCK, "a", "p-1 0 0 1")
        assert lua.holder() == before
    assert lua.adopt("p-1") == b"gone"  # a late copy of the request
    assert lua.adopt("q-1") > fence


def test_an_adopter_that_is_never_heard_from_gives_way_to_the_next(lua):
    fence = lua.adopt("p-1")
    lua.seconds += TTL_MS // 1000 + 1
    assert lua.adopt("q-1", "another proof") == b"gone"
    assert lua.adopt("q-1") > fence
    assert lua.begin_work("p-1", fence) != b"1"


def test_the_token_works_for_a_lock_that_its_adopter_has_handed_over_again(lua):
    fence = lua.adopt("p-1")
    again = intent_text("p-1", "resting", lua.mode, fence, about=IN_TRANSIT)
    assert lua.run(scripts.RENEW, "a", "0 0", again) == b"1"
    assert lua.adopt("q-1") > fence


def test_the_token_works_once_if_the_registry_has_gone_and_the_key_has_not(server):
    lua = HandOver(server.client, "exclusive")
    server.client.delete("lock:")
    lua.begin_epoch()
    assert lua.adopt("p-1") == b"recovering "
    lua.seconds += 3
    assert lua.begin_work("p-1", lua.adopt("p-1")) == b"1"
    assert lua.adopt("q-1") == b"gone"


@pytest.mark.parametrize("ending", ["adopted", "released by force"])
def test_a_finished_hand_over_leaves_a_tombstone_for_two_minutes(lua, ending):
    if ending == "adopted":
        lua.adopt("p-1")
    else:
        assert lua.run(scripts.FORCE_UNLOCK, "a", "sender-1") == 1
    assert lua.fields("left") | lua.fields("revoked") == {"sender-1": f"{lua.seconds + 120}000"}
