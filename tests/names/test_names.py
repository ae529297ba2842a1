"""Names, templates, and what the decorator may go on."""

import contextlib
import enum
import functools
import inspect
import sys
import uuid
from datetime import date
from decimal import Decimal

import pytest
from django.utils.decorators import method_decorator
from django.utils.functional import SimpleLazyObject
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy

from django_redislock import InvalidLock, LockNameTooLong, current_lease, distributed_lock

from ..app.models import Account, ProxyAccount

pytestmark = pytest.mark.usefixtures("redislock")


def names(key, value=None):
    return distributed_lock(key)(lambda value: current_lease().names)(value)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("", "name is empty. Give one"),
        (["a", ""], "name is empty"),
        ([], "list of lock names is empty"),
        (None, "needs a key"),
        (42, "must be text, a model instance or a list of those, not a value of type int"),
        (b"a", "not a value of type bytes"),
        ({"a": 1}, "not a value of type dict"),
        (gettext_lazy("ab"), "not lazy text"),
        (["a", None], "must be text or a model instance, not None"),
        ("x" * 1025, "1025 bytes long, and the limit is 1024. Use an id or a hash"),
        ("é" * 513, "1026 bytes long"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_name_is_refused_at_once(key, message):
    with pytest.raises(InvalidLock, match=message):
        distributed_lock(key)


def test_a_bad_call_writes_nothing(server):
    for key, value in [("{value}", ""), (["a", "{value}"], "x" * 1025), (lambda value: None, 1)]:
        with pytest.raises(InvalidLock):
            names(key, value)
    assert server.client.keys() == []


def test_the_longest_name_works():
    assert names("{value}", "é" * 512) == ("é" * 512,)
    with pytest.raises(LockNameTooLong):
        names("x{value}", "é" * 512)


def test_a_list_of_names_has_a_limit():
    longest = [str(n) for n in range(100_000)]
    distributed_lock(longest)
    with pytest.raises(InvalidLock, match="100,001 lock names, and the limit is 100,000"):
        distributed_lock([*longest, "one more"])


def test_a_tuple_is_a_list_of_names():
    assert names(("order", "42")) == ("42", "order")


def test_outside_a_decorator_braces_are_text():
    with distributed_lock("{a} {{b}} }") as lease:
        assert lease.name == "{a} {{b}} }"


def test_positional_keyword_and_default_arguments_give_one_name():
    @distributed_lock("{a}:{b}:{c}")
    def job(a, b=2, *, c=3):
        return current_lease().name

    assert {job(1), job(1, 2), job(b=2, a=1), job(1, c=3)} == {"1:2:3"}


def test_an_extra_keyword_does_not_stand_in_for_a_positional_only_argument():
    @distributed_lock("{a}:{more}")
    def job(a=1, /, **more):
        return current_lease().name

    assert job(a=2) == "1:{'a': 2}"


def test_a_call_that_lacks_an_argument_is_a_type_error():
    with pytest.raises(TypeError, match="'pk'"):
        distributed_lock("{pk}")(lambda pk: None)()


def test_templates_reach_self_attributes_items_and_extra_arguments():
    class Importer:
        source = "feed"

        @distributed_lock("{self.source}:{row[id]:03d}:{rest[0]}:{extra}:{{text}}")
        def run(self, row, *rest, **more):
            return current_lease().name

        @classmethod
        @distributed_lock("{cls.source}")
        def run_all(cls):
            return current_lease().name

    assert Importer().run({"id": 7}, "x", extra="y") == "feed:007:x:y:{text}"
    assert Importer.run_all() == "feed"


def test_bound_methods_partials_and_callable_objects_can_be_locked():
    class Job:
        def __call__(self, a, b):
            return current_lease().name

    lock = distributed_lock("{b}")
    assert lock(Job())(1, 2) == lock(Job().__call__)(1, 2) == "2"
    assert lock(functools.partial(Job().__call__, 1))(2) == "2"


def test_a_callable_key_gets_the_calls_arguments_and_its_result_is_text():
    assert names(lambda value: f"{{x}}:{value}", 1) == ("{x}:1",)
    assert names(lambda value: value.keys(), {"b": 1, "a": 2}) == ("a", "b")


def test_names_that_turn_out_equal_are_taken_once():
    assert names(["x:{value}", "x:1", "a"], 1) == ("a", "x:1")


class Colour(str, enum.Enum):
    RED = "red"


def test_a_subclass_of_str_names_the_lock_by_its_text():
    for key in (Colour.RED, mark_safe("red")):
        with distributed_lock(key) as lease:
            assert (type(lease.names[0]), lease.name) == (str, "red")


@pytest.mark.parametrize(
    "value",
    [
        "{value} {0} %s",
        "<object object at 0x7f00>",
        "naïve 锁 \U0001f512",
        "a b\r\n*?[x]\0",
        "\ud800",
        ["seen at 0x10"],
        None,
        -1,
        Decimal("1.1"),
        date(2030, 1, 2),
        uuid.UUID(int=1),
    ],
    ids=ascii,
)
def test_a_value_is_inserted_once_and_stays_text(value):
    assert names("k:{value}", value) == (f"k:{value}",)


@pytest.mark.parametrize(
    "value", [Account(pk=3), ProxyAccount(pk=3), SimpleLazyObject(lambda: Account(pk=3))]
)
def test_a_model_instance_is_its_label_and_primary_key(value):
    assert names("{value}", value) == ("app.Account:3",)


class HasStr:
    def __str__(self):
        return "stable"


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("{value}", object(), r"\{value\} can't be part.*such as its id"),
        ("{value}", [object()], "the same in every process"),
        ("{value}", names, "the same in every process"),
        ("{value!r}", HasStr(), "Leave !r out"),
        ("{value}", Account(), "unsaved app.Account has no name yet. Save it first"),
        ("{value.missing}", 1, r"\{value.missing\}, which this call does not supply"),
        ("{value[k]}", {}, "does not supply"),
        ("{value:d}", "text", "format 'd' does not suit a value of type str"),
    ],
)
def test_a_value_that_cannot_name_a_lock_is_refused(key, value, message):
    with pytest.raises(InvalidLock, match=message):
        names(key, value)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("{order}", r"\{order\}, which is not a parameter of the function \(order_id\)"),
        (["a", "{order.pk}"], "not a parameter"),
        ("{order_id:{width}}", r"\{width\}, which is not a parameter"),
        ("{}", "name each parameter"),
        ("{0}", "name each parameter"),
        ("{order_id", "not a valid template.*Double a brace"),
        ("a}", "not a valid template"),
        ("{order_id.}", "not a valid template"),
        ("{order_id[0]x}", "not a valid template"),
        ("{order_id!x}", "Use !s, !r or !a"),
    ],
)
def test_a_template_is_checked_when_the_function_is_decorated(key, message):
    with pytest.raises(InvalidLock, match=message):
        distributed_lock(key)(lambda order_id: None)


