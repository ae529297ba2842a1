"""The locks of a SQLite project, in a file of their own.

In the project's file, a caller's open transaction would keep every lock from being renewed.

SQLite keeps its latest writes in a log beside the file, and the last connection to close folds that
log in and deletes it. It finds the others by their POSIX locks, and a process drops those whenever
any of its code closes the file, as a job that archives the project's folder does. So we trust no
lock to keep the log there: we leave it in place when we close, and check around each job that the
files which we have open are still the ones that other processes use.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sqlite3
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from ...contract.messages import TIMEOUT, NoReply, TimedOut
from ...exceptions import LockUnavailable
from ...utils.clock import monotonic
from ...utils.threads import Mutex, register_at_fork
from .sql import EVENTS, TABLE, TALLIES, WAITERS, Access, Conflict, Result

T = TypeVar("T")

MEMORY = ":memory:"

_PAUSE_WHILE_LOCKED = 0.001
_IN_USE_BYTE = 128  # of the log's index. Each process that uses it has a shared lock there.
# With WAL, readers block nobody. NORMAL may lose the last commits in a power cut, which their
# holders, being on this host, don't survive either.
SET_UP = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS {TABLE} (
        id TEXT PRIMARY KEY, name TEXT, version INTEGER,
        tickets TEXT, fence INTEGER, expires INTEGER, holder TEXT
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS {WAITERS} (
        id TEXT PRIMARY KEY, line INTEGER, since INTEGER, expires INTEGER, ticket TEXT
    );
    CREATE INDEX IF NOT EXISTS redislock_line ON {WAITERS} (line, since);
    CREATE TABLE IF NOT EXISTS {EVENTS} (id TEXT PRIMARY KEY, event TEXT);
    CREATE TABLE IF NOT EXISTS {TALLIES} (
        id TEXT PRIMARY KEY, hour INTEGER, lock_key TEXT,
        waited INTEGER, turned_away INTEGER, total_wait REAL, longest_wait REAL
    );
"""

# SQLite tracks a file's locks once for the whole process. A child that inherits an open
# connection believes that it has its parent's, and then two processes write at once.
_open_files: set[File] = set()
_mutex = Mutex(threading.RLock())  # reentrant, for finalizers


def _close_files_and_keep_mutex() -> None:
    if not _mutex.lock.acquire(timeout=TIMEOUT):
        raise LockUnavailable("This process was forked while a thread was using SQLite's locks.")
    for file in list(_open_files):
        file.close()


def _release_mutex() -> None:
    with contextlib.suppress(RuntimeError):  # a server in C may run only the hook for the child
        _mutex.lock.release()


register_at_fork(
    before=_close_files_and_keep_mutex,
    after_in_parent=_release_mutex,
    after_in_child=_release_mutex,
)


def path_beside(database: str) -> str:
    """Of the file for the locks of a database with that NAME, which may be a URI."""
    if database.startswith("file:"):
        database = unquote(urlsplit(database).path)
    return f"{os.path.realpath(database)}.locks"


