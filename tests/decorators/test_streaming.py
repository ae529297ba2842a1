"""A streaming response keeps the lock until it is closed, and never leaks it."""

import asyncio
import gc
import io
import threading

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import connection
from django.http import FileResponse, HttpResponse, StreamingHttpResponse

from django_redislock import LockBusy, LockLost, current_lease, distributed_lock, list_locks
from django_redislock.testing import lose_lease

from ..support.waiting import await_until, wait_until
from ..support.web import AsgiCall, route, taken, with_middleware, wsgi_get

pytestmark = [
    pytest.mark.usefixtures("redislock"),
    pytest.mark.django_db(transaction=True),  # Django's handlers look after the connections
    pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume"),
]

lock = distributed_lock("a")

responses = []


@pytest.fixture(autouse=True)
def _keep_responses_alive():
    """So that no test passes merely because the collector came by."""
    yield
    responses.clear()


def stream(chunks):
    responses.append(StreamingHttpResponse(chunks))
    return responses[-1]


def chunks():
    for _ in range(2):
        yield current_lease().name


async def async_chunks():
    for _ in range(2):
        await asyncio.sleep(0)
        yield current_lease().name


@pytest.fixture(params=["sync view", "async view"])
def serve(request, settings):
    """Route a locked view that streams what `make_chunks` gives."""

    def serve(make_chunks, lock=lock):
        def view(request):
            return stream(make_chunks())

        async def async_view(request):
            return view(request)

        route(settings, lock(view if request.param == "sync view" else async_view))

    return serve


both_kinds = pytest.mark.parametrize("make_chunks", [chunks, async_chunks])


@both_kinds
def test_wsgi_holds_until_the_response_is_closed(serve, make_chunks):
    serve(make_chunks)
    response = wsgi_get()
    assert taken() == ["a"]
    assert list(response) == [b"a", b"a"]
    assert (taken(), current_lease()) == (["a"], None)
    response.close()
    assert taken() == []


@both_kinds
def test_asgi_holds_until_all_is_sent(serve, make_chunks):
    seen = []

    async def look(message):
        seen.append(taken())

    async def main():
        call = AsgiCall(on_send=look)
        await call.task
        return call.body

    serve(make_chunks)
    assert asyncio.run(main()) == b"aa"
    assert seen == [["a"]] * 4
    assert taken() == []


def test_the_test_client_may_have_several_streams_open(settings, client):
    route(settings, distributed_lock("{name}")(lambda request, name: stream(chunks())), "<name>")
    one, two = client.get("/a"), client.get("/b")
    assert two.getvalue() == b"bb"
    assert taken() == ["a"]
    assert one.getvalue() == b"aa"
    assert taken() == []


def test_a_generator_cleans_up_under_the_lock_when_a_wsgi_client_leaves(serve):
    seen = []

    def endless():
        try:
            while True:
                yield "x"
        finally:
            seen.extend(taken())

    serve(endless)
    response = wsgi_get()
    next(iter(response))
    response.close()
    assert (seen, taken()) == (["a"], [])


def test_an_asgi_disconnect_frees_the_lock_after_the_streams_orm_work(serve):
    working, may_finish = threading.Event(), threading.Event()

    def work():
        working.set()
        may_finish.wait(30)

    async def slow_chunks():
        yield "first"
        await sync_to_async(work)()
        yield "never"

    async def main():
        call = AsgiCall()
        await await_until(working.is_set)
        call.disconnect()
        try:
            with pytest.raises(LockBusy):
                await distributed_lock("a", wait=0.3).aacquire()
        finally:
            may_finish.set()
        await call.task
        return call.body

    serve(slow_chunks)
    assert asyncio.run(main()) == b"first"
    assert taken() == []


