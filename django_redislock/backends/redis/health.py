"""Whether a server is fit for locks. It asks with INFO, since hosted servers block CONFIG."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Callable

from ...conf import Config
from ...contract.messages import GRACE, TIMEOUT
from ...contract.report import Finding, Level
from ...exceptions import LockUnavailable
from ...redis_client.errors import Refused
from ...redis_client.replicas import online_replicas
from ...redis_client.server import Server
from ...redis_client.subscriber import Subscriber
from ...redis_client.wire import parse_info
from ...utils.clock import monotonic
from ...utils.text import printable

_OLDEST = (6, 2)  # for SET with PXAT

_UNKNOWN_SERVER = (
    "Locks are safe, but a restart can't be told from a new connection, so each process waits "
    f"{GRACE:g} s for its first lock, and again after it has lost its connections."
)
_UNKNOWN_REPLICAS = "Unless REPLICAS is a number, no replica is waited for."
_SLOW_RECOVERY = f"grants pause for {GRACE:g} s after a flush, and a dead holder is found later"

Info = dict[str, str]
Verdict = tuple[Level, str]


def examine(config: Config, server: Server, awaited: Callable[[], str]) -> list[Finding]:
    """Raises `LockUnavailable` if the server can't be talked to at all.

    `awaited` says whom a roll call on this server is waiting for.
    """
    info = _read_info(server)
    checks: dict[str, Callable[[], Verdict]] = {
        "INFO": lambda: _identity(info),
        "pub/sub": lambda: _pub_sub(server, server.channels(config.key_prefix)),
    }
    if info:
        checks |= {
            "version": lambda: _version(info),
            "primary": lambda: _role(info),
            "eviction": lambda: _eviction(info),
            "replicas": lambda: _replicas(server, info, config.replicas),
        }
    findings = []
    for subject, check in checks.items():
        try:
            level, text = check()
        except KeyError as field:
            level = Level.WARNING
            text = f"Not checked: INFO has no {field}."
        findings.append(Finding(level, subject, printable(text)))
    with contextlib.suppress(LockUnavailable):  # taking a lock shows why scripts don't run
        if who := _still_awaited(awaited):
            text = (
                f"Redis has lost its data, and no lock is granted while it waits for {who}. "
                f"A process that is frozen is waited for up to {config.ttl:g} s. Resume or end it."
            )
            findings.append(Finding(Level.WARNING, "recovery", text))
    return findings


def _still_awaited(awaited: Callable[[], str]) -> str:
    """A healthy process is awaited too, for a moment."""
    give_up_at = monotonic() + GRACE
    while (who := awaited()) and monotonic() < give_up_at:
        time.sleep(0.1)
    return who


def _read_info(server: Server) -> Info:
    try:
        return parse_info(server.command("INFO"))
    except Refused:
        return {}


def _identity(info: Info) -> Verdict:
    if not info:
        return Level.WARNING, (
            f"INFO is refused. {_UNKNOWN_SERVER} {_UNKNOWN_REPLICAS} The version, role, eviction "
            "policy and replicas were not checked. Allow INFO."
        )
    if not info.keys() >= {"run_id", "uptime_in_seconds"}:
        return Level.WARNING, f"INFO has no run_id or no uptime_in_seconds. {_UNKNOWN_SERVER}"
    return Level.OK, "A restart or a failover will be noticed."


def _version(info: Info) -> Verdict:
    version = info["redis_version"]
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        return Level.FAILED, f"{version} is too old. Use {_OLDEST[0]}.{_OLDEST[1]} or later."
    # Valkey's redis_version stays at 7.2.
    return Level.OK, f"Valkey {info['valkey_version']}" if "valkey_version" in info else version


def _role(info: Info) -> Verdict:
    if info["role"] != "master":
        return Level.FAILED, "This is a replica. Put the primary first in LOCATION."
    return Level.OK, "This is a primary."


def _eviction(info: Info) -> Verdict:
    policy = info["maxmemory_policy"]
    if info["maxmemory"] == "0":
        return Level.OK, "There is no memory limit, so nothing is evicted."
    if policy == "noeviction":
        return Level.OK, "noeviction: while memory is full, no new lock is granted."
    if policy.startswith("volatile-"):
        return Level.OK, f"{policy}: an evicted lock is put back."
    return Level.WARNING, (
        f"{policy} can evict the record of who holds what, and grants pause while it is "
        "rebuilt. Prefer volatile-lru, or a server of their own for locks."
    )


def _pub_sub(server: Server, channels: bytes) -> Verdict:
    channel = channels + secrets.token_hex(10).encode()
    connection = server.connect()
    cost = f"Waiters poll, so they are served later, {_SLOW_RECOVERY}"
    try:
        subscriber = Subscriber(connection, channel)
        server.command("PUBLISH", channel, "")
        cost = f"Listeners can't be counted, so {_SLOW_RECOVERY}"
        if server.command("PUBSUB", "NUMSUB", channel)[1] == 1:
            cost = "After a flush, a frozen process is waited for even if it holds nothing"
            subscriber.change_to(())
            while subscriber.read(TIMEOUT) is not None:  # our own message comes first
                pass
            return Level.OK, "Messages can be sent and received."
        problem = "The server does not count subscribers"
    except Refused as error:
        problem = str(error).rstrip(".")
    finally:
        connection.close()
    return Level.WARNING, (
        f"{problem}. Locks are safe. {cost}. Allow SUBSCRIBE, UNSUBSCRIBE, PUBLISH and PUBSUB "
        f"on the channels {channels.decode(errors='replace')}*"
    )


def _replicas(server: Server, info: Info, wanted: int | None) -> Verdict:
    if "connected_slaves" not in info:
        return Level.WARNING, f"INFO does not list them. {_UNKNOWN_REPLICAS}"
    replicas = online_replicas(info)
    silent = sum(replica.is_silent for replica in replicas)
    online = len(replicas) - silent
    counts = f"{online} online, {silent} silent" if silent else f"{online} online"
    if any(replica.is_placeholder for replica in replicas):
        online = _acknowledging_replicas(server)
        counts = f"INFO hides them, {online} answered WAIT"
    counts += f", and REPLICAS is {'auto' if wanted is None else wanted}"
    if online < (wanted or 0):
        return Level.FAILED, f"{counts}, so no lock can be granted."
    if silent and not online and wanted is None:
        return Level.WARNING, f"{counts}, so locks go on while a look-up finds this primary."
    risk = "so a holder that is cut off in a failover can lose its lock before it knows"
    if online and wanted == 0:
        return Level.WARNING, f"{counts}, {risk}. Leave REPLICAS out."
    try:
        if online:
            server.command("WAIT", 0, 1)
    except Refused as error:
        if wanted:
            return Level.FAILED, f"{counts}, but WAIT is refused. {error}"
        return Level.WARNING, f"{counts}, but WAIT is refused, {risk}. Allow WAIT."
    return Level.OK, f"{counts}."


def _acknowledging_replicas(server: Server) -> int:
    try:
        return int(server.command("WAIT", 1, 100))
    except Refused:
        return 0
