"""Views of every kind, and the middleware's answers."""

import asyncio
import functools
import threading

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.contrib.auth.models import User
from django.http import HttpResponse
from django.test import AsyncClient, Client
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_exempt
from rest_framework import viewsets
from rest_framework.decorators import action, api_view
from rest_framework.response import Response
from rest_framework.test import APIClient
from rest_framework.views import APIView

from django_redislock import (
    InvalidLock,
    LockBusy,
    LockLost,
    current_lease,
    distributed_lock,
    list_locks,
)
from django_redislock.testing import held_elsewhere, lose_lease

from ..support.servers import free_port
from ..support.waiting import await_until, wait_until
from ..support.web import AsgiCall, route, taken, with_middleware

pytestmark = pytest.mark.usefixtures("redislock")

lock = distributed_lock("order:{pk}", wait=0)


def report():
    return HttpResponse(",".join(taken()))


async def areport():
    await asyncio.sleep(0)
    return await sync_to_async(report)()


@lock
def function_view(request, pk):
    return report()


@lock
async def async_view(request, pk):
    return await areport()


class Plain(View):
    def get(self, request, pk):
        return report()


class PlainAsync(View):
    async def get(self, request, pk):
        return await areport()


class OnMethod(View):
    @lock
    def get(self, request, pk):
        return report()


class OnAsyncMethod(View):
    @lock
    async def get(self, request, pk):
        return await areport()


def decorated(base, name, *decorators):
    view = type(base.__name__, (base,), {})
    for decorator in decorators:
        method_decorator(decorator, name=name)(view)
    return view.as_view()


class DrfMethod(APIView):
    @lock
    def get(self, request, pk):
        return report()


class DrfViewSet(viewsets.ViewSet):
    @action(detail=True)
    @lock
    def pay(self, request, pk=None):
        return report()


@api_view()
@lock
def drf_function(request, pk):
    return report()


by_request = distributed_lock("order:{request.resolver_match.kwargs[pk]}", wait=0)

VIEWS = {
    "function": function_view,
    "async function": async_view,
    "method": OnMethod.as_view(),
    "async method": OnAsyncMethod.as_view(),
    "method_decorator": decorated(Plain, "get", lock),
    "method_decorator, async": decorated(PlainAsync, "get", lock),
    "dispatch": decorated(Plain, "dispatch", lock),
    "dispatch, async": decorated(PlainAsync, "dispatch", lock),
    "dispatch, async, above another": decorated(PlainAsync, "dispatch", csrf_exempt, lock),
    "method_decorator twice": decorated(Plain, "get", lock, by_request),
    "method_decorator with self": decorated(
        Plain, "get", distributed_lock("order:{self.kwargs[pk]}", wait=0)
    ),
    "method_decorator list": decorated(Plain, "get", [by_request, never_cache]),
    "as_view": lock(Plain.as_view()),
    "as_view, async": lock(PlainAsync.as_view()),
    "as_view with a decorated dispatch": by_request(decorated(Plain, "dispatch", never_cache)),
    "DRF method": DrfMethod.as_view(),
    "DRF dispatch": decorated(type("Drf", (APIView,), {"get": Plain.get}), "dispatch", lock),
    "DRF action": DrfViewSet.as_view({"get": "pay"}),
    "DRF function": drf_function,
}


@pytest.fixture(params=["sync handler", "async handler"])
def get(request):
    return Client().get if request.param == "sync handler" else async_to_sync(AsyncClient().get)


@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_runs_under_its_lock_or_not_at_all(settings, get, kind):
    route(settings, VIEWS[kind], "<int:pk>")
    assert get("/7").content == b"order:7"
    assert taken() == []
    with held_elsewhere("order:7"):
        assert get("/7").status_code == 409
        assert get("/8").content == b"order:7,order:8"


@pytest.mark.parametrize("view", [function_view, async_view])
def test_busy_is_409_and_reveals_nothing(settings, get, view):
    route(settings, view, "<pk>")
    with held_elsewhere("order:secret"):
        response = get("/secret")
    assert (response.status_code, response["Retry-After"]) == (409, "1")
    assert "no-store" in response["Cache-Control"]
    assert response.content == b"This is busy at the moment. Try again shortly."
    assert b"secret" not in response.serialize_headers()


