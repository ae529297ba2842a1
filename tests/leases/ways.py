"""Every way to take a lock. Each runs a `Work` under the lock that `options` describe."""

import asyncio
import contextlib

from celery import Celery
from django.core.management import BaseCommand, call_command
from django.http import StreamingHttpResponse

from django_redislock import current_lease, distributed_lock


class Work:
    """It returns. A subclass ends in another way."""

    def run(self, lease):
        pass

    async def arun(self, lease):
        self.run(lease)

    def drive(self, coroutine):
        asyncio.run(coroutine)

    def read(self, make):
        """`make` gives an iterator, and the function that closes it."""
        items, close = make()
        try:
            list(items)
        finally:
            close()

    async def aread(self, make):
        items, close = await make()
        try:
            async for _ in items:
                pass
        finally:
            await close()

    def hold(self, lock):
        lease = lock.acquire()
        try:
            self.run(lease)
        finally:
            lease.release()

    async def ahold(self, lock):
        lease = await lock.aacquire()
        try:
            await self.arun(lease)
        finally:
            await lease.arelease()


def block(work, **options):
    with distributed_lock(**options) as lease:
        work.run(lease)


def exit_stack(work, **options):
    with contextlib.ExitStack() as stack:
        work.run(stack.enter_context(distributed_lock(**options)))


def function(work, **options):
    distributed_lock(**options)(lambda: work.run(current_lease()))()


def command(work, **options):
    @distributed_lock(**options)
    class Command(BaseCommand):
        def handle(self, **given):
            work.run(current_lease())

    call_command(Command())


def task(work, **options):
    @Celery(set_as_current=False, fixups=[]).task(shared=False)
    @distributed_lock(**options, on_busy="retry")
    def job():
        work.run(current_lease())

    job.apply(throw=True)


def bare_lease(work, **options):
    work.hold(distributed_lock(**options))


def async_block(work, **options):
    async def main():
        async with distributed_lock(**options) as lease:
            await work.arun(lease)

    work.drive(main())


def coroutine(work, **options):
    @distributed_lock(**options)
    async def job():
        await work.arun(current_lease())

    work.drive(job())


def returned_coroutine(work, **options):
    async def job():
        await work.arun(current_lease())

    work.drive(distributed_lock(**options)(lambda: job())())


def async_bare_lease(work, **options):
    work.drive(work.ahold(distributed_lock(**options)))


def rows(work):
    work.run(current_lease())
    yield b"row"


async def async_rows(work):
    await work.arun(current_lease())
    yield b"row"


def _read(work, make_generator):
    work.read(lambda: (generator := make_generator(work), generator.close))


def _aread(work, make_generator):
    async def make():
        generator = make_generator(work)
        return generator, generator.aclose

    work.drive(work.aread(make))


def generator(work, **options):
    _read(work, distributed_lock(**options)(rows))


def returned_generator(work, **options):
    _read(work, distributed_lock(**options)(lambda work: rows(work)))


def block_in_a_generator(work, **options):
    def locked_rows(work):
        with distributed_lock(**options):
            yield from rows(work)

    _read(work, locked_rows)


def async_generator(work, **options):
    _aread(work, distributed_lock(**options)(async_rows))


def returned_async_generator(work, **options):
    _aread(work, distributed_lock(**options)(lambda work: async_rows(work)))


def block_in_an_async_generator(work, **options):
    async def locked_rows(work):
        async with distributed_lock(**options) as lease:
            await work.arun(lease)
            yield b"row"

    _aread(work, locked_rows)


def stream(work, **options):
    view = distributed_lock(**options)(lambda: StreamingHttpResponse(rows(work)))
    work.read(lambda: (response := view(), response.close))


def async_stream(work, **options):
    @distributed_lock(**options)
    async def view():
        return StreamingHttpResponse(async_rows(work))

    async def make():
        response = await view()
        return aiter(response), lambda: asyncio.to_thread(response.close)

    work.drive(work.aread(make))


PLAIN = [block, exit_stack, function, command, task]
COROUTINES = [async_block, coroutine, returned_coroutine]
BARE = [bare_lease, async_bare_lease]
IN_STEPS = [generator, returned_generator, block_in_a_generator, stream]
IN_ASYNC_STEPS = [
    async_generator,
    returned_async_generator,
    block_in_an_async_generator,
    async_stream,
]
ALL = PLAIN + COROUTINES + BARE + IN_STEPS + IN_ASYNC_STEPS
