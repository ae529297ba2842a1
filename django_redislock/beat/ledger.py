"""One beat's copy of its app's records, kept in step with Redis and the other beats.

Redis decides who sends a tick, but it can forget at any moment. So the script that
changes a record also announces it, and subscriptions outlive a flush: when the hash is
gone, each beat reads its subscription to the end, and then knows of every claim, even
of one whose beat has died. A beat whose subscription had a gap may have missed a claim. It
claims nothing until a beat without a gap has marked the hash as complete, or until a grace
period has given the other beats time to write their records back.

The scheduler's thread and a watcher of our own share a ledger. Each takes its mutex for any
change, and for any request to Redis.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import secrets
import socket
import threading
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from ..exceptions import LockUnavailable
from ..redis_client.server import Server
from ..utils.clock import monotonic
from ..utils.threads import Daemon
from .records import Record, field_of, parse_lines
from .store import CLAIM, EXCHANGE, POLL, Announcements, Store

logger = logging.getLogger("django_redislock")

POLL_EVERY = 0.4
GRACE = 2.0  # for the other beats to reconnect and write back what they know
EXCHANGE_EVERY = 60.0
KEEP_FOR = 600  # a record that no beat wants is dropped after this many seconds
_CLAIM_TRIES = 20  # a claim is tried again only if Redis has lost its data meanwhile


class Ledger:
    def __init__(self, app: str, using: str) -> None:
        self._app = app
        self._store = Store(using)
        self.id = secrets.token_hex(8)
        self._mutex = threading.Lock()
        self._closed = threading.Event()
        self._watcher = Daemon("beat", self._watch)
        self._announcements = Announcements()
        self._records: dict[str, Record] = {}
        self._wanted: Collection[str] = ()
        self._epoch = b""
        self._exchange_at = -math.inf
        self._sure_from = math.inf
        self._server_time = 0  # in microseconds, at the last poll

    @property
    def sure(self) -> bool:
        """Whether this beat knows of every claim, or has waited out the grace period."""
        return monotonic() >= self._sure_from

    def get(self, name: str) -> Record | None:
        return self._records.get(name)

    def records(self) -> dict[str, Record]:
        return self._records.copy()

    def update(self, wanted: Collection[str]) -> int:
        """Catch up, and keep these entries' records from now on. Returns the server's time."""
        with self._mutex:
            self._wanted = wanted
            self._watcher.start()
            self._catch_up()
            return self._server_time

    def merge(self, records: Mapping[str, Record]) -> None:
        """Store the records that outrank the known ones. If Redis is down, it gets them later."""
        with self._mutex:
            known = self._records
            newer = {
                name: record
                for name, record in records.items()
                if name not in known or record.rank > known[name].rank
            }
            if newer:
                self._put(newer)
                self._catch_up()

    def claim(self, name: str, seen: Record, tick: Record) -> Record | None:
        """Take the tick that follows `seen`. None if that is no longer the latest record."""
        with self._mutex:
            claim = replace(
                tick,
                sent_by=f"{socket.gethostname()} (pid {os.getpid()})",
                claimant=self.id,
                keep_until=self._keep_until(),
            )
            for _ in range(_CLAIM_TRIES):
                if not self.sure or self._records.get(name) != seen:
                    break
                line = self._compare_and_set(name, seen, claim, replicated=True)
                if not line:
                    self._catch_up()
                    continue
                [(_, _, stored)] = parse_lines([line])
                if stored == claim:
                    self._records[name] = claim
                    return claim
                self._learn([line])
            return None

    def amend(self, name: str, seen: Record, record: Record) -> None:
        """Like `merge`, at a cost that doesn't grow with the number of entries."""
        with self._mutex, contextlib.suppress(LockUnavailable):
            if self._records.get(name) == seen:
                self._records[name] = record
                if line := self._compare_and_set(name, seen, record):
                    self._learn([line])

    def give_back(self, name: str, claim: Record, seen: Record) -> None:
        """Undo a claim whose tick was not sent, so that any beat can claim it again."""
        with contextlib.suppress(LockUnavailable):
            self.merge({name: claim.undone(seen)})

    def close(self) -> None:
        """Takes no mutex, because Celery calls this from a signal handler."""
        self._closed.set()

    def _watch(self) -> None:
        """Restore the records promptly, even while the scheduler sleeps or waits for a broker."""
        while not self._closed.wait(POLL_EVERY):
            try:
                with self._mutex:
                    self._catch_up()
            except LockUnavailable as error:  # the scheduler reports it
                logger.debug("Beat could not poll its state: %s", error)
            except Exception:
                logger.exception("Beat could not poll its state.")
        with self._mutex:
            self._announcements.close()

    def _compare_and_set(
        self, name: str, seen: Record, record: Record, replicated: bool = False
    ) -> bytes:
        """Returns the line that Redis has now, which is empty if it has lost its data."""

        def request(server: Server) -> bytes:
            channel = self._store.channel(server, self._app)
            args = (channel, self._epoch, field_of(self._app, name), b"%d" % seen.rank)
            reply: bytes = self._store.run(
                server, CLAIM, *args, record.encode(), replicated=replicated
            )
            return reply

        line = b""
        try:
            line = self._store.request(request)
        finally:
            if not line:
                self._exchange_at = -math.inf  # the next poll finds out what Redis has
        return line

    def _catch_up(self) -> None:
        self._store.request(self._poll)

    def _poll(self, server: Server) -> None:
        self._learn(self._announcements.read())
        self._server_time, epoch = self._store.run(server, POLL)
        if self._announcements.start(server, self._store.channel(server, self._app)):
            self._start_grace()
            self._exchange_at = -math.inf
        may_have_missed_news = epoch != self._epoch or not self._announcements.open
        if may_have_missed_news or monotonic() >= self._exchange_at:
            self._exchange(server)

    def _exchange(self, server: Server) -> None:
        self._renew_wanted()
        barrier = secrets.token_hex(8).encode()
        args = [self._store.channel(server, self._app), barrier, field_of(self._app)]
        args.append(self._epoch if self.sure else b"")
        for name, record in self._records.items():
            args += field_of(self._app, name), record.encode()
        epoch, complete, announced, lines = self._store.run(server, EXCHANGE, *args)
        self._exchange_at = monotonic() + EXCHANGE_EVERY if complete and announced else -math.inf
        self._learn(lines)
        if announced:
            self._learn(self._announcements.read(until=barrier))
        has_heard_everything = announced and self._announcements.open
        if epoch != self._epoch and not has_heard_everything:
            self._start_grace()
        if complete:
            self._sure_from = -math.inf
        self._epoch = epoch

    def _start_grace(self) -> None:
        self._sure_from = monotonic() + GRACE

    def _renew_wanted(self) -> None:
        keep_until = self._keep_until()
        self._records = {
            name: replace(record, keep_until=keep_until) if name in self._wanted else record
            for name, record in self._records.items()
            if name in self._wanted or record.keep_until >= keep_until - KEEP_FOR
        }

    def _keep_until(self) -> int:
        return self._server_time // 1_000_000 + KEEP_FOR

    def _learn(self, lines: Iterable[bytes]) -> None:
        for _, name, record in parse_lines(lines):
            known = self._records.get(name)
            if known and record.rank > known.rank and record.claimant == self.id:
                # This beat's own claim, whose reply was lost, so its tick was never sent.
                self._put({name: record.undone(known)})
            elif not known or record.rank >= known.rank:
                self._records[name] = record

    def _put(self, records: Mapping[str, Record]) -> None:
        self._records.update(records)
        self._exchange_at = -math.inf