@pytest.mark.parametrize("view", [function_view, async_view])
def test_an_outage_is_503_and_reveals_nothing(settings, use_redis, get, view, caplog):
    port = free_port()
    use_redis(f"redis://127.0.0.1:{port}/0")
    route(settings, view, "<pk>")
    response = get("/secret")
    assert response.status_code == 503
    assert response.content == b"The service is unavailable. Try again later."
    assert f"127.0.0.1:{port}" in caplog.text


def test_a_client_that_asks_for_json_gets_json(settings, client):
    route(settings, drf_function, "<pk>")
    with held_elsewhere("order:7"):
        response = client.get("/7", headers={"accept": "application/json"})
    assert response.status_code == 409
    assert list(response.json()) == ["detail"]


def test_retry_after_is_what_remains_of_min_hold(settings, client):
    route(settings, distributed_lock("a", wait=0, min_hold=600)(lambda request: HttpResponse()))
    assert client.get("/").status_code == 200
    assert 500 < int(client.get("/")["Retry-After"]) <= 600


def test_a_with_block_in_a_view_is_answered_too(settings, get):
    def view(request):
        with distributed_lock("a", wait=0):
            return HttpResponse()

    route(settings, view)
    with held_elsewhere("a"):
        assert get("/").status_code == 409


def test_a_lost_lease_is_an_ordinary_error(settings, get):
    @distributed_lock("a")
    def view(request):
        lose_lease()
        return HttpResponse()

    route(settings, view)
    with pytest.raises(LockLost):
        get("/")


def test_the_decorator_itself_never_answers(rf):
    with held_elsewhere("order:7"), pytest.raises(LockBusy):
        function_view(rf.get("/"), 7)


@pytest.mark.parametrize("view", [Plain, PlainAsync])
def test_on_busy_can_answer(settings, get, view):
    def accepted(error, request, pk):
        return HttpResponse(f"{error.name} {request.method} {pk}", status=202)

    route(settings, distributed_lock("a", on_busy=accepted)(view.as_view()), "<pk>")
    with held_elsewhere("a"):
        response = get("/7")
    assert (response.status_code, response.content) == (202, b"a GET 7")


@pytest.mark.parametrize("view", [function_view, async_view, drf_function])
def test_an_overlong_name_from_a_url_is_400(settings, get, view):
    route(settings, view, "<pk>")
    assert get("/" + "x" * 1100).status_code == 400
    assert taken() == []


@pytest.mark.django_db
def test_an_async_views_key_may_load_the_user(settings, client):
    @distributed_lock("cart:{request.user.pk}")
    async def view(request):
        return HttpResponse(current_lease().name)

    route(settings, view)
    client.force_login(user := User.objects.create(username="customer"))
    assert client.get("/").text == f"cart:{user.pk}"


def test_a_drf_method_sees_the_authenticated_user(settings):
    class Checkout(APIView):
        @distributed_lock("cart:{request.user}:{request.data[sku]}")
        def post(self, request):
            return Response(current_lease().name)

    route(settings, Checkout.as_view())
    client = APIClient()
    client.force_authenticate(User(pk=5))
    assert client.post("/", {"sku": "tea"}, format="json").json() == "cart:auth.User:5:tea"


def test_the_holders_label_is_the_view_without_the_url(settings, client):
    class Labelled(View):
        @method_decorator(distributed_lock("a"))
        def post(self, request):
            return HttpResponse(list_locks()[0].holders[0].label)

    route(settings, Labelled.as_view())
    assert client.post("/?token=secret").text == f"POST {__name__}.{Labelled.__qualname__}.post"


def sync_middleware(get_response):
    """Makes Django run an async view through `async_to_sync`."""
    return lambda request: get_response(request)


