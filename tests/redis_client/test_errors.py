"""What each of Redis's errors means to us."""

import pytest
import redis

from django_redislock import LockUnavailable
from django_redislock.contract.messages import Down, Moving, NoReply, Slow, TimedOut, Unreachable
from django_redislock.redis_client.errors import Asked, Demoted, Refused, from_reply, sort


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        ("NOPERM User app has no permissions to run the 'wait' command", Refused),
        ("ERR unknown command 'WAIT'", Refused),
        ("unsupported command 'WAIT'", Refused),
        ("invalid request", Refused),
        ("upstream failure", LockUnavailable),
        ("BUSY Redis is busy running a script.", Slow),
        ("LOADING Redis is loading the dataset in memory", Down),
        ("MASTERDOWN Link with MASTER is down", Demoted),
        ("READONLY You can't write against a read only replica.", Demoted),
        ("ERR Error running script: @user_script:1: -READONLY You can't write", Demoted),
        ("UNBLOCKED force unblock from blocking operation", Demoted),
        ("CLUSTERDOWN The cluster is down", Unreachable),
        ("MOVED 1 127.0.0.1:7000", Moving),
        ("TRYAGAIN Multiple keys request during rehashing of slot", Moving),
        ("ASK 1 127.0.0.1:7000", Asked),
        ("ERR max number of clients reached", NoReply),
        ("OOM command not allowed when used memory > 'maxmemory'.", LockUnavailable),
        ("NOAUTH Authentication required.", LockUnavailable),
        ("NEWCODE that a later Redis brings", LockUnavailable),
    ],
)
def test_a_reply(reply, kind):
    error = sort(from_reply(reply), "redis:6379", (b"WAIT",))
    assert type(error) is kind
    assert "redis:6379" in str(error)


@pytest.mark.parametrize(
    ("error", "connecting", "sent"),
    [
        (TimeoutError(), Slow, TimedOut),
        (redis.TimeoutError(), Slow, TimedOut),
        (ConnectionResetError(), Unreachable, NoReply),
        (redis.ResponseError("ERR DB index is out of range"), LockUnavailable, Refused),
    ],
)
def test_a_failure_before_and_after_a_command_is_sent(error, connecting, sent):
    assert type(sort(error, "redis:6379")) is connecting
    assert type(sort(error, "redis:6379", (b"PING",))) is sent