class File:
    def __init__(self, path: str) -> None:
        self.path = path
        self.title = f"The lock file {path!r}"
        self._pid = os.getpid()
        self._connection: sqlite3.Connection | None = None
        self._inodes: list[int] = []  # of the file, its log and the log's index, as we opened them
        self._replacements = 0
        self._claim = contextlib.ExitStack()  # on the log's index
        # Callers take turns, or a crowd of threads would spend its time on writes that fail.
        self._turn = Mutex(threading.RLock())
        if any(file._pid != self._pid for file in list(_open_files)):  # uWSGI runs no fork hooks
            _close_files_and_keep_mutex()
            _release_mutex()

    def run(self, job: Callable[[Access], T], timeout: float, urgent: bool = False) -> T:
        access = Access(functools.partial(self._execute, monotonic() + timeout))
        with contextlib.nullcontext() if urgent else self._turn:
            self._close_if_replaced()
            replacements = self._replacements
            result = job(access)
            self._close_if_replaced()
        if self._replacements != replacements:
            raise NoReply(f"{self.title} was deleted or replaced in the middle of a request.")
        return result

    def _close_if_replaced(self) -> None:
        with _mutex:
            if self._connection and self.path != MEMORY and self._find_inodes() != self._inodes:
                self._replacements += 1
                self.close()

    def _execute(self, deadline: float, sql: str, values: Sequence[object]) -> Result:
        while monotonic() < deadline:
            try:
                with _mutex:
                    connection = self._connection or self._open()
                    cursor = connection.execute(sql.replace("%s", "?"), values)
                    return Result(cursor.fetchall(), cursor.rowcount)
            except sqlite3.IntegrityError as error:
                raise Conflict(f"{self.title} has a conflict: {error}.") from error
            except sqlite3.Error as error:
                if not str(error).endswith("is locked"):
                    self.close()  # the files may be mended by the next time
                    raise LockUnavailable(f"{self.title} can't be used: {error}.") from error
            time.sleep(_PAUSE_WHILE_LOCKED)  # SQLite's own wait would block other threads too
        raise TimedOut(f"{self.title} stayed locked or busy. Is a process frozen in a write?")

    def _open(self) -> sqlite3.Connection:
        is_new = not os.path.exists(self.path)
        connection = sqlite3.connect(
            self.path, timeout=0, isolation_level=None, check_same_thread=False
        )
        try:
            if is_new and self.path != MEMORY:
                self._copy_permissions()
            connection.executescript(SET_UP)
            self._inodes = self._find_inodes()
            self._claim_index()
        except BaseException:
            connection.close()
            raise
        if self.path != MEMORY:
            _open_files.add(self)
        self._connection = connection
        return connection

    def _claim_index(self) -> None:
        """A process that thinks it is the first empties the index, which others have in memory.

        Linux has a kind of lock that no other descriptor's `close()` drops, so we add one.
        """
        if sys.platform == "linux" and self.path != MEMORY:
            import fcntl

            with contextlib.suppress(OSError):
                index = self._claim.enter_context(open(f"{self.path}-shm", "rb"))  # noqa: SIM115
                flock = struct.pack("hhqqi0q", fcntl.F_RDLCK, os.SEEK_SET, _IN_USE_BYTE, 1, 0)
                fcntl.fcntl(index, fcntl.F_OFD_SETLK, flock)

    def _copy_permissions(self) -> None:
        """Whoever may write the project's database may lock, also after root has come first."""
        database = self.path.removesuffix(".locks")
        with contextlib.suppress(OSError, AttributeError):  # Windows has no chown
            shutil.copymode(database, self.path)
            os.chown(self.path, os.stat(database).st_uid, os.stat(database).st_gid)

    def _find_inodes(self) -> list[int]:
        return [_inode_of(self.path + suffix) for suffix in ("", "-wal", "-shm")]

    def close(self) -> None:
        """The next statement opens it again."""
        with _mutex:
            if connection := self._connection:
                self._connection = None
                with self._log_left_alone():
                    connection.close()
                self._claim.close()
            _open_files.discard(self)

    @contextlib.contextmanager
    def _log_left_alone(self) -> Iterator[None]:
        """A reader that closes last can't write, so it neither folds the log in nor deletes it."""
        with contextlib.ExitStack() as stack:
            if self.path != MEMORY and _inode_of(self.path) == self._inodes[0]:
                with contextlib.suppress(sqlite3.Error):
                    uri = f"{Path(self.path).as_uri()}?mode=ro"
                    reader = sqlite3.connect(uri, uri=True, timeout=0)
                    stack.callback(reader.close)
                    reader.execute("PRAGMA schema_version").fetchall()
            yield


def _inode_of(path: str) -> int:
    try:
        return os.stat(path).st_ino
    except OSError:
        return 0
