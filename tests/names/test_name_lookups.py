"""However a client spells a view's lookup argument, one row has one lock."""

import uuid

import pytest
from django.http import HttpResponse
from django.utils.decorators import method_decorator
from django.views import View
from django.views.generic import DetailView
from rest_framework import generics, routers, serializers, viewsets
from rest_framework.decorators import action

from django_redislock import current_lease, distributed_lock

from ..app.models import Account
from .naming_models import Parcel

pytestmark = pytest.mark.usefixtures("redislock")

ID = uuid.UUID(int=0xABC)


def answer(*args, **kwargs):
    return HttpResponse(current_lease().name)


def locked(base, key="{pk}", **attributes):
    @distributed_lock(key)
    def get(self, request, *args, **kwargs):
        return answer()

    return type("Locked", (base,), {"get": get, **attributes}).as_view()


@pytest.fixture
def name(rf):
    return lambda view, **kwargs: view(rf.get("/"), **kwargs).content.decode()


@pytest.mark.django_db
def test_a_detail_route_has_one_lock_for_each_row(client, settings):
    class Accounts(viewsets.GenericViewSet):
        queryset = Account.objects.all()

        @action(detail=True)
        @distributed_lock("account:{pk}")
        def pay(self, request, pk=None):
            assert self.get_object().pk == 1
            return answer()

    router = routers.SimpleRouter()
    router.register("accounts", Accounts)
    settings.ROOT_URLCONF = type("Urls", (), {"urlpatterns": router.urls})
    Account.objects.create(pk=1)
    for pk in ("1", "01", "+1", "%201", "0_1", "%D9%A1"):
        assert client.get(f"/accounts/{pk}/pay/").content == b"account:1"


class AccountSerializer(serializers.ModelSerializer):
    class Meta:
        model = Account
        fields = ["id"]


@pytest.mark.parametrize(
    ("base", "attributes"),
    [
        (DetailView, {"model": Account}),
        (DetailView, {"queryset": Account.objects.all()}),
        (DetailView, {"get_queryset": lambda self: Account.objects.all()}),
        (generics.GenericAPIView, {"serializer_class": AccountSerializer}),
        (generics.GenericAPIView, {"get_queryset": lambda self: Account.objects.all()}),
    ],
)
def test_the_model_is_found_wherever_the_view_names_it(name, base, attributes):
    assert name(locked(base, **attributes), pk="01") == "1"


@pytest.mark.parametrize(
    "key", ["{kwargs[pk]}", "{self.kwargs[pk]}", ["{pk}"], lambda self, request, pk: pk]
)
def test_each_way_to_write_the_argument_goes_through_the_field(name, key):
    assert name(locked(DetailView, key, model=Account), pk="01") == "1"


@pytest.mark.parametrize(
    ("field", "given", "expected"),
    [
        ("pk", ID.hex.upper(), str(ID)),
        ("number", "07", "7"),
        ("number", "seven", "seven"),
        ("place", "07", "7"),
        ("place_id", "07", "7"),
        ("place__id__exact", "07", "7"),
        ("code", "07A", "07A"),
        ("code__iexact", "07A", "07a"),
        ("an_annotation", "07", "07"),
    ],
)
def test_the_views_own_lookup_field_decides(name, field, given, expected):
    rows = Parcel.objects.all()
    for view in (
        locked(
            generics.GenericAPIView, "{x}", queryset=rows, lookup_field=field, lookup_url_kwarg="x"
        ),
        locked(DetailView, "{x}", queryset=rows, slug_field=field, slug_url_kwarg="x"),
    ):
        assert name(view, x=given) == expected


def test_the_lock_may_go_on_dispatch_or_around_as_view(name):
    lock = distributed_lock("{pk}")

    class Detail(DetailView):
        get = answer

    class Accounts(viewsets.GenericViewSet):
        queryset = Account.objects.all()
        retrieve = answer

    on_dispatch = method_decorator(lock, name="dispatch")(type("Locked", (Detail,), {}))
    for view in (
        on_dispatch.as_view(model=Account),
        lock(Detail.as_view(model=Account)),
        lock(Accounts.as_view({"get": "retrieve"})),
    ):
        assert name(view, pk="01") == "1"


def test_the_view_itself_gets_the_argument_as_it_was_sent(name):
    class Detail(DetailView):
        model = Account

        @distributed_lock(lambda self, request, pk: pk)
        def get(self, request, pk):
            return HttpResponse(f"{pk} {self.kwargs['pk']}")

    assert name(Detail.as_view(), pk="01") == "01 01"


def test_other_arguments_and_views_without_a_model_are_left_alone(name):
    assert name(locked(DetailView, "{pk}:{zip}", model=Account), pk="01", zip="01") == "1:01"
    for base in (View, DetailView, generics.GenericAPIView):
        assert name(locked(base), pk="01") == "01"
