"""When a write counts under "auto", on a stand-in for the wire and the clock."""

import pytest

from django_redislock.contract.messages import GRACE, NoReply, Slow, Unacknowledged
from django_redislock.core.epoch import SURE_FOR
from django_redislock.redis_client.errors import Demoted, Refused
from django_redislock.redis_client.replicas import _FRESH_FOR, Replicas
from django_redislock.utils.coroutines import run_blocking


class Primary:
    """It has one replica, which keeps up."""

    def __init__(self, wanted=None):
        self.now, self.offset, self.role = 0.0, 100, "master"
        self.listed, self.lag, self.behind = True, 0, 0
        self.answers, self.found = {}, True
        self.replicas = Replicas(wanted, lambda: self.now)

    def write(self, after=0):
        """What was asked beside the write, and why it doesn't count, if it doesn't."""
        self.now += after
        self.asked = []
        results, self.failure = run_blocking(self.replicas.call(self, [(b"SET",)], 2))
        assert results == ["written"]
        return [name for name in self.asked if name != "SET"]

    async def call(self, commands, timeout):
        names = [command[0].decode() for command in commands]
        self.asked += names
        return [self.answers.get(name) or self._reply(name) for name in names]

    def _reply(self, name):
        if name == "SET":
            self.offset += 1
            return "written"
        if name == "WAIT":
            return int(self.listed and not self.lag and not self.behind)
        return (
            f"role:{self.role}\nconnected_slaves:{self.listed:d}\nmaster_repl_offset:{self.offset}\n"
            f"slave0:state=online,offset={self.offset - self.behind},lag={self.lag}"
        ).encode()

    async def look_up(self):
        self.asked.append("look-up")
        return self.found


@pytest.fixture
def primary():
    primary = Primary()
    assert primary.write() == ["INFO", "WAIT"]
    assert primary.write(after=5) == ["WAIT"]
    return primary


def test_a_holder_is_in_doubt_before_a_primary_promoted_after_the_look_up_grants():
    assert (_FRESH_FOR + SURE_FOR) * 1.01 < GRACE  # two clocks may each be 0.5% off


def test_a_primary_that_never_had_a_replica_is_not_looked_up():
    primary = Primary()
    primary.listed = False
    assert [primary.write(after=0.6) for _ in range(3)] == [["INFO"], [], ["INFO"]]
    assert not primary.replicas.needed


def test_each_write_without_a_replica_needs_a_fresh_look_up(primary):
    primary.behind = 10
    assert (primary.write(), primary.failure) == (["WAIT", "INFO", "look-up"], None)
    assert primary.write(after=0.15) == []
    primary.found = False
    for _ in range(2):
        assert primary.write(after=0.15) == ["look-up"]
        assert isinstance(primary.failure, Unacknowledged)


def test_a_replica_is_waited_for_again_only_once_it_has_caught_up(primary):
    primary.behind = 10
    primary.write()
    for _ in range(100):
        assert primary.write(after=1) == ["INFO", "look-up"]
    primary.behind = 0
    assert [primary.write(after=1) for _ in range(2)] == [["INFO", "WAIT"], ["WAIT"]]


def test_a_new_process_does_not_wait_for_a_replica_that_is_silent():
    primary = Primary()
    primary.lag = 3
    assert (primary.write(), primary.failure) == (["INFO", "look-up"], None)


@pytest.mark.parametrize("found", [True, False])
def test_look_ups_end_a_minute_after_the_last_replica_left_if_they_succeed(primary, found):
    primary.listed, primary.found = False, found
    primary.write()
    assert primary.write(after=59) == primary.write(after=2) == ["INFO", "look-up"]
    assert primary.write(after=1) == (["INFO"] if found else ["INFO", "look-up"])


def test_a_primary_that_has_become_a_replica_does_not_go_on_alone(primary):
    primary.listed, primary.role = False, "slave"
    with pytest.raises(Demoted):
        primary.write()


def test_a_number_stays_strict():
    primary = Primary(wanted=1)
    primary.lag = 30
    assert primary.write() == primary.write(after=100) == ["WAIT"]
    assert "0 of the 1 replicas that REPLICAS" in str(primary.failure)


def test_an_error_that_passes_turns_nothing_off(primary):
    primary.answers = {"WAIT": Slow("BUSY")}
    primary.write()
    assert isinstance(primary.failure, Unacknowledged)
    primary.answers = {}
    assert (primary.write(), primary.failure) == (["WAIT"], None)


def test_a_count_that_fails_is_not_taken_for_no_replicas():
    primary = Primary()
    primary.answers = {"INFO": Slow("BUSY")}
    assert primary.write() == ["INFO", "look-up"]
    primary.answers = {}
    assert primary.write() == ["INFO", "WAIT"]


def test_a_first_wait_that_gets_no_reply_does_not_leave_the_replica_out(monkeypatch):
    primary = Primary()
    reply = primary._reply

    def break_on_wait(name):
        if name == "WAIT":
            raise NoReply
        return reply(name)

    with monkeypatch.context() as patch, pytest.raises(NoReply):
        patch.setattr(primary, "_reply", break_on_wait)
        primary.write()
    assert primary.write() == ["WAIT"]


def test_even_a_refusal_is_not_for_good(primary):
    primary.answers = {"WAIT": Refused("NOPERM")}
    assert (primary.write(), primary.failure) == (["WAIT"], None)
    assert primary.write(after=29) == []
    primary.answers = {}
    assert primary.write(after=2) == ["INFO", "WAIT"]


def test_calls_that_overlap_do_not_keep_each_other_probing_a_placeholder():
    primary = Primary()
    placeholder = b"connected_slaves:1\nslave0:ip=0.0.0.0,port=0,state=online,offset=0"
    primary.answers["INFO"], primary.lag = placeholder, 1

    async def overtaken_call(commands, timeout):
        del primary.call
        assert primary.write() == ["INFO", "WAIT", "INFO"]
        primary.asked.clear()
        return await primary.call(commands, timeout)

    primary.call = overtaken_call
    assert (primary.write(), primary.failure) == (["INFO"], None)
    assert primary.write(after=1) == []
