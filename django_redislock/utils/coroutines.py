"""Code that serves sync and async callers is a coroutine, which for sync ones never suspends."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise AssertionError("A blocking call never suspends.")


def settle(
    future: asyncio.Future[Any], result: Any = None, error: BaseException | None = None
) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


def call_on_loop(loop: asyncio.AbstractEventLoop, function: Callable[..., Any], *args: Any) -> None:
    if asyncio._get_running_loop() is loop and asyncio.current_task(loop):
        loop.call_soon(function, *args)  # the loop is awake, and waking it takes system calls
    else:
        with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody is waiting
            loop.call_soon_threadsafe(function, *args)


def in_thread(
    submit: Callable[[Callable[[], None]], None], function: Callable[..., Any], *args: Any
) -> asyncio.Future[Any]:
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def run() -> None:
        try:
            outcome: tuple[Any, Any] = (function(*args), None)
        except BaseException as error:
            outcome = (None, error)
        call_on_loop(loop, settle, future, *outcome)

    submit(run)
    return future
