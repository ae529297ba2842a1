"""A generator does its work after the call has returned, so it takes the lease along.

It is wrapped in a generator of the same kind, which runs each step inside the scope, `finally`
blocks included, and ends the lease when the work ends or is closed.
"""

from __future__ import annotations

import sys
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator
from types import FrameType
from typing import Any

from ..exceptions import InvalidLock
from ..leases.cancellation import is_context_managers_entry
from ..leases.outcome import ending_of
from ..leases.steps import Steps

AnyGenerator = Generator[Any, Any, Any]
AnyAsyncGenerator = AsyncGenerator[Any, Any]

NOT_A_CONTEXT_MANAGER = (
    "@distributed_lock can't guard the block that a context manager encloses. "
    "Write `with distributed_lock(...)` or `async with` inside it, around its `yield`."
)


def generator_function(call: Callable[..., Any]) -> Callable[..., AnyGenerator]:
    """In place of a generator function. `call` takes the lock, at the first step.

    It returns the locked generator, or the items that `on_busy` supplies, if any.
    """

    def wrapper(*args: Any, **kwargs: Any) -> AnyGenerator:
        _refuse_a_context_manager()
        return (yield from call(*args, **kwargs) or ())

    return wrapper


def async_generator_function(call: Callable[..., Any]) -> Callable[..., AnyAsyncGenerator]:
    """The same. There is no `yield from` for these."""

    async def wrapper(*args: Any, **kwargs: Any) -> AnyAsyncGenerator:
        _refuse_a_context_manager()
        items = await call(*args, **kwargs)
        generator = items if isinstance(items, AsyncGenerator) else _each_of(items or ())
        step = _first_step_of(generator)
        while True:
            try:
                item = await step
            except StopAsyncIteration:
                return
            try:
                step = generator.asend((yield item))
            except GeneratorExit:
                await generator.aclose()
                raise
            except BaseException as thrown:
                step = generator.athrow(thrown)

    return wrapper


async def _each_of(items: Any) -> AnyAsyncGenerator:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item


def locked_generator(work: AnyGenerator, steps: Steps) -> AnyGenerator:
    generator = _run_steps(work, steps)
    next(generator)  # or closing it before its first step would end nothing
    return generator


def _run_steps(work: AnyGenerator, steps: Steps) -> AnyGenerator:
    steps.promise_to_end()
    try:
        item = None
        is_first = True
        while True:
            step: Callable[[Any], Any]
            try:
                argument = yield item
                step = work.send
            except GeneratorExit:  # we are being closed
                raise
            except BaseException as thrown:  # by the consumer, for the work to handle
                argument = thrown
                step = work.throw
            if is_first:
                is_first = False
                _refuse_a_context_manager()
            steps.check()
            item = steps.run(step, argument)
    except StopIteration as end:
        result = end.value
    except BaseException as error:
        try:
            steps.run(work.close)
        finally:
            if steps.end(ending_of(error)):
                raise steps.loss() from None
        raise
    if steps.end(ending_of()):
        raise steps.loss()
    return result


async def locked_async_generator(work: AnyAsyncGenerator, steps: Steps) -> AnyAsyncGenerator:
    """If it is closed before its first step, that drops `steps`, which ends the lease."""
    steps.promise_to_end()
    try:
        _refuse_a_context_manager()
        await steps.acheck()
        item = await steps.arun(_first_step_of(work))
        while True:
            step: Callable[[Any], Awaitable[Any]]
            try:
                argument = yield item
                step = work.asend
            except GeneratorExit:
                raise
            except BaseException as thrown:
                argument = thrown
                step = work.athrow
            await steps.acheck()
            item = await steps.arun(step(argument))
    except StopAsyncIteration:
        pass
    except BaseException as error:
        try:
            await steps.arun(work.aclose(), may_cancel=False)
        finally:
            if await steps.aend(ending_of(error)):
                raise steps.loss() from None
        raise
    if await steps.aend(ending_of()):
        raise steps.loss()


def _first_step_of(generator: AnyAsyncGenerator) -> Awaitable[Any]:
    """Begin one that its wrapper is going to close.

    An event loop closes each async generator that it has seen begin, when that is dropped or the
    loop shuts down. It would do so outside the scope, and beside the wrapper. So it isn't told.
    """
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda generator: None)
    try:
        return anext(generator)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _refuse_a_context_manager() -> None:
    """Call it in a first step. The caller's block would run between two steps, unguarded."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    if is_context_managers_entry(frame):
        raise InvalidLock(NOT_A_CONTEXT_MANAGER)
