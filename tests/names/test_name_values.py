"""Equal values give one lock and different things give two, or the call is refused."""

import dataclasses
import enum
import ipaddress
import pathlib
import uuid
from collections import OrderedDict
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import freezegun
import pytest
from django.contrib.auth.models import User
from django.db import models
from django.http import QueryDict
from django.utils.functional import SimpleLazyObject
from django.utils.translation import gettext_lazy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from django_redislock import InvalidLock, LockBusy, LockNameTooLong, current_lease, distributed_lock
from django_redislock.names import lock_name
from django_redislock.names.values import text_of

from ..app.models import Account, ProxyAccount
from .naming_models import Bakery, Kiosk, Parcel, Place, Shelf, Shop, Tag

pytestmark = pytest.mark.usefixtures("redislock")

UTC, TOKYO = timezone.utc, ZoneInfo("Asia/Tokyo")
MOMENT = datetime(2030, 1, 1, 20, tzinfo=UTC)
ID = uuid.UUID(int=0xABC)


class Colour(str, enum.Enum):
    RED = "red"


class Size(models.IntegerChoices):
    LARGE = 3


class Suit(enum.Enum):
    HEARTS = 1


@dataclasses.dataclass(frozen=True)
class Job:
    what: object
    note: object = dataclasses.field(default=None, compare=False)


@dataclasses.dataclass
class Login:
    token: str = dataclasses.field(repr=False)


def name(value, template="{value}"):
    return lock_name(template, value=value)


# A change to a name on the left would let old and new processes run together.
@pytest.mark.parametrize(
    ("expected", "values"),
    [
        ("red", ["red", Colour.RED, SimpleLazyObject(lambda: "red")]),
        ("3", [3, "3", 3.0, Decimal("3.00"), Size.LARGE]),
        ("100", [100, Decimal("1E+2")]),
        ("0", [0, -0.0, Decimal("-0.00")]),
        ("1.5", [1.5, Decimal("1.50")]),
        ("0.1", [0.1, Decimal("0.100"), Decimal.from_float(0.1)]),
        ("1." + "1" * 40, [Decimal("1." + "1" * 40 + "00")]),
        ("inf", [float("inf"), Decimal("Infinity")]),
        ("True", [True]),
        ("Suit.HEARTS", [Suit.HEARTS]),
        ("b'a'", [b"a", bytearray(b"a"), memoryview(b"a")]),
        (str(ID), [ID]),
        ("2030-01-02", [date(2030, 1, 2)]),
        ("2030-01-02 03:00:00", [datetime(2030, 1, 2, 3)]),
        ("2030-01-01 20:00:00+00:00", [MOMENT, MOMENT.astimezone(TOKYO)]),
        ("03:00:00+00:00", [time(3, tzinfo=UTC), time(4, tzinfo=timezone(timedelta(hours=1)))]),
        ("a/b", [pathlib.PurePosixPath("a//b")]),
        ("::1", [ipaddress.ip_address("0::1")]),
        ("{'a': 1, 'b': 2}", [{"a": 1, "b": 2}, {"b": 2.0, "a": 1}, OrderedDict(b=2, a=1)]),
        ("{'a': ['1', '2']}", [QueryDict("a=1&a=2")]),
        ("{'a', 'b'}", [{"a", "b"}, frozenset("ba")]),
        ("[1, 'red', None]", [[1, "red", None], (Decimal("1.0"), Colour.RED, None)]),
        (f"[UUID('{ID}'), datetime.date(2030, 1, 2)]", [[ID, date(2030, 1, 2)]]),
        ("[datetime('2030-01-01 20:00:00+00:00')]", [[MOMENT], [MOMENT.astimezone(TOKYO)]]),
        ("[auth.User(1)]", [[User(pk=1, username="ada")], [User(pk=1, username="bob")]]),
        ("Job(what={'a': 1})", [Job({"a": 1}), Job({"a": 1.0}, note=object())]),
        ("app.Account:3", [Account(pk=3), Account(pk="03"), ProxyAccount(pk=3)]),
        ("naming.Place:3", [Place(pk=3), Shop(pk=3), Bakery(pk=3), Kiosk(pk=8, place_id=3)]),
        (f"naming.Parcel:{ID}", [Parcel(pk=ID), Parcel(pk=ID.hex.upper())]),
        ("naming.Shelf:(1, 'a')", [Shelf(aisle=1, code="a"), Shelf(aisle="1", code="a")]),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_equal_values_have_one_name(expected, values):
    assert [name(value) for value in values] == [expected] * len(values)


def test_a_format_or_conversion_applies_to_the_standard_value():
    assert name(MOMENT.astimezone(TOKYO), "{value:%Y-%m-%d}") == "2030-01-01"
    assert {name(n, "{value:.2f}") for n in (1, 1.0, Decimal("1.000"))} == {"1.00"}
    assert name(Colour.RED, "{value!r}") == "'red'"
    assert name({"b": 1, "a": 2}, "{value!r}") == "{'a': 2, 'b': 1}"
    assert lock_name("{n:0{width}d}", n=7, width=3) == "007"


def test_frozen_time_changes_no_name():
    with freezegun.freeze_time(MOMENT):
        frozen = name([datetime.now(UTC), date.today()])
    assert frozen == name([MOMENT, MOMENT.date()])


def test_keyword_arguments_may_come_in_any_order():
    job = distributed_lock("{more}")(lambda a, **more: current_lease().name)
    assert job(0, x=1, y=2) == job(y=2, a=0, x=1) == "{'x': 1, 'y': 2}"


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (["a', 'b"], ["a", "b"]),
        (["1"], [1]),
        ([Tag(pk="a), naming.Tag(b")], [Tag(pk="a"), Tag(pk="b")]),
        ([Tag(pk="a")], [Tag(pk="b")]),
        (set(), {}),
        (QueryDict("a=1&a=3"), QueryDict("a=2&a=3")),
        (Login("secret"), Login("other")),
    ],
)
def test_different_things_have_two_names(one, other):
    assert name(one) != name(other)


