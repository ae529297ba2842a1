"""Real servers on free loopback ports."""

import collections
import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from django_redislock.contract.messages import GRACE

from .waiting import wait_until

PROGRAM = os.environ.get("REDIS_SERVER") or "redis-server"

# Below the ports that the system hands out, so no connection takes one while its server is
# down. The range is no wider than the distance between a Cluster node's two ports.
_PORTS = range(20_000, 30_000)
_claims = collections.deque()


def require(found, what):
    """Skip without a program. CI sets REQUIRE_SERVERS, which makes that a failure."""
    if not found:
        stop = pytest.fail if os.environ.get("REQUIRE_SERVERS") else pytest.skip
        stop(f"{what} is not installed")
    return found


def free_port():
    """A TCP port that no other test is given. Holding its UDP twin is the claim to it."""
    if len(_claims) > 100:
        _claims.popleft().close()
    claim = socket.socket(type=socket.SOCK_DGRAM)
    _claims.append(claim)
    for _ in _PORTS:
        address = ("127.0.0.1", secrets.choice(_PORTS))
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(address)
            claim.bind(address)
            return address[1]
    raise RuntimeError("No port is free.")


def cache_settings(location, **options):
    cache = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": location, "OPTIONS": options}
    return {"default": cache}


class Nursery:
    """Plain servers, started ahead: one that has only just started pauses its first grant."""

    def __init__(self, size=8):
        self._size, self._servers = size, collections.deque()

    def take(self):
        while len(self._servers) < self._size:
            self._servers.append(RedisServer())
            self._servers[-1].freeze()  # it ages all the same, and dozens that idle add up
        server = self._servers.popleft()
        server.thaw()
        return server.grown_up()

    def close(self):
        while self._servers:
            self._servers.pop().__exit__()


class RedisServer:
    """`config` holds lines of redis.conf."""

    def __init__(self, *config, sentinel=False, port=None):
        self.program = require(shutil.which(PROGRAM), PROGRAM)
        self.folder = Path(tempfile.mkdtemp(prefix="redislock-"))
        self.config, self.sentinel = config, sentinel
        for _ in range(5):  # another program may take the port first
            self.port = port or free_port()
            self.url = f"redis://127.0.0.1:{self.port}/0"
            self.caches = cache_settings(self.url)
            self.client = redis.Redis(
                "127.0.0.1", self.port, socket_timeout=10, retry=Retry(NoBackoff(), 1), protocol=2
            )
            if self.start():
                return
        raise RuntimeError((self.folder / "log").read_text())

    def start(self):
        lines = [f"port {self.port}", "bind 127.0.0.1", f"dir {self.folder}", *self.config]
        if not self.sentinel:
            lines.insert(0, 'save ""')
        (self.folder / "redis.conf").write_text("\n".join(lines) + "\n")
        command = [self.program, self.folder / "redis.conf", *["--sentinel"] * self.sentinel]
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        wait_until(lambda: self.process.poll() is not None or self._answers())
        return self.process.poll() is None

    def _answers(self):
        try:
            return self.client.info("server")["process_id"] == self.process.pid
        except redis.RedisError:
            return False

    def grown_up(self):
        """Wait until it has been up for longer than the grace. Its uptime is in whole seconds."""

        def age():
            info = self.client.info("server")
            return info["uptime_in_seconds"] - 1 + info["server_time_usec"] / 1e6 % 1

        wait_until(lambda: age() > GRACE, pause=0.05)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        """It loads its last snapshot, if it has one."""
        self.kill()
        assert self.start()

    def restart_empty(self):
        (self.folder / "dump.rdb").unlink(missing_ok=True)
        self.restart()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.kill()
        self.client.close()
        shutil.rmtree(self.folder, ignore_errors=True)
