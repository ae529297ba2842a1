"""Whether a database is fit for locks, for `doctor`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...contract.messages import TIMEOUT
from ...contract.report import Finding, Level
from ...exceptions import LockUnavailable
from .connection import IS_DIRECT
from .servers import Server
from .sql import EPOCH, TABLE, Execute
from .sqlite import MEMORY, File

_LAGGING = (
    "Holders put their locks back after a failover, but a min_hold or a hand-over whose process "
    "has exited can be lost. Synchronous replication prevents that."
)


def examine(opened: Server | File) -> list[Finding]:
    if isinstance(opened, File):
        if opened.path == MEMORY:
            return [Finding(Level.FAILED, "file", "In memory, locks exclude no other process.")]
        return [Finding(Level.OK, "file", "Its locks exclude the processes of this host only.")]
    alias = opened.database.alias
    checks = _examine_mysql if opened.database.vendor == "mysql" else _examine_postgresql
    try:
        return opened.run(lambda access: list(checks(access.execute, alias)), TIMEOUT)
    except LockUnavailable as error:
        return [Finding(Level.FAILED, "server", str(error))]


def _examine_postgresql(execute: Execute, alias: str) -> Iterator[Finding]:
    def value_of(sql: str) -> Any:
        return execute(f"SELECT {sql}", []).rows[0][0]

    def setting(name: str) -> Any:
        return value_of(f"current_setting('{name}', true)")

    is_logged = value_of(f"relpersistence = 'p' FROM pg_class WHERE oid = '{TABLE}'::regclass")
    value_of(f"COUNT(*) FROM {EPOCH}")  # it fails if the latest migration is missing
    yield _server(f"PostgreSQL {setting('server_version')}", value_of("pg_is_in_recovery()"))
    if not is_logged:
        text = f"A crash empties the table. Run: ALTER TABLE {TABLE} SET LOGGED"
        yield Finding(Level.FAILED, "crash", text)
    else:
        yield _durability(setting("fsync") == "on", "fsync = on")
    commits_wait = setting("synchronous_standby_names") and setting("synchronous_commit") != "local"
    if value_of("COUNT(*) FROM pg_stat_replication") and not commits_wait:
        yield Finding(Level.WARNING, "replicas", f"Commits don't wait for replicas. {_LAGGING}")
    if setting(IS_DIRECT):
        yield Finding(Level.OK, "pooler", "The connection is direct.")
    else:
        yield Finding(
            Level.WARNING,
            "pooler",
            f"{alias!r} goes through a pooler. If other work shares its pool, long transactions "
            "can use that up, and holders then lose their locks. Add an alias to DATABASES that "
            "bypasses the pooler, and name it in DATABASE.",
        )


def _examine_mysql(execute: Execute, alias: str) -> Iterator[Finding]:
    execute(f"SELECT 1 FROM {EPOCH}", [])  # it fails if the latest migration is missing
    [(version, read_only, flush, engine)] = execute(
        "SELECT VERSION(), @@read_only, @@innodb_flush_log_at_trx_commit, engine "
        "FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name = %s",
        [TABLE],
    ).rows
    yield _server(version if "MariaDB" in version else f"MySQL {version}", read_only in (1, "ON"))
    if engine != "InnoDB":
        text = f"A crash can damage the table. Run: ALTER TABLE {TABLE} ENGINE = InnoDB"
        yield Finding(Level.FAILED, "crash", text)
    else:
        yield _durability(flush in (1, 3), "innodb_flush_log_at_trx_commit = 1")


def _server(version: str, read_only: bool) -> Finding:
    if read_only:
        return Finding(Level.FAILED, "server", f"{version} is read-only. Locks need the primary.")
    return Finding(Level.OK, "server", f"{version}.")


def _durability(is_durable: bool, setting: str) -> Finding:
    if is_durable:
        return Finding(Level.OK, "crash", "A grant is on disk before its work begins.")
    text = f"A crash can undo a grant, and give the lock a second holder. Set {setting}."
    return Finding(Level.WARNING, "crash", text)