def test_a_field_that_is_hidden_from_repr_stays_hidden():
    assert "secret" not in name(Login("secret"))


@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: [{"k": Job(v)}]], ids=["bare", "nested"])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gettext_lazy("Yes"), "differs with the active language. Use text"),
        (lambda: User(pk=1).groups, "whose rows it has. Use the model instance"),
        (User.objects.all, "QuerySet has no text.*such as its id"),
        (lambda: SimpleNamespace(a=1), "has no text"),
        (lambda: iter([]), "has no text"),
        (lambda: Shelf(aisle=1, code=None), "unsaved naming.Shelf"),
        (lambda: Account(pk="x"), "no primary key of a app.Account"),
        (lambda: Decimal("sNaN"), "NaN"),
        (lambda: datetime.min.replace(tzinfo=TOKYO), "outside the years"),
    ],
)
def test_what_has_no_safe_name_is_refused_at_any_depth(wrap, make, message):
    with pytest.raises(InvalidLock, match=message):
        name(wrap(make()))


def test_endless_values_are_refused_as_too_long():
    loop = []
    loop.append(loop)
    for value in (loop, Decimal("1E+999999999"), Decimal("1E-999999999")):
        with pytest.raises(LockNameTooLong):
            name(value)


# Few and alike, so that unequal values often come close to sharing a name.
TEXTS = st.text("a1', []{}:\\", max_size=4)
NUMBERS = st.integers(-8, 8).map(lambda n: Decimal(n) / 4) | st.decimals(-2, 2, places=1)
LEAVES = st.one_of(
    st.none(),
    TEXTS,
    NUMBERS,
    st.integers(0, 2).map(lambda n: MOMENT + timedelta(hours=n)),
    st.integers(0, 2).map(lambda n: uuid.UUID(int=n)),
    st.integers(1, 2).map(lambda pk: Account(pk=pk)),
    TEXTS.map(lambda pk: Tag(pk=pk)),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.dictionaries(LEAVES, inner, max_size=3),
        st.frozensets(LEAVES, max_size=3),
        st.builds(Job, inner),
    ),
    max_leaves=6,
)
seeded = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def respelled(value, random):
    """An equal value, written in another way."""
    if isinstance(value, list):
        return [respelled(item, random) for item in value]
    if isinstance(value, dict):
        pairs = random.sample(list(value.items()), len(value))
        return {respelled(key, random): respelled(item, random) for key, item in pairs}
    if isinstance(value, frozenset):
        return {respelled(item, random) for item in value}
    if isinstance(value, Job):
        return Job(respelled(value.what, random), note=random.random())
    if isinstance(value, Decimal):
        spellings = (value * Decimal("1.00"), float(value), int(value))
        return random.choice([number for number in spellings if number == value])
    if isinstance(value, datetime):
        return value.astimezone(timezone(timedelta(hours=random.randint(-11, 11))))
    if isinstance(value, Account):
        return ProxyAccount(pk=value.pk, balance=random.randint(0, 9))
    if isinstance(value, str):
        return enum.Enum("Text", {"MEMBER": value}, type=str).MEMBER
    return value


@seeded
@given(VALUES, st.randoms(use_true_random=False))
def test_any_equal_values_have_one_name(value, random):
    twin = respelled(value, random)
    assert twin == value
    assert text_of(twin) == text_of(value)


@seeded
@given(st.lists(VALUES, min_size=2, max_size=8))
def test_any_different_values_have_two_names(values):
    named = {}
    # Text that spells out another value is the likeliest to be taken for it.
    for value in [*values, *map(text_of, values)]:
        assert named.setdefault(text_of([value]), value) == value


def test_a_model_instance_is_a_key():
    keys = [Shop(pk=1), "x", SimpleLazyObject(lambda: Place(pk=1))]
    with distributed_lock(keys) as lease:
        assert lease.names == ("naming.Place:1", "x")
        with pytest.raises(LockBusy):
            distributed_lock(Place(pk=1), wait=0).acquire()
    job = distributed_lock(lambda place: place)(lambda place: current_lease().name)
    assert job(Place(pk=2)) == lock_name(Place(pk=2)) == "naming.Place:2"


def test_a_key_that_is_no_saved_instance_is_refused():
    with pytest.raises(InvalidLock, match="Save it first"):
        distributed_lock([Account()])
    with pytest.raises(InvalidLock, match=r"put it in list\(\)"):
        distributed_lock(Account.objects.all())


def test_a_finished_name_is_not_read_as_a_template():
    for key in (Tag(pk="{a}"), [lock_name("naming.Tag:{text}", text="{a}")]):
        assert distributed_lock(key)(lambda a: current_lease().name)(1) == "naming.Tag:{a}"


def test_lock_name_gives_the_decorators_name():
    user = User(pk=1, username="ada")
    job = distributed_lock("{template}:{user}")(lambda template, user: current_lease().name)
    assert job("t", user) == lock_name("{template}:{user}", template="t", user=user)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{user}", "does not supply"),
        ("{", "not a valid template"),
        ("", "name is empty"),
        (["a"], "takes a template as text"),
    ],
)
def test_lock_name_refuses_a_faulty_template(template, message):
    with pytest.raises(InvalidLock, match=message):
        lock_name(template)
