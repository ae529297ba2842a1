"""A Redis for the demos: the one in REDIS_URL, else a temporary one."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import redis

_HOST = "127.0.0.1"
_START_SECONDS = 30


@contextlib.contextmanager
def redis_url() -> Iterator[str]:
    """Give a server's URL, and stop the server afterwards if it was started here."""
    if url := os.environ.get("REDIS_URL"):
        print("Using the Redis in REDIS_URL.", flush=True)
        _check(url)
        yield url
        return
    port = _free_port()
    if program := shutil.which("redis-server"):
        print("Using a temporary redis-server.", flush=True)
        command = [program, "--bind", _HOST, "--port", str(port), "--save", ""]
    else:
        print("redis-server is not installed, so fakeredis stands in for it.", flush=True)
        command = [sys.executable, os.path.abspath(__file__), str(port)]
    with tempfile.TemporaryDirectory() as folder:
        server = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        try:
            _wait_for(server, port)
            yield f"redis://{_HOST}:{port}/0"
        finally:
            server.kill()
            server.wait()


def _check(url: str) -> None:
    try:
        with redis.Redis.from_url(url, socket_timeout=5, socket_connect_timeout=5) as client:
            client.ping()
    except (redis.RedisError, ValueError) as error:
        sys.exit(f"REDIS_URL does not work: {error}\nCorrect it, or unset it to get a server.")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return int(probe.getsockname()[1])


def _wait_for(server: "subprocess.Popen[bytes]", port: int) -> None:
    give_up_at = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < give_up_at:
        with contextlib.suppress(OSError), socket.create_connection((_HOST, port), timeout=1):
            return
        time.sleep(0.02)
    sys.exit(f"The temporary Redis did not start on port {port}.")


def _serve_fakeredis(port: int) -> None:
    from fakeredis import TcpFakeServer

    with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C reaches this process too
        TcpFakeServer((_HOST, port)).serve_forever()


if __name__ == "__main__":
    _serve_fakeredis(int(sys.argv[1]))
