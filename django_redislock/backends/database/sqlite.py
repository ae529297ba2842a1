"""The locks of a SQLite project, in a file of their own.

In the project's file, a caller's open transaction would keep every lock from being renewed.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from ...contract.messages import TIMEOUT, TimedOut
from ...exceptions import LockUnavailable
from ...utils.clock import monotonic
from ...utils.threads import Mutex, register_at_fork
from .table import EVENTS, TABLE, TALLIES, Conflict, Execute, Result

T = TypeVar("T")

MEMORY = ":memory:"

_PAUSE_WHILE_LOCKED = 0.001
# With WAL, readers block nobody. NORMAL may lose the last commits in a power cut, which their
# holders, being on this host, don't survive either.
_SET_UP = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS {TABLE} (
        id TEXT PRIMARY KEY, name TEXT, version INTEGER,
        tickets TEXT, fence INTEGER, expires INTEGER, holder TEXT
    ) WITHOUT ROWID;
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
        self._inode = 0
        # Callers take turns, or a crowd of threads would spend its time on writes that fail.
        self._turn = Mutex(threading.RLock())
        if any(file._pid != self._pid for file in list(_open_files)):  # uWSGI runs no fork hooks
            _close_files_and_keep_mutex()
            _release_mutex()

    def run(self, job: Callable[[Execute], T], timeout: float, urgent: bool = False) -> T:
        if self._connection and self._find_inode() != self._inode:
            self.close()  # the file was deleted, and other processes use a new one
        execute = functools.partial(self._execute, monotonic() + timeout)
        if urgent:
            return job(execute)
        with self._turn:
            return job(execute)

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
                    raise LockUnavailable(f"{self.title} can't be used: {error}.") from error
            time.sleep(_PAUSE_WHILE_LOCKED)  # SQLite's own wait would block other threads too
        raise TimedOut(f"{self.title} stayed locked or busy. Is a process frozen in a write?")

    def _open(self) -> sqlite3.Connection:
        is_new = not self._find_inode()
        connection = sqlite3.connect(
            self.path, timeout=0, isolation_level=None, check_same_thread=False
        )
        try:
            if is_new and self.path != MEMORY:
                self._copy_permissions()
            self._inode = self._find_inode()
            connection.executescript(_SET_UP)
        except BaseException:
            connection.close()
            raise
        if self.path != MEMORY:
            _open_files.add(self)
        self._connection = connection
        return connection

    def _copy_permissions(self) -> None:
        """Whoever may write the project's database may lock, also after root has come first."""
        database = self.path.removesuffix(".locks")
        with contextlib.suppress(OSError, AttributeError):  # Windows has no chown
            shutil.copymode(database, self.path)
            os.chown(self.path, os.stat(database).st_uid, os.stat(database).st_gid)

    def _find_inode(self) -> int:
        try:
            return os.stat(self.path).st_ino
        except OSError:
            return 0

    def close(self) -> None:
        """The next statement opens it again."""
        with _mutex:
            if connection := self._connection:
                self._connection = None
                connection.close()
            _open_files.discard(self)
