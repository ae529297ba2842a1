"""Errors that pass turn no feature off, and reach the caller as ours."""

import contextlib
import threading

import pytest
import redis

from django_redislock import LockUnavailable, distributed_lock
from django_redislock.backends import get_backend
from django_redislock.contract.messages import Slow
from django_redislock.redis_client.subscriber import Subscriber
from django_redislock.redis_client.wire import identify
from django_redislock.utils.clock import monotonic
from django_redislock.utils.coroutines import run_blocking

from ..support.deployments import await_replicas, start_replica
from ..support.locks import calls, is_free, leftovers
from ..support.waiting import wait_until


@contextlib.contextmanager
def another_clients_slow_script(server):
    def run():
        with contextlib.suppress(redis.ResponseError), redis.Redis.from_url(server.url) as client:
            client.eval("for i = 1, 2e9 do end", 0)

    def is_busy():
        try:
            return not server.client.ping()
        except redis.ResponseError:
            return True

    server.client.config_set("lua-time-limit", 1)
    (thread := threading.Thread(target=run)).start()
    wait_until(is_busy)
    try:
        yield
    finally:
        server.client.script_kill()
        thread.join()


@pytest.mark.slow
def test_busy_does_not_turn_waiting_for_replicas_off(server, start_redis):
    server.client.config_set("repl-diskless-sync-delay", 0)
    start_replica(start_redis, server)
    await_replicas(server, 1)
    assert is_free()
    with another_clients_slow_script(server), pytest.raises(LockUnavailable, match="BUSY"):
        is_free()
    server.client.config_resetstat()
    with distributed_lock("a"):
        assert calls(server.client, "wait") > 0


def test_busy_is_not_taken_for_a_refusal_of_info_or_subscribe(server):
    backend = get_backend()
    [primary] = backend.topology.by_server()
    with contextlib.closing(primary.connect()) as early, another_clients_slow_script(server):
        with pytest.raises(Slow):
            run_blocking(identify(early, monotonic))
        with pytest.raises(Slow):
            Subscriber(early, b"news")
        with pytest.raises(Slow):
            list(backend.examine())


@pytest.mark.parametrize("database", [0, 1], ids=["a command", "SELECT"])
def test_a_process_that_starts_while_redis_is_busy_lacks_nothing(
    server, use_redis, threads, database
):
    use_redis(server.url.removesuffix("0") + str(database))
    with another_clients_slow_script(server):
        taking = threads.submit(distributed_lock("a", wait=30).acquire)
        with pytest.raises(LockUnavailable, match="BUSY"):
            is_free("b")
    lease = taking.result()
    wait_until(server.client.pubsub_channels, 10)
    [listener] = get_backend()._listeners.values()
    assert listener.link.identity.run_id == server.client.info("server")["run_id"]
    lease.release()


class Vault(redis.CredentialProvider):
    is_down = False

    def get_credentials(self):
        if self.is_down:
            raise KeyError("no token")
        return "app", "secret"


def test_a_credential_provider_that_raises_is_an_outage(server, use_redis):
    server.client.execute_command("ACL SETUSER app on >secret ~* &* +@all")
    vault = Vault()
    use_redis(server.url, CONNECTION_POOL_KWARGS={"credential_provider": vault})
    with distributed_lock("a"):
        vault.is_down = True
        server.client.client_kill_filter(_type="normal", user="app")
    with pytest.raises(LockUnavailable, match="KeyError: 'no token'") as caught:
        is_free("b")
    assert isinstance(caught.value.__cause__, KeyError)
    vault.is_down = False
    wait_until(lambda: leftovers(server.client) == [])
    assert is_free()
