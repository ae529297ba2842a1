"""`REDISLOCK`, and what `manage.py check` says about it."""

import subprocess
import sys
from datetime import timedelta

import pytest
from django.core.checks import run_checks
from django.core.management import call_command
from django.core.management.base import SystemCheckError
from django_redis import get_redis_connection
from django_redis.pool import ConnectionFactory
from redis.cluster import RedisCluster

from django_redislock import (
    LockBusy,
    LockMisconfigured,
    LockUnavailable,
    conf,
    distributed_lock,
    get_lock,
)
from django_redislock.backends import get_backend
from django_redislock.redis_client.caches import topology_of_cache

from ..support.children import program_environment
from ..support.servers import cache_settings, free_port

LOCAL_MEMORY = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}
BUILT_IN = {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": "unix:///nowhere"}


def found(**options):
    return {message.id: message for message in run_checks(tags=["redislock"], **options)}


def test_no_setting_is_needed(server, settings):
    del settings.REDISLOCK
    with distributed_lock("a") as lease:
        assert server.client.get("lock:a") == lease.id.encode()
        assert get_lock("a").holders[0].ttl == 30


def test_the_prefix_is_not_the_caches(server, settings):
    settings.CACHES = {"default": {**settings.CACHES["default"], "KEY_PREFIX": "shop"}}
    settings.REDISLOCK = {"default": {"KEY_PREFIX": "mine/"}}
    with distributed_lock("a"):
        assert server.client.exists("mine/a")


def test_the_caches_own_options_have_no_effect(server, use_redis, settings):
    use_redis(
        server.url,
        SERIALIZER="django_redis.serializers.json.JSONSerializer",
        COMPRESSOR="django_redis.compressors.zlib.ZlibCompressor",
        IGNORE_EXCEPTIONS=True,
    )
    settings.CACHES = {"default": {**settings.CACHES["default"], "VERSION": 7}}
    with distributed_lock("a") as lease:
        assert server.client.get("lock:a") == lease.id.encode()
    server.kill()
    with pytest.raises(LockUnavailable):
        distributed_lock("a").acquire()


def test_each_alias_has_its_own_cache_and_defaults(server, start_redis, settings):
    other = start_redis()
    settings.CACHES = {**settings.CACHES, "locks": cache_settings(other.url)["default"]}
    settings.REDISLOCK = {"default": {}, "jobs": {"CACHE": "locks", "TTL": 90, "WAIT": 0}}
    with distributed_lock("a"), distributed_lock("a", using="jobs") as lease:
        assert other.client.get("lock:a") == lease.id.encode()
        assert get_lock("a", using="jobs").holders[0].ttl == 90
        with pytest.raises(LockBusy):
            distributed_lock("a", using="jobs").acquire()


@pytest.mark.parametrize(
    ("ttl", "seconds"), [("90.5", 90.5), (timedelta(hours=1), 3600), (None, 30)]
)
def test_values_may_come_from_the_environment(server, use_redis, ttl, seconds):
    use_redis(server.url, {"TTL": ttl, "WAIT": "inf", "STUCK_AFTER": "60", "REPLICAS": "0"})
    with distributed_lock("a"):
        assert get_lock("a").holders[0].ttl == seconds


@pytest.mark.parametrize(
    ("given", "replicas"), [(None, None), ("auto", None), (" AUTO", None), (0, 0), ("2", 2)]
)
def test_replicas_is_auto_or_a_number(settings, given, replicas):
    settings.REDISLOCK = {"default": {"REPLICAS": given}}
    assert conf.load("default").replicas == replicas


def test_a_location_works_whatever_the_cache_is(server, settings):
    settings.CACHES = {"default": {**LOCAL_MEMORY, "KEY_PREFIX": "v41"}}
    url = server.url
    for location in (url, [url, "unix:///replica"], f"{url}, unix:///replica", f"valkey{url[5:]}"):
        settings.REDISLOCK = {"default": {"LOCATION": location}}
        assert found(include_deployment_checks=True) == {}
        with distributed_lock("a") as lease:
            assert server.client.get("lock:a") == lease.id.encode()


@pytest.mark.parametrize("cache_first", [True, False])
def test_a_location_and_a_cache_with_one_url_keep_their_own_options(server, settings, cache_first):
    options = {"CONNECTION_POOL_KWARGS": {"client_name": "locks"}}
    settings.REDISLOCK = {"default": {"LOCATION": server.url, "OPTIONS": options}}
    if cache_first:
        get_redis_connection().ping()
    with distributed_lock("a"):
        assert "locks" in [client["name"] for client in server.client.client_list()]
    assert get_redis_connection().client_getname() is None


@pytest.mark.parametrize(
    ("options", "topology"),
    [
        ({"CLIENT_CLASS": "django_redis.client.ShardClient"}, "FixedServers"),
        (
            {"CONNECTION_FACTORY": "django_redislock.cluster.ClusterConnectionFactory"},
            "ClusterPrimaries",
        ),
        (
            {
                "CLIENT_CLASS": "django_redis.client.SentinelClient",
                "CONNECTION_FACTORY": "django_redis.pool.SentinelConnectionFactory",
                "SENTINELS": [("127.0.0.1", 1)],
            },
            "SentinelPrimary",
        ),
    ],
)
def test_a_location_takes_the_options_of_django_redis(settings, options, topology):
    settings.REDISLOCK = {"default": {"LOCATION": "redis://main/0", "OPTIONS": options}}
    assert type(topology_of_cache(conf.load("default"))).__name__ == topology


def test_a_password_is_not_in_the_configs_repr(settings):
    own = {"LOCATION": "redis://:secret@main/0", "OPTIONS": {"PASSWORD": "secret"}}
    settings.REDISLOCK = {"default": own}
    assert "secret" not in repr(conf.load("default"))


def test_an_unknown_alias_names_the_known_ones():
    with pytest.raises(
        LockMisconfigured, match=r"no alias 'jobs'\. Add it, or use one of: 'default'"
    ):
        distributed_lock("a", using="jobs").acquire()


@pytest.fixture
def no_server(use_redis):
    use_redis(f"redis://127.0.0.1:{free_port()}/0")


def assert_refused(message):
    with pytest.raises(LockMisconfigured) as on_use:
        distributed_lock("a").acquire()
    with pytest.raises(SystemCheckError) as on_check:
        call_command("check", "--tag", "redislock")
    assert message in str(on_use.value)
    assert message in str(on_check.value)


@pytest.mark.usefixtures("no_server")
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"TTL": 30}, 'write REDISLOCK = {"default": {"TTL": ...}}'),
        ({"default": "redis://host"}, "REDISLOCK['default'] must be a dict"),
        ([], "REDISLOCK must be a dict such as"),
        ({"default": {"ttl": 30}}, "no setting 'ttl'. Did you mean 'TTL'?"),
        ({"default": {"URL": "x"}}, "no setting 'URL'. Use: BACKEND, CACHE"),
        ({"default": {"TTL": "soon"}}, "TTL must be a number of seconds"),
        ({"default": {"TTL": "nan"}}, "TTL must be a number of seconds"),
        ({"default": {"TTL": "inf"}}, "TTL must be finite"),
        ({"default": {"WAIT": -1}}, "WAIT must be at least 0"),
        ({"default": {"STUCK_AFTER": ""}}, "STUCK_AFTER must be a number of seconds"),
        ({"default": {"REPLICAS": -1}}, "REPLICAS must be a whole number from 0"),
        ({"default": {"LOCATION": ""}}, "LOCATION must be a URL such as"),
        ({"default": {"LOCATION": []}}, "LOCATION must be a URL such as"),
        ({"default": {"LOCATION": "127.0.0.1:1"}}, "LOCATION must be a URL such as"),
        ({"default": {"LOCATION": "http://x"}}, "a LOCATION of its own, whose settings are faulty"),
        ({"default": {"LOCATION": "unix:///x", "CACHE": "default"}}, "Keep one of them"),
        ({"default": {"OPTIONS": {"PASSWORD": "x"}}}, "OPTIONS needs a LOCATION"),
        ({"default": {"LOCATION": "unix:///x", "OPTIONS": "x"}}, "OPTIONS must be a dict"),
        ({"default": {"LOCATION": "unix:///x", "OPTIONS": {"db": 1}}}, "would ignore"),
        ({"default": {"NAMESPACE": "shop"}}, "NAMESPACE 'shop' cannot be imported"),
        ({"default": {"NAMESPACE": "os.sep"}}, "NAMESPACE 'os.sep' is not a function"),
        ({"default": {"KEY_PREFIX": 1}}, "KEY_PREFIX must be text"),
        ({"default": {"CACHE": "locks"}}, "'locks', which is not in CACHES"),
        ({"default": {"BACKEND": "no.Such"}}, "BACKEND 'no.Such' cannot be imported"),
        ({"default": {"BACKEND": "django_redis.cache.RedisCache"}}, "is not a lock backend"),
    ],
)
def test_a_faulty_setting_is_refused_on_use_and_by_check(settings, setting, message):
    settings.REDISLOCK = setting
    assert_refused(message)