@pytest.mark.parametrize("shared_thread", [False, True])
def test_another_request_does_not_end_the_stream(serve, shared_thread):
    async def main():
        may_go_on = asyncio.Event()
        first = AsgiCall(on_send=lambda message: may_go_on.wait())
        await await_until(lambda: first.sent)
        second = AsgiCall()
        await second.task
        may_go_on.set()
        await first.task
        return first.body, second.status

    serve(async_chunks, distributed_lock("a", wait=0))
    # Under async_to_sync, as in an async test, all sync code runs on the caller's thread.
    outcome = async_to_sync(main)() if shared_thread else asyncio.run(main())
    assert (outcome, taken()) == ((b"aa", 409), [])


def replacing_middleware(get_response):
    def middleware(request):
        get_response(request)
        return HttpResponse("replaced")

    return middleware


def test_a_response_that_middleware_replaced_frees_the_lock(settings, serve):
    async def main():
        call = AsgiCall()
        await call.task
        return call.body

    settings.MIDDLEWARE = with_middleware(f"{__name__}.replacing_middleware")
    serve(chunks)
    wsgi_get().close()
    assert taken() == []
    assert asyncio.run(main()) == b"replaced"
    assert taken() == []


@pytest.mark.parametrize("failing", ["stream", "server"])
def test_an_asgi_request_that_ends_in_an_error_frees_the_lock(serve, failing):
    async def broken_chunks():
        yield "first"
        raise OSError

    async def broken_send(message):
        raise OSError

    async def main():
        await AsgiCall(on_send=broken_send if failing == "server" else None).task

    serve(broken_chunks)
    with pytest.raises(OSError):  # noqa: PT011
        asyncio.run(main())
    wait_until(lambda: taken() == [], 5)


@pytest.mark.slow
def test_a_response_that_is_dropped_frees_the_lock():
    response = lock(lambda: StreamingHttpResponse(chunks()))()
    assert taken() == ["a"]
    del response
    gc.collect()
    wait_until(lambda: taken() == [], 5)


def test_a_stream_stops_once_the_lease_is_lost(serve):
    def losing():
        lose_lease()
        yield "first"
        yield "never"

    serve(losing)
    response = wsgi_get()
    parts = iter(response)
    assert next(parts) == b"first"
    with pytest.raises(LockLost):
        next(parts)
    response.close()


def test_an_async_stream_is_cancelled_when_the_lease_is_lost(serve):
    async def losing():
        lose_lease()
        await asyncio.Event().wait()
        yield "never"

    async def main():
        await AsgiCall().task

    serve(losing)
    with pytest.raises(LockLost):
        asyncio.run(main())


def test_a_generator_reenters_its_views_lock(serve):
    def nested():
        with distributed_lock("a", wait=0):
            yield from chunks()

    serve(nested)
    response = wsgi_get()
    assert list(response) == [b"a", b"a"]
    response.close()
    assert taken() == []


@pytest.mark.parametrize("read_all", [True, False])
def test_min_hold_counts_only_a_complete_stream(serve, read_all):
    serve(chunks, distributed_lock("a", min_hold=60))
    response = wsgi_get()
    if read_all:
        list(response)
    response.close()
    assert [lock.resting for lock in list_locks()] == [True] * read_all


def test_the_stream_outlasts_the_requests_transaction(settings, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    route(settings, lock(lambda request: stream(chunks())))
    response = wsgi_get()
    assert taken() == ["a"]
    response.close()
    assert taken() == []


def test_a_view_may_release_the_lock_and_stream_without_it(serve):
    def release_first():
        current_lease().release()
        return ["free"]

    serve(release_first)
    response = wsgi_get()
    assert (taken(), list(response)) == ([], [b"free"])
    response.close()


def test_a_file_response_keeps_its_headers_and_closes_its_file(settings):
    file = io.BytesIO(b"report")
    route(settings, lock(lambda request: FileResponse(file, filename="report.txt")))
    response = wsgi_get()
    assert (response["Content-Length"], response["Content-Type"]) == ("6", "text/plain")
    assert (list(response), taken()) == ([b"report"], ["a"])
    response.close()
    assert (file.closed, taken()) == (True, [])
