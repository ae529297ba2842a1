"""A stand-in for the package's `Listener` and `Subscriber`, which block and so can't run here.

It follows their loops step by step. What to subscribe to, and when, is left to the real `Link`.
"""

from django_redislock.backends.redis.listener import LONGEST_PAUSE, LOOK_EVERY
from django_redislock.contract.messages import TIMEOUT
from django_redislock.exceptions import LockUnavailable
from django_redislock.redis_client.subscriber import PING_AFTER
from django_redislock.utils.backoff import backoff

from .clockwork import Promise

CONFIRMED, PONG = object(), object()  # replies that come among a subscription's messages


class Listener:
    def __init__(self, host):
        self._host, self._process, self._link = host, host.process, host.link
        self._alarm, self._started = host.process.alarm(), False
        self._callers = []  # who wait for the subscription
        self._connection, self._changing = None, 0

    def start(self):
        if not self._started:
            self._started = True
            self._process.start(self._run())

    def join(self):
        self._link.presence.used_at = self._process.clock()
        self._change_channels(self._link.join)

    def leave(self):
        self._change_channels(self._link.leave)

    def _change_channels(self, decide):
        if self._link.has_listener and (channels := decide()):
            self._connection.post([(b"SUBSCRIBE", *channels)], answer=CONFIRMED)
            self._changing += 1

    async def catch_up(self):
        link = self._link
        if link.refused:
            return
        self.join()
        self._callers.append(caller := self._process.alarm())
        self._alarm.ring()
        if not link.needs_no_wait():
            await caller.wait(TIMEOUT)
        link.require_presence()

    def _wake_callers(self):
        while self._callers:
            self._callers.pop(0).ring()

    async def _run(self):
        failures, link = 0, self._link
        while b"SUBSCRIBE" not in self._host.world.refused:
            connection, failures = None, failures + 1
            try:
                connection = await self._host.open(TIMEOUT)
                await link.greet_listener(connection)
                self._host.note_server(connection)
                channels = link.presence.join(self._process.clock())
                await connection.call([(b"SUBSCRIBE", *channels)], TIMEOUT)
                failures, self._connection, self._changing = 0, connection, 0
                link.subscribed(connection.identity)
                await self._listen(connection)
            except LockUnavailable:
                pass
            link.unsubscribed()
            if connection:
                connection.close()
            if failures:
                self._wake_callers()
                await self._alarm.wait(backoff(failures, LONGEST_PAUSE, self._host.chance))
        while True:  # a change of server makes the link forget the refusal
            link.refused = True
            self._wake_callers()
            await self._alarm.wait(3600)

    async def _listen(self, connection):
        link, clock = self._link, self._process.clock
        heard_at, pinged_at = clock(), None
        while link.has_listener and (connection.open_here or connection.inbox):
            if not self._changing:
                link.channels_confirmed()
                self._change_channels(link.keep_up)
            if self._callers and link.needs_no_wait():
                self._wake_callers()
            began = clock()
            if not connection.inbox:
                connection.waiting = Promise()
                await connection.waiting.wait(self._process.deadline(LOOK_EVERY))
            if connection.inbox:
                text, heard_at, pinged_at = connection.inbox.popleft(), clock(), None
                if text is CONFIRMED:
                    self._changing -= 1
                elif text is not PONG:
                    link.hear(text)
                    self._host.world.safety.saw_delivery(text)
            elif self._changing and link.presence.is_overdue(began):
                return
            elif pinged_at is None and clock() > heard_at + PING_AFTER:
                connection.post([(b"PING",)], answer=PONG)
                pinged_at = clock()
            elif pinged_at is not None and began > pinged_at + TIMEOUT:
                return