@pytest.mark.parametrize(
    ("cache", "message"),
    [
        ({"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}, "LocMemCache, not Redis"),
        ({"BACKEND": "django.core.cache.backends.dummy.DummyCache"}, "DummyCache, not Redis"),
        ({"backend": "django_redis.cache.RedisCache"}, "it has no 'BACKEND'"),
        ("unix:///nowhere", "CACHES['default'] must be a dict"),
        ({**BUILT_IN, "LOCATION": []}, "'LOCATION' is missing or empty"),
        (cache_settings([])["default"], "'LOCATION' is missing or empty"),
        ({**BUILT_IN, "OPTIONS": {"CLIENT_CLASS": "x"}}, "'CLIENT_CLASS'. Take it out of OPTIONS"),
        ({"BACKEND": "no.Such"}, "whose settings are faulty"),
        ({"BACKEND": "django_redis.cache.RedisCache"}, "whose settings are faulty"),
        (cache_settings("127.0.0.1:1")["default"], "whose settings are faulty"),
    ],
)
def test_a_cache_that_is_not_a_redis_is_refused_on_use_and_by_check(settings, cache, message):
    settings.CACHES = {"default": cache}
    settings.REDISLOCK = {}
    assert_refused(message)


@pytest.mark.usefixtures("no_server")
def test_check_reports_every_faulty_alias(settings):
    settings.REDISLOCK = {"default": {}, "one": {"TTL": -1}, "two": {"CACHE": "missing"}}
    with pytest.raises(SystemCheckError, match=r"(?s)\['one'\].*\['two'\].*2 issues"):
        call_command("check", "--tag", "redislock")


@pytest.mark.usefixtures("no_server")
@pytest.mark.parametrize(
    ("prefix", "warns"), [("lock:jobs:", True), ("lock:", False), ("j:", False)]
)
def test_check_warns_of_a_prefix_inside_another(settings, prefix, warns):
    settings.REDISLOCK = {"default": {}, "jobs": {"KEY_PREFIX": prefix}}
    assert list(found()) == ["django_redislock.W001"] * warns


def test_prefixes_on_different_servers_may_overlap(settings):
    settings.REDISLOCK = {
        "default": {"LOCATION": "unix:///one"},
        "jobs": {"LOCATION": "unix:///other", "KEY_PREFIX": "lock:jobs:"},
    }
    assert found() == {}


@pytest.mark.usefixtures("no_server")
def test_check_warns_when_there_is_no_default_alias(settings):
    settings.REDISLOCK = {"locks": {}}
    assert list(found()) == ["django_redislock.W002"]


def test_the_deploy_check_refuses_the_fake_backend(redislock):
    assert found() == {}
    with pytest.raises(SystemCheckError, match=r"E003.*FakeBackend"):
        call_command("check", "--deploy", "--tag", "redislock")


@pytest.mark.usefixtures("no_server")
@pytest.mark.parametrize("setting", [[], {"default": {"TTL": -1}}])
def test_the_deploy_check_reports_a_fault_once(settings, setting):
    settings.REDISLOCK = setting
    assert len(run_checks(tags=["redislock"], include_deployment_checks=True)) == 1


def test_without_redis_the_error_has_lines_to_paste(settings):
    settings.CACHES, settings.REDISLOCK = {"default": LOCAL_MEMORY}, {}
    message = found()["django_redislock.E002"].msg
    without_redis, with_redis = (line.strip() for line in message.splitlines() if " = " in line)
    for line, backend in ((without_redis, "DatabaseBackend"), (with_redis, "RedisBackend")):
        exec(line, pasted := {})
        settings.REDISLOCK = pasted["REDISLOCK"]
        assert found(include_deployment_checks=True) == {}
        assert type(get_backend()).__name__ == backend


class OwnClusterFactory(ConnectionFactory):
    def connect(self, url):
        return RedisCluster.from_url(url)


class OwnLazyClusterFactory(ConnectionFactory):
    def connect(self, url):
        return RedisCluster.__new__(RedisCluster)


@pytest.mark.parametrize("factory", ["OwnClusterFactory", "OwnLazyClusterFactory"])
def test_another_cluster_factory_is_refused_with_the_name_of_ours(server, use_redis, factory):
    use_redis(server.url, CONNECTION_FACTORY=f"{__name__}.{factory}")
    assert_refused("Set CONNECTION_FACTORY to 'django_redislock.cluster.ClusterConnectionFactory'")


def test_an_option_that_no_connection_takes_is_refused(use_redis, settings):
    url, options = f"redis://127.0.0.1:{free_port()}/0", {"ssl_cert_reqs": None}
    use_redis(url, CONNECTION_POOL_KWARGS=options)
    assert_refused("'ssl_cert_reqs'")
    cluster = "django_redislock.cluster.ClusterConnectionFactory"
    use_redis(url, CONNECTION_POOL_KWARGS=options, CONNECTION_FACTORY=cluster)
    assert_refused("'ssl_cert_reqs'")
    own = {"LOCATION": url, "OPTIONS": {"CONNECTION_POOL_KWARGS": options}}
    settings.REDISLOCK = {"default": own}
    assert_refused("needs a rediss:// URL")
    settings.REDISLOCK = {"default": {**own, "LOCATION": url.replace("redis:", "rediss:")}}
    assert found() == {}


WATCH_THE_NETWORK = """
import sys, threading

attempts = []
sys.addaudithook(lambda event, args: event == "socket.connect" and attempts.append(args))
"""


def run_watched(program):
    ending = "print('connections:', len(attempts), 'threads:', threading.active_count())"
    command = [sys.executable, "-c", "\n".join([WATCH_THE_NETWORK, *program, ending])]
    return subprocess.check_output(command, env=program_environment(), text=True).splitlines()


@pytest.mark.slow
@pytest.mark.usefixtures("no_server")
def test_check_needs_no_server():
    assert run_watched(
        [
            "from django.core import management",
            "management.execute_from_command_line(['', 'check'])",
        ]
    ) == ["System check identified no issues (0 silenced).", "connections: 0 threads: 1"]


@pytest.mark.slow
@pytest.mark.usefixtures("no_server")
def test_importing_and_decorating_read_no_settings_and_open_nothing():
    assert run_watched(
        [
            "from django_redislock import *",
            "distributed_lock('order:{pk}')(lambda pk: None)",
            "from django.conf import settings",
            "print(settings.configured)",
        ]
    ) == ["False", "connections: 0 threads: 1"]
