"""A queue with its servers, its real workers and a sender."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ...support.children import program_environment
from ...support.postgres import Postgres
from ...support.rabbitmq import RabbitMQ
from ...support.servers import RedisServer, cache_settings
from ...support.waiting import wait_until

BROKERS = ("redis", "classic", "quorum")


class Program(subprocess.Popen):
    def __init__(self, arguments, log, settings, code=None):
        """`code` is a folder with another version of the package."""
        self.log = log
        self.name = log.stem
        environment = program_environment(**settings)
        environment["C_FORCE_ROOT"] = "1"  # or Celery refuses pickle to root, as in a container
        if code:
            environment["PYTHONPATH"] = os.pathsep.join([str(code), environment["PYTHONPATH"]])
        is_sender = arguments[0].endswith("sender")
        with log.open("w") as output:
            super().__init__(
                [sys.executable, "-m", *arguments],
                env=environment,
                cwd=log.parent,
                stdin=subprocess.PIPE if is_sender else subprocess.DEVNULL,
                stdout=subprocess.PIPE if is_sender else output,
                stderr=output,
                text=True,
                start_new_session=True,
            )

    def call(self, name, /, *args, **kwargs):
        """For a sender."""
        print(json.dumps([name, args, kwargs]), file=self.stdin, flush=True)
        answer = self.stdout.readline()
        assert answer, self.log.read_text()
        return json.loads(answer)

    def crash(self):
        """Its children too."""
        if self.returncode is None:
            os.killpg(self.pid, signal.SIGKILL)
            self.wait()
        for pipe in filter(None, [self.stdin, self.stdout]):
            pipe.close()


class Site(contextlib.ExitStack):
    """`code` is a folder with another version of the package, for all its programs."""

    project = None
    _ready = None  # what a worker logs

    def __init__(self, code=None):
        super().__init__()
        self._code = code
        self._numbers = itertools.count()
        self.workers = []

    def __enter__(self):
        try:
            self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="redislock-")))
            self.locks = self.enter_context(RedisServer())
            self.board = self.enter_context(RedisServer())
            self.settings = {
                "CACHES": cache_settings(self.locks.url),
                "REDISLOCK": {},
                "LOCK_DATABASE": None,
                "BOARD_URL": self.board.url,
                "INSTALLED_APPS": ["django_redislock"],
                "MIDDLEWARE": [],
            }
            self._start_broker()
            self.sender = self.start_sender()
            self.locks.grown_up()
        except BaseException:
            self.close()
            raise
        return self

    def start_sender(self, code=None):
        return self._start("sender", [f"{__package__}.sender", self.project], code)

    def _start(self, kind, arguments, code=None):
        log = self.folder / f"{kind}-{next(self._numbers)}.log"
        arguments = [argument.replace("{name}", log.stem) for argument in arguments]
        program = Program(arguments, log, self.settings, code or self._code)
        self.callback(program.crash)
        return program

    def start_worker(self, pool="prefork", concurrency=2, options=(), code=None):
        worker = self._start("worker", [*self._worker_command(pool, concurrency), *options], code)
        self.workers.append(worker)
        return worker

    def await_workers(self):
        for worker in self.workers:
            wait_until(lambda w=worker: w.poll() is not None or self._is_ready(w), 120, pause=0.1)

    def _is_ready(self, worker):
        return self._ready in worker.log.read_text()

    def stacks(self):
        """Where each worker's main process is, and what it has logged last."""
        living = [worker for worker in self.workers if worker.poll() is None]
        for worker in living:
            worker.send_signal(signal.SIGUSR2)
        time.sleep(1)
        return "\n".join(worker.log.read_text()[-8000:] for worker in living)

    def request(self, kind, name, **details):
        return self.sender.call("request", kind, name, **details)

    def history(self, event=None, job=None):
        events = map(json.loads, self.board.client.lrange("history", 0, -1))
        return [e for e in events if event in (None, e["event"]) and job in (None, e.get("job"))]

    def await_events(self, event, job=None, count=1):
        wait_until(lambda: len(self.history(event, job)) >= count, 120, pause=0.05)
        return self.history(event, job)

    def let_go(self, job, runs=1):
        self.board.client.rpush(f"go {job}", *[1] * runs)


class CelerySite(Site):
    project = f"{__package__}.celery_project"
    _ready = " ready."

    def __init__(self, broker="redis", code=None):
        super().__init__(code)
        self.broker_kind = broker

    def _start_broker(self):
        if self.broker_kind == "redis":
            self.broker = self.enter_context(RedisServer("appendonly yes"))
        else:
            self.broker = self.enter_context(RabbitMQ()).ready()
        self.settings.update(BROKER=self.broker_kind, BROKER_URL=self.broker.url)

    def _worker_command(self, pool, concurrency):
        quiet = ["--without-mingle", "--without-gossip", "--without-heartbeat"]
        command = ["celery", "-A", self.project, "worker", "--loglevel=INFO", "-n", "{name}@tests"]
        return [*command, f"--pool={pool}", f"--concurrency={concurrency}", *quiet]

    def restart_broker(self):
        self.broker.restart()

    def deliver_what_is_held(self):
        return self.sender.call("deliver_what_is_held")


class DjangoSite(Site):
    project = f"{__package__}.django_project"
    _ready = "Starting worker"

    def _start_broker(self):
        self.broker = self.enter_context(Postgres())
        self.settings.update(
            INSTALLED_APPS=["django_redislock", "django_tasks_db"],
            TASKS={"default": {"BACKEND": "django_tasks_db.DatabaseBackend", "QUEUES": []}},
            DATABASES={"default": self.broker.entry},
        )
        migration = self._start("migrate", ["django", "migrate", "--skip-checks"])
        assert migration.wait(120) == 0, migration.log.read_text()

    def _worker_command(self, pool, concurrency):
        command = ["django", "db_worker", "--queue-name=*", "--worker-id={name}", "--interval=0.2"]
        return [*command, "--no-reload", "--no-startup-delay", "--skip-checks"]

    def restart_broker(self):
        self.broker.crash()
        time.sleep(1)
        self.broker.start()

    def deliver_what_is_held(self):
        living = [worker.name for worker in self.workers if worker.poll() is None]
        return self.sender.call("deliver_what_is_held", living)
