"""What each of Redis's errors means to us. They are sorted here and nowhere else.

Ours             When                                          What follows
Slow             A timeout, or another client's slow script    Wait, and try again
Down             Nothing listens, or the data is loading       Tell a new caller at once
Demoted          The server is a replica                       Search for the primary
Moving, Asked    A Cluster slot is changing nodes              Follow it
Unreachable      Any other failure of a connection or Cluster  Try a new connection
Refused          The server lacks the command, or forbids it   Do without, where that is safe
LockUnavailable  The rest: full memory, a wrong password       Tell the caller

Only `Refused` lasts, so no other error may turn a feature off.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import redis
from redis import exceptions

from ..contract.messages import Down, Moving, NoReply, Slow, TimedOut, Unreachable
from ..exceptions import LockUnavailable
from ..utils.text import printable
from .script import Command, by_sha

_BY_CODE: dict[str, Callable[[str], Exception]] = {
    "ASK": exceptions.AskError,
    "CLUSTERDOWN": exceptions.ClusterDownError,
    "LOADING": exceptions.BusyLoadingError,
    "MOVED": exceptions.MovedError,
    "NOSCRIPT": exceptions.NoScriptError,
    "READONLY": exceptions.ReadOnlyError,
    "TRYAGAIN": exceptions.TryAgainError,
}
# Redis 6.2 wraps a script's READONLY in another error, a change of roles interrupts WAIT with
# UNBLOCKED, and only a replica says MASTERDOWN.
_DEMOTION = re.compile("-READONLY |^UNBLOCKED |^MASTERDOWN ")
# Hosts word a refusal as they like, after one of these two codes. Envoy's proxy gives no code.
_REFUSAL = ("ERR ", "NOPERM ", "unsupported command", "invalid request")
_ONE_SLOT = (
    ". This server spreads keys over slots, and a lock's keys must share one. "
    'Put braces into the prefix, as in REDISLOCK = {"default": {"KEY_PREFIX": "{lock}:"}}. '
    "If it is a Cluster whose nodes have addresses of their own, set CONNECTION_FACTORY in OPTIONS "
    "to 'django_redislock.cluster.ClusterConnectionFactory' instead."
)


class Refused(LockUnavailable):
    """The server lacks the command or forbids it, and will until someone changes its set-up."""


class Demoted(Unreachable):
    """The primary is another server."""


class Asked(Moving):
    """The keys have reached the Cluster node at this address, before their slot has."""

    address = ""


def from_reply(text: str) -> Exception:
    """An error reply, as one of redis-py's exceptions."""
    code, _, reason = text.partition(" ")
    if code in _BY_CODE:
        return _BY_CODE[code](reason)
    if "max number of clients" in reason:  # its code is that of a refusal, but it passes
        return redis.ConnectionError(text)
    return redis.ResponseError(text)


def sort(error: Exception, address: str, command: Command | None = None) -> LockUnavailable:
    """Our error for a command's failure or, without a command, for a failure to connect."""
    if isinstance(error, redis.ResponseError | redis.AuthenticationError):
        ours = _of_reply(error, f"Redis at {address}", command)
    else:
        ours = _of_connection(error, address, sent=command is not None)
    ours.__cause__ = error
    return ours


def unless_refused(result: object) -> Any:
    """The result of a command that we can do without, or None. An error that may pass is raised."""
    if isinstance(result, Refused):
        return None
    if isinstance(result, Exception):
        raise result
    return result


def _of_reply(error: Exception, server: str, command: Command | None) -> LockUnavailable:
    reason = printable(str(error))
    if reason.startswith("BUSY "):
        return Slow(f"{server} is busy with another client's script: {reason}")
    if isinstance(error, exceptions.ReadOnlyError) or _DEMOTION.search(reason):
        return Demoted(f"{server} is not a working primary: {reason}")
    if isinstance(error, exceptions.ClusterDownError):
        return Unreachable(f"{server} is not a working primary: {reason}")
    if isinstance(error, exceptions.MovedError | exceptions.TryAgainError):
        return Moving(f"{server} is moving the lock's slot: {reason}")
    if isinstance(error, exceptions.AskError):
        asked = Asked(f"{server} is moving the lock's slot: {reason}")
        asked.address = f"{error.host}:{error.port}"
        return asked
    if command is None:
        return LockUnavailable(f"{server} refused: {reason}")
    hint = _ONE_SLOT if "same slot" in reason else ""
    kind = Refused if reason.startswith(_REFUSAL) else LockUnavailable
    return kind(f"{server} refused {_culprit(command, reason)}: {reason}{hint}")


def _culprit(command: Command, reason: str) -> str:
    """The command's name, or that of the one inside its script that the error is about."""
    for script in by_sha.values():
        if command[1:2] in [(script.sha,), (script.source,)]:
            return script.command_behind(reason) or command[0].decode()
    return command[0].decode()


def _of_connection(error: Exception, address: str, sent: bool) -> LockUnavailable:
    reason = printable(str(error))
    if not isinstance(error, redis.RedisError | OSError):  # as from a credential provider
        reason = f"{type(error).__name__}: {reason}"
    if isinstance(error, redis.TimeoutError | TimeoutError):
        return (TimedOut if sent else Slow)(f"Redis at {address} is not answering: {reason}")
    text = f"Redis at {address} can't be reached: {reason}"
    nobody_there = isinstance(error.__context__, ConnectionRefusedError | FileNotFoundError)
    if isinstance(error, redis.BusyLoadingError) or (nobody_there and not sent):
        down = Down(text)
        down.address = address
        return down
    return NoReply(text) if sent else Unreachable(text)
