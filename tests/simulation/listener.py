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

    async def catch_up(self):
        if not self._started:
            self._started = True
            self._process.start(self._run())
        link = self._link
        if link.refused:
            return
        link.presence.used_at = self._process.clock()
        self._callers.append(caller := self._process.alarm())
        self._alarm.ring()
        if not link.is_counted():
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
                connection = await self._host.connect(TIMEOUT)
                channels = await link.first_channels(connection)
                await connection.call([(b"SUBSCRIBE", *channels)], TIMEOUT)
                failures = 0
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
        heard_at, pinged_at, changing = clock(), None, False
        while link.listening and (connection.open_here or connection.inbox):
            if not changing:
                link.channels_confirmed()
                if wanted := link.next_channels():
                    connection.post([(b"SUBSCRIBE", *wanted)], answer=CONFIRMED)
                    changing = True
            if self._callers and link.is_counted():
                self._wake_callers()
            began = clock()
            if link.presence.idle and not changing:
                if await self._alarm.wait(LOOK_EVERY):
                    continue
            elif not connection.inbox:
                connection.waiting = Promise()
                await connection.waiting.wait(self._process.deadline(LOOK_EVERY))
            if connection.inbox:
                text, heard_at, pinged_at = connection.inbox.popleft(), clock(), None
                if text is CONFIRMED:
                    changing = False
                elif text is not PONG:
                    link.hear(text)
                    self._host.world.safety.saw_delivery(text)
            elif changing and link.presence.is_overdue(began):
                return
            elif pinged_at is None and clock() > heard_at + PING_AFTER:
                connection.post([(b"PING",)], answer=PONG)
                pinged_at = clock()
            elif pinged_at is not None and began > pinged_at + TIMEOUT:
                return
