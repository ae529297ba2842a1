"""A sync and an async program that do one step at a time, inside blocks that stay open.

Each step returns its result, or raises what the step raised.
"""

import asyncio
import contextlib
import contextvars

from asgiref.sync import sync_to_async

from django_redislock import current_lease


class Program:
    def leave_all(self):
        while self._blocks:
            with contextlib.suppress(Exception):
                self.leave(RuntimeError())


class SyncProgram(Program):
    is_async = False

    def __init__(self):
        self._context = contextvars.Context()
        self._blocks = []

    def run(self, function, *args):
        """Sync code, such as the ORM's."""
        return self._context.run(function, *args)

    def call(self, owner, method, *args, **kwargs):
        """A function of ours that has an async twin."""
        return self.run(lambda: getattr(owner, method)(*args, **kwargs))

    def release_in_finally(self, lease, error):
        def fail():
            with contextlib.suppress(type(error)):
                try:
                    raise error
                finally:
                    lease.release()

        self.run(fail)

    def enter(self, manager):
        stack = contextlib.ExitStack()
        result = self.run(stack.enter_context, manager)
        self._blocks.append(stack)
        return result

    enter_sync = enter

    def leave(self, error):
        def leave():
            with self._blocks.pop():
                if error:
                    raise error

        self.run(leave)

    def start_task(self):
        """Returns what runs a function there. Here that is a copy of the context."""
        return self._context.copy().run

    def start_generator(self, lock):
        """It runs each function that it is sent, and ends at None. Returns it, and its lease."""

        @lock
        def steps():
            while function := (yield current_lease()):
                function()

        generator = steps()
        return generator, self.run(next, generator)

    def step_generator(self, generator, function):
        with contextlib.suppress(StopIteration):
            self.run(generator.send, function)

    def close_generator(self, generator):
        self.run(generator.close)

    def close(self):
        pass


class AsyncProgram(Program):
    """One task, whose event loop runs only during a step."""

    is_async = True

    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._blocks = []
        self._steps = asyncio.Queue()
        self._cancelled = False
        self._children = []
        self._task = contextvars.Context().run(self._loop.create_task, self._serve())

    async def _serve(self):
        while step := await self._despite_cancellation(self._steps.get()):
            coroutine, outcome = step
            try:
                outcome.set_result((await coroutine, None))
            except (Exception, asyncio.CancelledError) as error:
                outcome.set_result((None, error))
            del step, coroutine, outcome  # so that a lease can be dropped

    async def _despite_cancellation(self, coroutine):
        """It is only noted, for the test to pass it through the blocks one by one."""
        task = asyncio.ensure_future(coroutine)
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError:
                self._cancelled = True
        return task.result()

    def _step(self, coroutine):
        outcome = self._loop.create_future()
        self._steps.put_nowait((coroutine, outcome))
        result, error = self._loop.run_until_complete(outcome)
        if error:
            raise error
        return result

    def was_cancelled(self):
        self.run(lambda: None)  # the loop needs a few turns to deliver it
        cancelled, self._cancelled = self._cancelled, False
        return cancelled

    def run(self, function, *args):
        return self._step(self._despite_cancellation(sync_to_async(function)(*args)))

    def call(self, owner, method, *args, **kwargs):
        return self._step(getattr(owner, f"a{method}")(*args, **kwargs))

    def release_in_finally(self, lease, error):
        async def fail():
            with contextlib.suppress(type(error)):
                try:
                    raise error
                finally:
                    await lease.arelease()

        self._step(fail())

    def enter(self, manager):
        stack = contextlib.AsyncExitStack()
        result = self._step(stack.enter_async_context(manager))
        self._blocks.append(stack)
        return result

    def enter_sync(self, manager):
        async def leave(*error):
            return await self._despite_cancellation(sync_to_async(manager.__exit__)(*error))

        self.run(manager.__enter__)
        self._blocks.append(stack := contextlib.AsyncExitStack())
        stack.push_async_exit(leave)

    def leave(self, error):
        async def leave():
            async with self._blocks.pop():
                if error:
                    raise error

        self._step(leave())

    def start_task(self):
        inbox = asyncio.Queue()

        async def child():
            while True:
                function, outcome = await inbox.get()
                try:
                    outcome.set_result(await sync_to_async(function)())
                except Exception as error:
                    outcome.set_exception(error)

        async def start():
            self._children.append(asyncio.create_task(child()))

        def run_there(function):
            inbox.put_nowait((function, outcome := self._loop.create_future()))
            return self._step(self._despite_cancellation(outcome))

        self._step(start())
        return run_there

    def start_generator(self, lock):
        @lock
        async def steps():
            while function := (yield current_lease()):
                await sync_to_async(function)()

        generator = steps()
        return generator, self._step(self._begin(generator))

    @staticmethod
    async def _begin(generator):
        return await anext(generator)

    def step_generator(self, generator, function):
        """Each further step has a task of its own."""

        async def step():
            with contextlib.suppress(StopAsyncIteration):
                await generator.asend(function)

        self._step(self._despite_cancellation(step()))

    def close_generator(self, generator):
        self._step(self._despite_cancellation(generator.aclose()))

    def close(self):
        self._steps.put_nowait(None)
        for child in self._children:
            child.cancel()
        self._loop.run_until_complete(asyncio.wait([self._task, *self._children]))
        self._loop.close()
