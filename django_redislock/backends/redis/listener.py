"""The thread that keeps one process subscribed on one server.

That thread connects, reads all that the server sends, and makes the changes of channels that come
with time. A caller sends its own join or leave on the same connection. So its ask can follow the
join at once, and its leave has gone out even if the process is frozen next.
"""

from __future__ import annotations

import collections
import logging
import random
import threading
from collections.abc import Callable

from ...contract.messages import TIMEOUT
from ...exceptions import LockUnavailable
from ...redis_client.errors import Refused
from ...redis_client.server import Server
from ...redis_client.subscriber import Subscriber
from ...utils.backoff import backoff
from ...utils.clock import monotonic
from ...utils.coroutines import run_blocking
from ...utils.threads import Daemon, Mutex, ThreadAlarm
from .link import Link
from .presence import Channels
from .stacks import STACK_REQUEST, answer_stack_request

logger = logging.getLogger("django_redislock")

LONGEST_PAUSE = 1.0  # with a connection's set-up, well within a new server's grace
LOOK_EVERY = 0.25
_PAUSE_WHEN_REFUSED = 30.0


class Listener:
    def __init__(self, server: Server, link: Link, on_failure: Callable[[], None]) -> None:
        self.link = link
        self.server = server
        self._on_failure = on_failure
        self._subscriber: Subscriber | None = None
        self._refuses_changes: str | None = None  # the run_id of a server that does
        self._alarm = ThreadAlarm()  # cuts the pause after a failure short
        self._callers: collections.deque[ThreadAlarm] = collections.deque()  # in `catch_up`
        # Changes must reach the server in the order in which they were decided.
        self._mutex = Mutex(threading.RLock())
        self._is_changing = False
        self.thread = Daemon("listener", self._run)

    def join(self) -> None:
        """Send SUBSCRIBE if the process has left. It doesn't wait for the reply."""
        self.link.presence.used_at = monotonic()
        self._change_channels(self.link.join)

    def leave(self) -> None:
        """Send UNSUBSCRIBE if the process is idle. It doesn't wait for the reply."""
        self._change_channels(self.link.leave)

    def catch_up(self) -> None:
        """Wait for the subscription, or for an attempt to fail. A roll call must count a holder."""
        link = self.link
        if link.refused or self.server.closed:
            return
        self.join()
        caller = ThreadAlarm()
        self._callers.append(caller)
        self._alarm.ring()
        if not link.needs_no_wait():
            caller.wait(TIMEOUT)
        link.require_presence()

    def hang_up(self) -> None:
        self.link.unsubscribed()
        if subscriber := self._subscriber:
            subscriber.close()

    def _change_channels(self, decide: Callable[[], Channels | None]) -> None:
        """If it is cut short, nobody knows which channels we have, so the listener starts anew."""
        with self._mutex:
            subscriber = self._subscriber
            if not (subscriber and self.link.has_listener):
                return
            if self._is_changing:  # a finalizer or a signal's handler has come in between
                self.hang_up()
                return
            try:
                self._is_changing = True
                if channels := decide():
                    subscriber.change_to(channels)
            except BaseException as error:
                self.hang_up()
                if not isinstance(error, LockUnavailable):
                    raise
            finally:
                self._is_changing = False

    def _wake_callers(self) -> None:
        while self._callers:
            self._callers.popleft().ring()

    def _run(self) -> None:
        failures = 0
        chance = random.Random()
        while not self.server.closed:
            began = monotonic()
            try:
                self._listen()
            except Refused as error:
                self._note_refusal(error)
            except LockUnavailable as error:
                logger.debug("The subscription failed: %s", error)
            except Exception:
                if not self.server.closed:
                    logger.exception("The subscription failed.")
            # One that breaks as soon as it is made must not be made again in a busy loop.
            lasted = self._subscriber and monotonic() > began + LOOK_EVERY
            failures = 0 if lasted else failures + 1
            self.hang_up()
            self._subscriber = None
            if failures:
                self._wake_callers()
                self._on_failure()
                pause = backoff(failures, LONGEST_PAUSE, chance)
                self._alarm.wait(_PAUSE_WHEN_REFUSED if self.link.refused else pause)
        self._wake_callers()

    def _note_refusal(self, error: Refused) -> None:
        link = self.link
        if self._subscriber and self._subscriber.changing and link.identity:
            logger.info("A flush will wait for this process even while it is idle: %s", error)
            self._refuses_changes = link.identity.run_id
        else:
            logger.info("Locks will poll: %s", error)
            link.refused = True

    def _listen(self) -> None:
        link = self.link
        subscriber = self._subscribe()

        def keep_up() -> Channels | None:
            if subscriber.changing:
                return None
            link.channels_confirmed()
            return link.keep_up()

        while link.has_listener and not self.server.closed:
            self._change_channels(keep_up)
            if self._callers and link.needs_no_wait():
                self._wake_callers()
            began = monotonic()  # before the read, which a stall of our own could outlast
            text = subscriber.read(LOOK_EVERY)
            if text is not None:
                self._hear(text)
            elif subscriber.changing and link.presence.is_overdue(began):
                return

    def _subscribe(self) -> Subscriber:
        link = self.link
        connection = self.server.connect()
        try:
            run_blocking(link.greet_listener(connection))
            assert connection.identity
            link.presence.is_fixed = connection.identity.run_id == self._refuses_changes
            subscriber = Subscriber(connection, *link.presence.join(monotonic()))
        except BaseException:
            connection.close()
            raise
        with self._mutex:
            self._is_changing = False  # in case a signal's exception has left it set
            self._subscriber = subscriber
            link.subscribed(connection.identity)
        return subscriber

    def _hear(self, text: bytes) -> None:
        link = self.link
        if text.startswith(STACK_REQUEST):
            answer_stack_request(self.server, link.channels, link.observer.runner_of, text)
        else:
            link.hear(text)