@pytest.mark.parametrize("middleware", [[], [f"{__name__}.sync_middleware"]])
@pytest.mark.django_db(transaction=True)
def test_a_disconnect_does_not_free_the_lock_while_orm_work_runs(server, settings, middleware):
    working, cancelled, may_finish = threading.Event(), threading.Event(), threading.Event()

    def work():
        working.set()
        assert may_finish.wait(30)
        User.objects.create(username="late")

    @distributed_lock("a")
    async def view(request):
        try:
            await sync_to_async(work)()
        finally:
            cancelled.set()

    def is_busy():
        try:
            distributed_lock("a", wait=0.3).acquire().release()
        except LockBusy:
            return True

    async def main():
        call = AsgiCall()
        await await_until(working.is_set)
        call.disconnect()
        await await_until(cancelled.is_set)
        busy = await asyncio.to_thread(is_busy)
        may_finish.set()
        await call.task
        return busy

    settings.MIDDLEWARE = with_middleware(*middleware)
    route(settings, view)
    assert asyncio.run(main())
    wait_until(lambda: taken() == [])
    assert User.objects.filter(username="late").exists()


def test_a_client_that_leaves_while_waiting_leaves_the_queue(settings):
    async def main():
        call = AsgiCall()
        await await_until(lambda: list_locks()[0].waiters)
        call.disconnect()
        await call.task
        await await_until(lambda: not list_locks()[0].waiters)
        return call.sent

    route(settings, distributed_lock("a", wait=60)(PlainAsync.as_view()))
    with held_elsewhere("a"):
        assert asyncio.run(main()) == []
    assert taken() == []


def passing_through(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def test_an_async_function_behind_a_plain_decorator_waits_without_blocking_the_loop():
    @distributed_lock("a", wait=5)
    @passing_through
    async def job():
        await asyncio.sleep(0)
        return current_lease().name

    async def call():
        return await job()

    async def main():
        async with distributed_lock("a"):
            task = asyncio.create_task(call())
            await await_until(lambda: task.done() or list_locks()[0].waiters)
        return await task

    assert asyncio.run(main()) == "a"


@pytest.mark.filterwarnings("error")
def test_a_coroutine_from_a_plain_function_runs_under_the_lock():
    job = distributed_lock("a", wait=0, min_hold=60)(lambda: areport())
    work = job()
    with held_elsewhere("a"), pytest.raises(LockBusy):
        asyncio.run(work)
    assert asyncio.run(job()).text == "a"


def test_a_plain_decorator_that_runs_the_coroutine_stays_plain():
    job = functools.wraps(areport)(lambda: asyncio.run(areport()))
    assert distributed_lock("a")(job)().text == "a"


on_post = distributed_lock("a", wait=0, min_hold=5, methods=["post"])


def form(request):
    return HttpResponse(",".join(taken()), status=400 if "typo" in request.POST else 200)


async def async_form(request):
    return form(request)


class FormByMethod(View):
    def dispatch(self, request):
        return self.form_valid("a form")

    @on_post
    def form_valid(self, valid):
        return form(self.request)


@pytest.mark.parametrize(
    "view",
    [
        on_post(form),
        on_post(async_form),
        FormByMethod.as_view(),
        method_decorator(on_post, "dispatch")(
            type("Form", (View,), {"dispatch": lambda self, request: form(request)})
        ).as_view(),
        api_view(["GET", "POST"])(on_post(form)),
    ],
)
def test_a_form_is_shown_and_corrected_without_being_turned_away(settings, client, view):
    route(settings, view)
    assert client.get("/").content == b""
    assert client.post("/", {"typo": 1}).status_code == 400
    assert client.post("/").content == b"a"
    assert (client.post("/").status_code, client.get("/").status_code) == (409, 200)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: distributed_lock("a", methods="POST"), "must be a list"),
        (lambda: distributed_lock("a", methods=[]), "must be a list"),
        (lambda: distributed_lock("a", methods=["PSOT"]), "has 'PSOT'"),
        (on_post.acquire, "only on a decorated view"),
        (lambda: on_post(lambda pk: None)(1), "called without a request"),
    ],
)
def test_methods_that_would_leave_work_unlocked_are_refused(use, message):
    with pytest.raises(InvalidLock, match=message):
        use()
