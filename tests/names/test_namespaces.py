"""NAMESPACE keeps tenants' locks apart."""

import asyncio
import contextlib
import contextvars

import pytest
from asgiref.sync import async_to_sync
from django.core.checks import run_checks
from django.db import connection

from django_redislock import (
    LockBusy,
    LockMisconfigured,
    LockNameTooLong,
    distributed_lock,
    force_release,
    get_lock,
)
from django_redislock.testing import fake_locks, held_elsewhere

from ..support.web import taken

_tenant = contextvars.ContextVar("tenant", default="")
current_tenant = _tenant.get
NAMESPACE = f"{__name__}.current_tenant"


@contextlib.contextmanager
def tenant(name):
    token = _tenant.set(name)
    try:
        yield
    finally:
        _tenant.reset(token)


@pytest.fixture
def _tenants():
    with fake_locks(NAMESPACE=NAMESPACE, WAIT=0):
        yield


def run_job_as(name):
    with tenant(name):
        return distributed_lock("job", on_busy="skip")(lambda: "ran")()


def serve(parent):
    for name in ("acme", "globex"):
        parent.send(run_job_as(name))


def test_a_tenant_excludes_only_itself_in_another_process(server, use_redis, spawn):
    use_redis(server.url, {"NAMESPACE": NAMESPACE})
    with tenant("acme"), distributed_lock("job") as lease:
        assert server.client.get("lock:acme:job") == lease.id.encode()
        child = spawn(serve)
        assert [child.recv(), child.recv()] == [None, "ran"]


@pytest.mark.usefixtures("_tenants")
class TestWithTenants:
    def test_a_scope_reenters_only_its_own_tenants_lock(self):
        lock = distributed_lock(["b", "a"])
        with tenant("acme"), lock as outer, lock, tenant("globex"), lock, tenant(""), lock:
            assert outer.names == ("acme:a", "acme:b")
            assert taken() == ["a", "acme:a", "acme:b", "b", "globex:a", "globex:b"]
        assert taken() == []

    def test_each_task_has_its_own_tenant(self):
        async def work(name):
            with tenant(name):
                async with distributed_lock("job") as lease:
                    return lease.name

        async def both():
            return await asyncio.gather(work("acme"), work("globex"))

        assert asyncio.run(both()) == ["acme:job", "globex:job"]

    def test_held_elsewhere_holds_the_current_tenants_lock(self):
        with tenant("acme"), held_elsewhere("job"):
            with pytest.raises(LockBusy):
                distributed_lock("job").acquire()
            assert run_job_as("globex") == "ran"

    def test_operators_use_whole_names_whatever_the_tenant(self):
        with tenant("acme"), held_elsewhere("job"), tenant("globex"):
            assert get_lock("job") is None
            assert get_lock("acme:job").name == "acme:job"
            assert len(force_release("acme:job")) == 1

    @pytest.mark.parametrize("result", [None, 7])
    def test_a_result_that_is_not_text_takes_no_lock(self, result):
        with pytest.raises(LockMisconfigured, match="It must return text"):
            run_job_as(result)
        assert taken() == []

    def test_the_namespace_counts_toward_the_length(self):
        with pytest.raises(LockNameTooLong):
            run_job_as("x" * 1021)


def test_a_task_sees_the_tenant_on_its_database_connection(monkeypatch):
    monkeypatch.setattr(connection, "schema_name", "acme", raising=False)

    async def work():
        async with distributed_lock("job") as lease:
            return lease.name

    with fake_locks(NAMESPACE=lambda: getattr(connection, "schema_name", "public")):
        assert async_to_sync(work)() == "acme:job"


def tenant_key(key, prefix, version):
    return f"{current_tenant()}:{key}"


@pytest.mark.parametrize("own_server", [False, True])
def test_a_key_function_is_an_error_until_a_namespace_is_chosen(server, settings, own_server):
    cache = {**settings.CACHES["default"], "KEY_FUNCTION": f"{__name__}.tenant_key"}
    given = {"LOCATION": server.url} if own_server else {}
    settings.CACHES, settings.REDISLOCK = {"default": cache}, {"default": given}
    with pytest.raises(LockMisconfigured, match=r"KEY_FUNCTION.*Set NAMESPACE") as caught:
        run_job_as("acme")
    assert [message.msg for message in run_checks(tags=["redislock"])] == [str(caught.value)]
    for choice, name in (("", "job"), (NAMESPACE, "acme:job"), (current_tenant, "acme:job")):
        settings.REDISLOCK = {"default": {**given, "NAMESPACE": choice}}
        assert run_checks(tags=["redislock"]) == []
        with tenant("acme"), distributed_lock("job") as lease:
            assert lease.name == name
