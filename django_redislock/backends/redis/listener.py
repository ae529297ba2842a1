"""The thread that keeps one process subscribed on one server."""

from __future__ import annotations

import collections
import logging
import math
import random
from collections.abc import Callable

from ...contract.messages import TIMEOUT
from ...exceptions import LockUnavailable
from ...redis_client.errors import Refused
from ...redis_client.server import Server
from ...redis_client.subscriber import Subscriber
from ...utils.backoff import backoff
from ...utils.clock import monotonic
from ...utils.coroutines import run_blocking
from ...utils.threads import Daemon, ThreadAlarm
from .link import Link
from .stacks import STACK_REQUEST, answer_stack_request

logger = logging.getLogger("django_redislock")

LONGEST_PAUSE = 1.0  # with a connection's set-up, well within a new server's grace
LOOK_EVERY = 0.25
_PAUSE_WHEN_REFUSED = 30.0
_LONGEST_REJOIN = 0.1  # so that a Cluster node that hangs stops no lock on the others


class Listener:
    def __init__(self, server: Server, link: Link, on_failure: Callable[[], None]) -> None:
        self.link = link
        self._server = server
        self._on_failure = on_failure
        self._subscriber: Subscriber | None = None
        self._refuses_changes: str | None = None  # the run_id of a server that does
        self._alarm = ThreadAlarm()
        # Callers that wait until a roll call would count this process. Those that come through
        # `rejoin` share one deadline, so that a server that hangs is waited for only once.
        self._callers: collections.deque[ThreadAlarm] = collections.deque()
        self._rejoin_by = math.inf
        self.thread = Daemon("listener", self._run)

    def catch_up(self) -> None:
        """Wait for the subscription, or for an attempt to fail. A roll call must count a holder."""
        link = self.link
        self.thread.start()
        if link.refused or self._server.closed:
            return
        caller = self._join_soon()
        if not link.is_counted():
            caller.wait(TIMEOUT)
        link.require_presence()

    def rejoin(self) -> Callable[[], object]:
        """Start to subscribe again. Returns a function that waits briefly, and never fails."""
        give_up_at = self._rejoin_by = min(self._rejoin_by, monotonic() + _LONGEST_REJOIN)
        joined = self._join_soon()
        return lambda: joined.wait(give_up_at - monotonic())

    def hang_up(self) -> None:
        self.link.unsubscribed()
        if subscriber := self._subscriber:
            subscriber.close()

    def _join_soon(self) -> ThreadAlarm:
        """The alarm rings once a roll call would count this process, or an attempt has failed."""
        self.link.presence.used_at = monotonic()
        self._callers.append(caller := ThreadAlarm())
        self._alarm.ring()
        return caller

    def _wake_callers(self) -> None:
        while self._callers:
            self._callers.popleft().ring()
        self._rejoin_by = math.inf

    def _run(self) -> None:
        failures, chance = 0, random.Random()
        while not self._server.closed:
            began = monotonic()
            try:
                self._listen()
            except Refused as error:
                self._note_refusal(error)
            except LockUnavailable as error:
                logger.debug("The subscription failed: %s", error)
            except Exception:
                if not self._server.closed:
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
        link, connection = self.link, self._server.connect()
        try:
            run_blocking(link.greet(connection))
            assert connection.identity
            link.presence.is_fixed = connection.identity.run_id == self._refuses_changes
            channels = run_blocking(link.first_channels(connection))
            self._subscriber = subscriber = Subscriber(connection, *channels)
        except BaseException:
            connection.close()
            raise
        link.subscribed(connection.identity)
        while link.listening and not self._server.closed:
            if not subscriber.changing:
                link.channels_confirmed()
                if wanted := link.next_channels():
                    subscriber.change_to(wanted)
            if self._callers and link.is_counted():
                self._wake_callers()
            began = monotonic()  # before the read, which a stall of our own could outlast
            if link.presence.idle and not subscriber.changing:
                # No message comes now, and unlike a read, this sleep can be cut short.
                if not self._alarm.wait(LOOK_EVERY):
                    subscriber.read(0)
            elif (text := subscriber.read(LOOK_EVERY)) is not None:
                self._hear(text)
            elif subscriber.changing and link.presence.is_overdue(began):
                return

    def _hear(self, text: bytes) -> None:
        link = self.link
        if text.startswith(STACK_REQUEST):
            answer_stack_request(self._server, link.channels, link.observer.runner_of, text)
        else:
            link.hear(text)
