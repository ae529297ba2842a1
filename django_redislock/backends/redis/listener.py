"""The thread that keeps one process subscribed on one server."""

from __future__ import annotations

import logging
import random
import threading
from collections.abc import Callable

from ...exceptions import LockUnavailable
from ...utils.backoff import backoff
from ...utils.clock import monotonic
from ...utils.coroutines import run_blocking
from ...utils.threads import Daemon, ThreadAlarm
from ..messages import TIMEOUT
from .link import Link
from .servers.errors import Refused
from .servers.server import Server
from .servers.subscriber import Subscriber

logger = logging.getLogger("django_redislock")

LONGEST_PAUSE = 1.0  # with a connection's set-up, well within a new server's grace
_PAUSE_WHEN_REFUSED = 30.0
_LOOK_EVERY = 0.25


class Listener:
    def __init__(self, server: Server, link: Link, on_failure: Callable[[], None]) -> None:
        self._server = server
        self.link = link
        self._on_failure = on_failure
        self._subscriber: Subscriber | None = None
        self._alarm = ThreadAlarm()
        self._settled = threading.Event()  # no attempt is under way
        self.thread = Daemon("listener", self._run)

    def catch_up(self) -> None:
        """The server answers, and a holder that doesn't listen would miss a roll call."""
        self.thread.start()
        if not (self.link.refused or self._server.closed):
            self._settled.clear()
            self._alarm.ring()
            if not self.link.subscription:
                self._settled.wait(TIMEOUT)

    def hang_up(self) -> None:
        self.link.unsubscribed()
        if subscriber := self._subscriber:
            subscriber.close()

    def _run(self) -> None:
        failures, chance = 0, random.Random()
        while not self._server.closed:
            began = monotonic()
            try:
                self._listen()
            except Refused as error:
                logger.info("Locks will poll: %s", error)
                self.link.refused = True
            except LockUnavailable as error:
                logger.debug("The subscription failed: %s", error)
            except Exception:
                if not self._server.closed:
                    logger.exception("The subscription failed.")
            # One that breaks as soon as it is made must not be made again in a busy loop.
            lasted = self._subscriber and monotonic() > began + _LOOK_EVERY
            failures = 0 if lasted else failures + 1
            self.hang_up()
            self._subscriber = None
            if failures:
                self._settled.set()
                self._on_failure()
                pause = backoff(failures, LONGEST_PAUSE, chance)
                self._alarm.wait(_PAUSE_WHEN_REFUSED if self.link.refused else pause)
        self._settled.set()

    def _listen(self) -> None:
        link, connection = self.link, self._server.connect()
        try:
            run_blocking(link.greet(connection))
            self._subscriber = subscriber = Subscriber(connection, *link.channel_names)
        except BaseException:
            connection.close()
            raise
        subscription = link.subscribed(connection.identity)
        self._settled.set()
        while subscription.open and not self._server.closed:
            if (text := subscriber.read(_LOOK_EVERY)) is not None:
                link.hear(subscription, text)