@pytest.mark.parametrize("key", ["{order}", "{pk", "{}", "{pk!x}", "{pk.missing}", "{pk:s}"])
def test_a_faulty_templates_error_says_where_the_function_is(key):
    class Shop:
        def ship(self, pk):
            pass

    with pytest.raises(InvalidLock) as caught:
        distributed_lock(key)(functools.cache(Shop.ship))(Shop(), 1)
    line = Shop.ship.__code__.co_firstlineno
    assert f"Shop.ship ({__file__}, line {line}): " in str(caught.value)

    with pytest.raises(InvalidLock) as caught:
        method_decorator(distributed_lock(key))(Shop.ship)(Shop(), 1)
    assert f"({__file__}, line " in str(caught.value)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_an_annotation_may_be_imported_for_type_checkers_only():
    @distributed_lock("{order}")
    def ship(order: OnlyForTypeCheckers) -> OnlyForTypeCheckers:  # noqa: F821
        return current_lease().name

    class Shop:
        @method_decorator(distributed_lock("{order}"))
        def ship(self, order: OnlyForTypeCheckers):  # noqa: F821
            return current_lease().name

    assert ship(1) == Shop().ship(1) == "1"


@pytest.mark.parametrize("args", [(), ("request",), (1, 2)])
def test_the_decorator_without_parentheses_never_runs_the_body(args):
    @distributed_lock
    def job(*args):
        pytest.fail("it ran")

    with pytest.raises(InvalidLock, match="needs a key"):
        job(*args)


def generator():
    yield


async def async_generator():
    yield


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (contextlib.contextmanager(generator), r"context manager.*Write `with distributed_lock"),
        (contextlib.asynccontextmanager(async_generator), "context manager"),
        (HasStr, "not a management command.*on the method"),
        (staticmethod(names), "below @staticmethod"),
        (classmethod(names), "below @classmethod"),
        (property(names), "below @property"),
        ("text", "Only a function"),
    ],
)
def test_what_cannot_be_locked_is_refused(target, message):
    with pytest.raises(InvalidLock, match=message):
        distributed_lock("a")(target)


def test_a_callable_key_needs_a_decorator():
    with pytest.raises(InvalidLock, match="only on a decorator"):
        distributed_lock(lambda: "a").acquire()


def test_the_function_keeps_its_name_signature_and_kind():
    async def job(a: int, *, b: str = "") -> None:
        """Does a job."""

    locked = distributed_lock("a")(job)
    assert (locked.__name__, locked.__doc__, locked.__wrapped__) == ("job", "Does a job.", job)
    assert inspect.getfullargspec(locked) == inspect.getfullargspec(job)
    assert inspect.iscoroutinefunction(locked)


def test_a_decorator_below_may_take_arguments_of_its_own_and_supply_others():
    def job(pk, connection):
        return current_lease().name

    @distributed_lock("job:{pk}")
    @functools.wraps(job)
    def wrapper(pk, *retries, timeout=None):
        return job(pk, connection="supplied")

    assert [wrapper(1), wrapper(2, "a", "b", timeout=5)] == ["job:1", "job:2"]
