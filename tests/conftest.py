import collections
import contextlib
import contextvars
import functools
import gc
import signal
from concurrent.futures import ThreadPoolExecutor

# Once fakeredis has shared one Lua's symbols with the process, loading another crashes it.
import lupa.lua51
import lupa.lua54  # noqa: F401
import pytest
from django_redis.pool import ConnectionFactory

from django_redislock import distributed_lock

from .support.children import Child
from .support.databases import stores, use_database  # noqa: F401
from .support.isolation import silence_what_is_left
from .support.locks import MODES
from .support.operators import (  # noqa: F401
    cluster,
    deployment,
    forced,
    holder,
    sentinel,
    start_for_the_session,
    take,
)
from .support.proxy import Proxy
from .support.servers import Nursery, RedisServer, cache_settings

DATABASE_SERVERS = ("postgresql", "mariadb")
WORKERS_PER_DATABASE = 4


def pytest_configure():
    # nohup and `&` ignore these, and so would the programs that tests stop with them.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *args: None)  # unlike SIG_IGN, it is not inherited


@pytest.hookimpl(tryfirst=True)  # before pytest-xdist reads the marks
def pytest_collection_modifyitems(items):
    """Tests that share a server go to few workers, each of which starts it once."""
    items.sort(key=lambda item: item.path.parent.name != "torture")  # the longest must not be last
    turns = collections.Counter()
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if params.get("database") in DATABASE_SERVERS:
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("xdist_group"):
            continue
        if _has_module_fixture(item):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
        elif kind := next((one for one in DATABASE_SERVERS if one in params.values()), None):
            turns[kind] += 1
            item.add_marker(pytest.mark.xdist_group(f"{kind} {turns[kind] % WORKERS_PER_DATABASE}"))


def _has_module_fixture(item):
    fixtures = item._fixtureinfo.name2fixturedefs.values()  # pytest has no public way
    return any(definitions[-1].scope == "module" for definitions in fixtures)


def pytest_collection_finish():
    # Many tests collect garbage, and would each walk through every module and test again.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """A scope that a test leaves open must not enclose the tests after it."""
    test = pyfuncitem.obj
    pyfuncitem.obj = functools.partial(contextvars.copy_context().run, test)
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test


@pytest.fixture(autouse=True)
def own_names_and_log(_redislock_between_tests):
    yield
    silence_what_is_left()


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def nursery():
    with contextlib.closing(Nursery()) as nursery:
        yield nursery


@pytest.fixture
def start_redis(cleanup, nursery):
    def start(*config, **options):
        server = RedisServer(*config, **options) if config or options else nursery.take()
        return cleanup.enter_context(server)

    return start


@pytest.fixture
def use_redis(settings):
    """Point the default cache and the locks at a server. `lock` holds REDISLOCK options."""

    def use(location, lock=None, **cache_options):
        ConnectionFactory._pools.clear()  # kept by URL, and ports come round again
        settings.CACHES = cache_settings(location, **cache_options)
        settings.REDISLOCK = {"default": lock or {}}

    return use


@pytest.fixture
def server(start_redis, use_redis):
    """A new, real Redis server that the locks use."""
    server = start_redis()
    use_redis(server.url)
    return server


@pytest.fixture(params=["fakeredis", "redis", *stores()])
def any_backend(request, settings):
    """Run the test on fakeredis, on a real Redis, and on each kind of database."""
    if request.param == "redis":
        request.getfixturevalue("server")
    elif request.param == "fakeredis":
        settings.REDISLOCK = {"default": {"BACKEND": "django_redislock.testing.FakeBackend"}}
    else:
        request.getfixturevalue("use_database")(request.param)


@pytest.fixture
def spawn(cleanup):
    """Start a `Child`, which is killed when the test ends."""

    def spawn(function, *args, **more_settings):
        child = Child(function, *args, **more_settings)
        cleanup.callback(child.kill)
        return child

    return spawn


@pytest.fixture
def proxy(server, use_redis, cleanup):
    """Puts a `Proxy` between the locks and `server`."""
    proxy = cleanup.enter_context(Proxy(server.port))
    use_redis(proxy.url)
    return proxy


@pytest.fixture(params=MODES)
def lock(request):
    """`distributed_lock` on the name "a", in each mode."""
    return functools.partial(distributed_lock, **MODES[request.param])


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(256)
    yield pool
    pool.shutdown(wait=False, cancel_futures=True)
