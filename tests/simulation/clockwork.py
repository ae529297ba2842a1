"""Virtual time, and processes whose threads are coroutines."""

import itertools
import math
import types
from heapq import heappop, heappush


class Clockwork:
    def __init__(self):
        self.now = 0.0
        self.after_each_step = None
        self._events = []
        self._order = itertools.count()

    def at(self, time, function, *args):
        heappush(self._events, (time, next(self._order), function, args))

    def later(self, seconds, function, *args):
        heappush(self._events, (self.now + seconds, next(self._order), function, args))

    def run(self, seconds, until=None):
        """Returns whether `until` came true in that time."""
        end, events = self.now + seconds, self._events
        while events and events[0][0] <= end:
            if until and until():
                return True
            self.now, _, function, args = heappop(events)
            function(*args)
        self.now = end
        return bool(until and until())


class Promise:
    """What a thread waits for. The first result counts."""

    __slots__ = ("deadline", "result", "settled", "thread")

    def __init__(self):
        self.settled, self.thread, self.result = False, None, None

    def settle(self, result=None):
        """Its thread wakes a moment later, so others may come first."""
        if not self.settled:
            self.settled, self.result = True, result
            if thread := self.thread:
                thread.step_soon()

    def settle_and_wake(self, result=None):
        """For an event whose own time is left to chance. Never call it from a thread."""
        if not self.settled:
            self.settled, self.result = True, result
            if thread := self.thread:
                thread.step()

    @types.coroutine
    def wait(self, deadline=math.inf):
        """The result, or None at the deadline."""
        if not self.settled:
            self.deadline = deadline
            yield self
        return self.result


class Cancelled(BaseException):
    pass


class Thread:
    def __init__(self, process, coroutine):
        self._process, self._clockwork, self._coroutine = process, process.clockwork, coroutine
        self._promise, self._cancelled = None, False
        self._timer_at = math.inf  # Most waits end early, so one timer serves many of them.
        process.threads[self] = None
        self.step_soon()

    def close(self):
        self._coroutine.close()

    def cancel(self):
        """As asyncio cancels a task, wherever it waits."""
        if self._promise and not self._promise.settled:
            self._cancelled = True
            self._promise.settle()

    def step_soon(self, pause=0.0, spread=0.0001):
        self._clockwork.later(pause + self._process.chance.random() * spread, self.step)

    def step(self):
        process, clockwork = self._process, self._clockwork
        if self not in process.threads:
            return
        if process.stalled_until > clockwork.now:  # its threads will wake in any order
            return self.step_soon(process.stalled_until - clockwork.now, spread=0.002)
        try:
            if self._cancelled:
                self._cancelled = False
                self._promise = promise = self._coroutine.throw(Cancelled())
            else:
                self._promise = promise = self._coroutine.send(None)
            promise.thread = self
            if promise.deadline < self._timer_at:
                self._set_timer(promise.deadline)
        except StopIteration:
            del process.threads[self]
        if clockwork.after_each_step:
            clockwork.after_each_step()

    def _set_timer(self, time):
        self._timer_at = time
        self._clockwork.at(time, self._on_timer, time)

    def _on_timer(self, time):
        if time == self._timer_at:
            self._timer_at, promise = math.inf, self._promise
            if promise.deadline <= time:
                promise.settle_and_wake()
            elif not promise.settled and promise.deadline < math.inf:
                self._set_timer(promise.deadline)


class Alarm:
    def __init__(self, process):
        self._process, self._promise = process, Promise()

    def ring(self):
        self._promise.settle(True)

    async def wait(self, seconds):
        """Returns whether it was rung."""
        rung = await self._promise.wait(self._process.deadline(seconds))
        self._promise = Promise()
        return rung


class Process:
    """It is both the core's `Port` and its `Driver`."""

    longest_sleep = 0.2

    def __init__(self, clockwork, chance, name):
        self.clockwork, self.chance, self.name = clockwork, chance, name
        self.threads = {}
        self.stalled_until = 0.0
        self.alive = True
        self._ids = itertools.count(1)
        self._rate = 1 + chance.uniform(-0.002, 0.002)
        self._offset = chance.uniform(10, 1000)

    def clock(self):
        return self._offset + self.clockwork.now * self._rate

    def deadline(self, seconds):
        """When a timeout that starts now ends, which is always a little late."""
        late = 1e-6 + self.chance.random() * 0.0001
        return self.clockwork.now + (seconds / self._rate if seconds > 0 else 0) + late

    def sleep(self, seconds):
        return Promise().wait(self.deadline(seconds))

    def start(self, coroutine):
        return Thread(self, coroutine)

    def kill(self):
        """Its threads never run again, not even to clean up."""
        self.alive, self._remains, self.threads = False, self.threads, {}

    def close_threads(self):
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

    def draw_id(self):
        return f"{self.name}.{next(self._ids)}"

    def exchange(self, backend, requests, timeout=2.0):
        return backend.exchange(requests, timeout)

    async def call(self, function, *args):
        return function(*args)
