"""How the requests of one event loop's tasks share exchanges."""

import asyncio

import pytest

from django_redislock.contract.messages import Epoch, NoReply, Request
from django_redislock.core import pipeline
from django_redislock.core.ports import ASYNC

from .support import SHARD


class Backend:
    """It answers each request with its sequence, once the test lets it."""

    def __init__(self):
        self.exchanges = []

    def server_of(self, shard):
        return None

    def exchange_on_loop(self, requests, timeout):
        self.exchanges.append((requests, asyncio.get_running_loop().create_future()))
        return self.exchanges[-1][1]

    def sizes(self):
        return [len(requests) for requests, reply in self.exchanges if not reply.done()]

    async def answer_all(self):
        while self.sizes():
            for requests, reply in self.exchanges:
                if not reply.done():
                    reply.set_result([request.sequence for request in requests])
            await settle_down()


async def settle_down():
    for _ in range(10):
        await asyncio.sleep(0)


async def start_callers(backend, count):
    requests = [Request("ask", SHARD, Epoch(), [None], number) for number in range(count)]
    callers = [asyncio.create_task(ASYNC.exchange(backend, [one])) for one in requests]
    await settle_down()
    return callers


@pytest.mark.parametrize(
    ("count", "sizes"), [(1, [1]), (10, [1]), (40, [1, 25]), (500, [1, 25, 25, 25])]
)
def test_a_crowd_has_a_few_short_exchanges_out_and_each_gets_its_own_outcome(count, sizes):
    async def main():
        callers = await start_callers(backend := Backend(), count)
        assert backend.sizes() == sizes
        await backend.answer_all()
        assert [caller.result() for caller in callers] == [[number] for number in range(count)]
        assert not any(backend in key for key in pipeline._pipelines)

    asyncio.run(main())


def test_a_callers_cancellation_stops_nobody_else():
    async def main():
        first, second, *others = await start_callers(backend := Backend(), 60)
        first.cancel(), second.cancel()
        await settle_down()
        await backend.answer_all()
        assert [caller.result() for caller in others] == [[number] for number in range(2, 60)]

    asyncio.run(main())


def test_nobody_waits_for_ever_if_all_senders_are_cancelled():
    async def main():
        first, *others = await start_callers(backend := Backend(), 500)
        backend.exchanges[0][1].set_result([0])
        await settle_down()
        for sender in asyncio.all_tasks() - {asyncio.current_task(), first, *others}:
            sender.cancel()
        await settle_down()
        assert all(isinstance(caller.result()[0], NoReply) for caller in others)
        assert not any(backend in key for key in pipeline._pipelines)

    asyncio.run(main())
