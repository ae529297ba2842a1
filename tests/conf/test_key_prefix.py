"""Locks must not follow a cache's KEY_PREFIX, which may change with each release."""

import json
import re

import pytest
from django.core.management import call_command
from django.core.management.base import SystemCheckError

from django_redislock import LockMisconfigured, distributed_lock
from django_redislock.testing import fake_locks


@pytest.fixture
def deploy(server, settings):
    def deploy(prefix):
        settings.CACHES = {"default": {**settings.CACHES["default"], "KEY_PREFIX": prefix}}

    return deploy


def check():
    call_command("check", "--tag", "redislock")


def error_of_check():
    with pytest.raises(SystemCheckError, match=r"E002.*has a KEY_PREFIX") as caught:
        check()
    return str(caught.value)


@pytest.mark.parametrize("prefix", ["v41", 'the "new" shop\\'])
def test_the_error_has_a_line_to_paste_that_keeps_the_keys(server, settings, deploy, prefix):
    deploy(prefix)
    settings.REDISLOCK = {}
    settings.REDISLOCK = json.loads(re.search(r"REDISLOCK = (\{.*\})", error_of_check())[1])
    deploy("v42")
    check()
    with distributed_lock("a"):
        assert server.client.exists(f"{prefix}:lock:a")


def test_an_alias_with_other_options_is_told_what_to_add(settings, deploy):
    deploy("v41")
    settings.REDISLOCK = {"default": {"KEY_PREFIX": "lock:"}, "jobs": {"TTL": 5}}
    assert re.search(r"""REDISLOCK\['jobs'\].*Add "KEY_PREFIX": "v41:lock:" """, error_of_check())


def test_a_process_that_runs_no_checks_is_refused_too(deploy):
    deploy("v41")
    with pytest.raises(LockMisconfigured, match='"v41:lock:"'):
        distributed_lock("a").acquire()


def test_locks_that_do_not_use_the_cache_need_no_prefix(server, settings, deploy):
    deploy("v41")
    with fake_locks():
        check()
    settings.REDISLOCK = {"default": {"LOCATION": server.url}}
    with distributed_lock("a"):
        assert server.client.exists("lock:a")
