"""Requests as calls of the Lua scripts, and their results and messages as typed values."""

from __future__ import annotations

import functools
import math
import socket
from collections.abc import Callable
from typing import Any, cast

from ...contract.info import HolderInfo
from ...contract.messages import Epoch, Message, Reply, Request, Shard, Subscription, Terms, Verdict
from ...redis_client.script import Command
from ...redis_client.wire import Identity
from ...utils.text import from_bytes, printable, to_bytes
from . import scripts
from .records import About, parse_holder

OnExpiry = Callable[[str, HolderInfo], None]  # is given the lock's name and its dead holder

OFFERED_TO_A_WAITER = 2  # from unlock.lua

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


def command(request: Request, server: bytes, context: bytes, pid: int, listening: bool) -> Command:
    """One function with few calls, for speed: it runs twice for every lock."""
    kind = request.kind
    prefix = request.shard.prefix
    intents = request.intents
    keys = [prefix]
    args = [b"%d %b" % (request.epoch.id, server), context]
    if kind == "ask":
        script = scripts.ACQUIRE
        if request.adopts:
            args.append(" ".join(request.adopts).encode())
        elif request.may_queue:
            args.append(b"queue")
        else:
            args.append(b"check" if intents[0].terms.skips else b"try")
    elif kind == "unlock":
        script = scripts.UNLOCK
    else:
        script = scripts.RENEW
        args.append(b"%d %d" % (request.seen_fence, request.answers))
        args += [f"{id_} {fence}".encode() for id_, fence in request.witnesses]
    for intent in intents:
        keys.append(prefix + to_bytes(intent.name))
        text = intent.id
        if kind != "unlock":  # as `parse_intent` in records.lua reads it
            terms = intent.terms
            lease = math.ceil(intent.lease * 1e3) if intent.lease > 0 else 1
            grant = "0 0 0"
            if intent.fence or intent.restore:
                grant = f"{intent.fence} {int(intent.age * 1e3)} {int(intent.restore)}"
            about = _about(pid, terms, listening, intent.proof, request.adopts is not None)
            text = f"{text} {intent.state} {terms.mode} {lease} {request.sequence} {grant} {about}"
        # An id alone will do for a grant that came at once, and has had no trouble since.
        elif intent.restore or intent.tombstone or intent.has_waited or not intent.fence:
            text += f" {intent.fence} {intent.restore:d} {intent.tombstone:d}"
        args.append(text.encode())
    return (b"EVALSHA", script.sha, b"%d" % len(keys), *keys, *args)


@functools.lru_cache(maxsize=512)
def _about(pid: int, terms: Terms, listening: bool, proof: str, adopts: bool) -> str:
    about = About(
        host=socket.gethostname(),
        pid=pid,
        label=terms.label,
        max_hold=terms.max_hold,
        listening=listening,
        stuck_after=terms.stuck_after,
        proof=proof or None,
        finishing=terms.finishing and not proof,
        worked_for=terms.worked_for,
    )
    return about.encode(adopts)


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
    if detail and verdict in (b"busy", b"alive"):
        holder = parse_holder(detail, request.epoch.id, is_subscribed=verdict == b"alive")
        return Reply(subscription, ("busy",), holder=holder)
    return Reply(subscription, (cast(Verdict, verdict.decode()),), awaited=awaited(detail))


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
        fence, sequence = map(int, numbers[:2])
        return Message("offer", subscription, ticket=ticket, number=fence, sequence=sequence)
    if kind == b"lost":
        return Message("lost", subscription, ticket=ticket, number=int(numbers[0]))
    if kind == b"ask":
        return Message("ask", subscription, ticket=ticket)
    if kind == b"adopted":
        return Message("adopted", subscription, ticket=ticket)
    return None
