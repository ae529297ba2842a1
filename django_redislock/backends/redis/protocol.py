"""Requests as calls of the Lua scripts, and their results and messages as typed values."""

from __future__ import annotations

import functools
import json
import math
import os
import socket
from collections.abc import Callable
from typing import Any, cast

from ...utils.text import from_bytes, printable, to_bytes
from ..info import HolderInfo
from ..messages import Epoch, Message, Reply, Request, Shard, Subscription, Terms, Verdict
from . import scripts
from .records import parse_holder
from .servers.script import Command
from .servers.wire import Identity

OnExpiry = Callable[[str, HolderInfo], None]  # is given the lock's name and its dead holder

HANDED_OVER = 2  # from unlock.lua

_compact_json = json.JSONEncoder(separators=(",", ":")).encode
_FREED: tuple[Verdict, ...] = ("freed",)
_VERDICTS: dict[int, Verdict] = {
    ord("1"): "stands",
    ord("f"): "freed",
    ord("r"): "revoked",
    ord("a"): "again",
    ord("0"): "gone",
}


def context(
    min_pause: float, identity: Identity, max_pause: float, process: str, channels: bytes
) -> bytes:
    """The second argument of every script, as registry.lua describes it."""
    times = (math.ceil(min_pause * 1e3), identity.started_ms, max_pause * 1e3)
    return b"%d %d %d %b %b" % (*times, process.encode(), channels)


def command(request: Request, server: bytes, context: bytes, listening: bool) -> Command:
    """One function with few calls, for speed: it runs twice for every lock."""
    prefix, adopts = request.shard.prefix, request.adopts is not None
    keys, args = [prefix], [b"%d %b" % (request.epoch.id, server), context]
    if request.kind == "unlock":
        script = scripts.UNLOCK
    elif request.kind == "renew":
        script = scripts.RENEW
        args.append(b"%d %d" % (request.seen_fence, request.answers))
        args += map(str.encode, request.witnesses)
    elif request.adopts:
        script = scripts.ACQUIRE
        args.append(" ".join(request.adopts).encode())
    else:
        script = scripts.ACQUIRE
        args.append(b"queue" if request.may_queue else b"try")
    for intent in request.intents:
        keys.append(prefix + to_bytes(intent.name))
        if intent.state != "leaving":
            layout = _intent_layout(
                os.getpid(), intent.state, intent.terms, listening, intent.proof, adopts
            )
            lease = math.ceil(intent.lease * 1e3) if intent.lease > 0 else 1
            text = layout % (
                intent.id.encode(),
                lease,
                request.sequence,
                intent.fence,
                intent.age * 1e3,
                intent.restore,
            )
        elif intent.restore or intent.tombstone or not intent.fence:
            flags = f"{intent.restore:d} {intent.tombstone:d}"
            text = f"{intent.id} {intent.fence} {flags}".encode()
        else:
            text = intent.id.encode()
        args.append(text)
    return (b"EVALSHA", script.sha, b"%d" % len(keys), *keys, *args)


@functools.lru_cache(maxsize=512)
def _intent_layout(
    pid: int, state: str, terms: Terms, listening: bool, proof: str, adopts: bool
) -> bytes:
    """As `parse_intent` in records.lua reads it."""
    about = [socket.gethostname(), pid, terms.label, terms.max_hold, listening]
    if proof:  # records.py reads it as the seventh item, and the scripts as the last
        about += [terms.stuck_after, proof, False, terms.worked_for, proof]
    elif terms.finishing or adopts:  # hand_over.lua adds an adopter's ninth item
        about += [terms.stuck_after, None, terms.finishing]
    elif terms.stuck_after is not None:
        about += [terms.stuck_after, None]
    text = _compact_json(about).replace("%", "%%")
    return f"%b {state} {terms.mode} %d %d %d %d %d {text}".encode()


def report_expiries(result: Any, shard: Shard, on_expiry: OnExpiry) -> Any:
    """Report the holders that `with_expiries` in holders.lua has added, and return the rest."""
    if not (isinstance(result, list) and result[0] == b"expired"):
        return result
    for key, holder in result[2]:
        on_expiry(from_bytes(key.removeprefix(shard.prefix)), parse_holder(holder))
    return result[1]


def success(request: Request, result: int, subscription: Subscription | None) -> Reply:
    if request.kind == "ask":
        return Reply(subscription, ("granted",), result)
    return Reply(subscription, _FREED * len(request.intents))


def reply(request: Request, result: bytes, subscription: Subscription | None) -> Reply:
    if not request.intents:
        return Reply(subscription, missing=result.decode().split())
    if request.kind != "ask":
        return Reply(subscription, [_VERDICTS[letter] for letter in result])
    verdict, _, detail = result.partition(b" ")
    verdicts = (cast(Verdict, verdict.decode()),)
    if verdict == b"busy" and detail:
        return Reply(subscription, verdicts, holder=parse_holder(detail, request.epoch.id))
    return Reply(subscription, verdicts, awaited=awaited(detail))


def awaited(text: bytes) -> str:
    """From `awaited` in roll_call.lua."""
    return printable(from_bytes(text))


def epoch(result: bytes, now: float, identity: Identity, address: str) -> Epoch:
    """The news that `enter_epoch` in epoch.lua gives."""
    _, id_, previous, age, announced, calling, new = result.split()
    return Epoch(
        id=int(id_),
        server=identity.run_id,
        address=address,
        began=now - int(age) / 1e3,
        previous=int(previous) if previous.isdigit() else 0,
        server_started=identity.started,
        announced=announced == b"1",
        calling=calling == b"1",
        new=new == b"1",
    )


def message(
    text: bytes, subscription: Subscription, shard_of: Callable[[bytes], Shard | None]
) -> Message | None:
    """None for one that this release doesn't know."""
    kind, _, rest = text.partition(b" ")
    if kind == b"roll":
        id_, _, registry = rest.partition(b" ")
        shard = shard_of(registry)
        return Message("roll", subscription, shard, number=int(id_)) if shard else None
    if kind == b"open":
        return Message("open", subscription, shard) if (shard := shard_of(rest)) else None
    ticket, *numbers = rest.decode(errors="replace").split(" ")
    if kind == b"offer":
        return Message("offer", subscription, None, ticket, int(numbers[0]), int(numbers[1]))
    if kind == b"lost":
        return Message("lost", subscription, None, ticket, int(numbers[0]))
    if kind == b"ask":
        return Message("ask", subscription, None, ticket)
    if kind == b"adopted":
        return Message("adopted", subscription, None, ticket)
    return None
