"""Virtual time, and processes whose threads are coroutines."""

import heapq
import itertools
import math
import types


class Clockwork:
    def __init__(self):
        self.now = 0.0
        self.after_each_step = lambda: None
        self._events = []
        self._order = itertools.count()

    def later(self, seconds, function, *args):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), function, args))

    def run(self, seconds, until=lambda: False):
        """Returns whether `until` came true in that time."""
        end, events = self.now + seconds, self._events
        while events and events[0][0] <= end:
            if until():
                return True
            self.now, _, function, args = heapq.heappop(events)
            function(*args)
        self.now = end
        return until()


class Promise:
    """What a thread waits for. The first result counts."""

    __slots__ = ("result", "settled", "thread")

    def __init__(self):
        self.settled, self.thread, self.result = False, None, None

    def settle(self, result=None):
        if not self.settled:
            self.settled, self.result = True, result
            if thread := self.thread:
                thread.process.clockwork.later(thread.process.switch_time(), thread.step)

    @types.coroutine
    def wait(self):
        if not self.settled:
            yield self
        return self.result


class Cancelled(BaseException):
    pass


class Thread:
    def __init__(self, process, coroutine):
        self.process, self._coroutine = process, coroutine
        self._promise, self._cancelled = None, False
        process.threads[self] = None
        process.clockwork.later(process.switch_time(), self.step)

    def close(self):
        self._coroutine.close()

    def cancel(self):
        """As asyncio cancels a task, wherever it waits."""
        if self._promise and not self._promise.settled:
            self._cancelled = True
            self._promise.settle()

    def step(self):
        process = self.process
        if self not in process.threads:
            return
        if (pause := process.stalled_until - process.clockwork.now) > 0:
            # Threads wake in any order.
            return process.clockwork.later(pause + process.chance.random() * 0.002, self.step)
        try:
            cancelled, self._cancelled = self._cancelled, False
            resume = self._coroutine.throw if cancelled else self._coroutine.send
            self._promise = resume(Cancelled() if cancelled else None)
            self._promise.thread = self
        except StopIteration:
            del process.threads[self]
        process.clockwork.after_each_step()


class Alarm:
    def __init__(self, process):
        self._process, self._promise = process, Promise()

    def ring(self):
        self._promise.settle()

    async def wait(self, seconds):
        if not self._promise.settled and seconds < math.inf:
            self._process.timeout(self._promise, seconds)
        await self._promise.wait()
        self._promise = Promise()


class Process:
    """It is both the core's `Port` and its `Driver`."""

    longest_sleep = 0.2

    def __init__(self, clockwork, chance, name):
        self.clockwork, self.chance, self.name = clockwork, chance, name
        self.threads = {}
        self.stalled_until = 0.0
        self.alive = True
        self._rate = 1 + chance.uniform(-0.002, 0.002)
        self._offset = chance.uniform(10, 1000)

    def clock(self):
        return self._offset + self.clockwork.now * self._rate

    def switch_time(self):
        return self.chance.random() * 0.0001

    def timeout(self, promise, seconds, result=None):
        self.clockwork.later(max(seconds, 0) / self._rate + 1e-6, promise.settle, result)

    async def sleep(self, seconds):
        self.timeout(promise := Promise(), seconds)
        await promise.wait()

    def start(self, coroutine):
        return Thread(self, coroutine)

    def kill(self):
        """Its threads never run again, not even to clean up."""
        self.alive, self._remains, self.threads = False, self.threads, {}

    def bury(self):
        """Once the run is over."""
        for thread in self._remains:
            thread.close()

    def alarm(self):
        return Alarm(self)

    def once(self, run):
        self.start(run())
        return lambda: None

    def spawn(self, job):
        self.start(job(self))

    def exchange(self, backend, requests, timeout=2.0):
        return backend.exchange(requests, timeout)

    async def call(self, function, *args):
        return function(*args)
