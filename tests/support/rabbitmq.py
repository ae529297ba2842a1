"""A real RabbitMQ, with its own folder and its own epmd, all on free loopback ports."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from .servers import free_port, require
from .waiting import wait_until

# Debian's /usr/sbin/rabbitmq-server only switches to the system's user, and then runs this one.
_SEARCH_PATH = os.pathsep.join(["/usr/lib/rabbitmq/bin", os.environ["PATH"]])
_SPARE_THE_CPU = "+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none"


class RabbitMQ:
    def __init__(self):
        self._program = require(shutil.which("rabbitmq-server", path=_SEARCH_PATH), "RabbitMQ")
        self.folder = Path(tempfile.mkdtemp(prefix="redislock-rabbitmq-"))
        self.port = free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}//"
        epmd_port = str(free_port())
        self._environment = self._configure(epmd_port)
        self._epmd = subprocess.Popen(["epmd", "-address", "127.0.0.1", "-port", epmd_port])
        wait_until(lambda: _is_listening(int(epmd_port)))
        self._launch()

    def _configure(self, epmd_port):
        lines = [f"listeners.tcp.default = 127.0.0.1:{self.port}", "log.console = true"]
        (self.folder / "rabbitmq.conf").write_text("\n".join(lines) + "\n")
        (self.folder / "plugins").write_text("[].\n")
        (self.folder / "env.conf").touch()
        return {
            **os.environ,
            "HOME": str(self.folder),  # for Erlang's cookie
            "ERL_CRASH_DUMP_SECONDS": "0",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": epmd_port,
            "RABBITMQ_NODENAME": "tests@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "env.conf"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder / "logs"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                f"{_SPARE_THE_CPU} -start_epmd false -kernel inet_dist_use_interface {{127,0,0,1}}"
            ),
        }

    def _launch(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [self._program],
                env=self._environment,
                cwd=self.folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def ready(self):
        """It takes seconds to start, in which the caller can start other things."""
        wait_until(lambda: self.process.poll() is not None or _is_listening(self.port), 170, 0.1)
        assert self.process.poll() is None, (self.folder / "log").read_text()
        return self

    def restart(self):
        """In good order, so that it keeps the messages that it has taken."""
        self.process.terminate()
        self.process.wait(170)
        self._launch()
        self.ready()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._epmd.kill()
        self._epmd.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
