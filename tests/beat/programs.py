"""Real `celery beat` and `celery worker` processes."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys

from celery import Celery

from ..support.children import program_environment
from ..support.waiting import wait_until


class Program(subprocess.Popen):
    def __init__(self, arguments, log, settings, code, project):
        self.log = log
        command = [sys.executable, "-m", "celery", "-A", project, *arguments]
        environment = program_environment(**settings)
        if code:
            environment["PYTHONPATH"] = os.pathsep.join([str(code), environment["PYTHONPATH"]])
        with log.open("w") as output:
            super().__init__(
                [*command, "--loglevel", "INFO"],
                env=environment,
                cwd=log.parent,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def signal_all(self, number):
        """Its children too."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def crash(self):
        if self.returncode is None:
            self.signal_all(signal.SIGKILL)
            self.wait()

    def await_log(self, text):
        wait_until(lambda: text in self.log.read_text() or self.poll() is not None, 60)
        assert text in self.log.read_text(), self.log.read_text()
        return self


def gaps(ticks):
    return [later["at"] - earlier["at"] for earlier, later in itertools.pairwise(ticks)]


class Site:
    """A broker, and the programs that use it."""

    def __init__(self, broker, folder, cleanup):
        self.broker, self.folder, self._cleanup = broker, folder, cleanup
        self._numbers = itertools.count()
        self.settings = {"CELERY_BROKER_URL": broker.url, "CELERY_RESULT_EXPIRES": None}
        self.client = Celery(broker=broker.url, set_as_current=False, fixups=[])
        cleanup.callback(self.client.close)

    def start(self, *arguments, code=None, project="tests.beat.project", **settings):
        """`code` is a folder with another release of the package."""
        log = self.folder / f"{arguments[0]}-{next(self._numbers)}.log"
        program = Program(arguments, log, {**self.settings, **settings}, code, project)
        self._cleanup.callback(program.crash)
        return program

    def start_beat(self, file, entries, **settings):
        # Or it would sleep through shortened minutes, and take 5 s to see a changed row.
        settings.update(ENTRIES=entries, CELERY_BEAT_MAX_LOOP_INTERVAL=0.25)
        return self.start("beat", "--schedule", file, **settings)

    def start_beats(self, files, entries, **settings):
        beats = [self.start_beat(file, entries, **settings) for file in files]
        return [beat.await_log("beat: Starting") for beat in beats]

    def start_worker(self, pool, concurrency=3, **settings):
        quiet = ("--without-mingle", "--without-gossip", "--without-heartbeat")
        return self.start("worker", "--pool", pool, "-c", str(concurrency), *quiet, **settings)

    def events(self, name):
        return [json.loads(event) for event in self.broker.client.lrange(name, 0, -1)]

    def await_events(self, name, count=1):
        wait_until(lambda: self.broker.client.llen(name) >= count, 60)
        return self.events(name)

    def await_more(self, name, count=1):
        return self.await_events(name, len(self.events(name)) + count)

    def outcome(self, task):
        """What it returned, or the name of its error. A client of Celery's would subscribe."""

        def finished():
            meta = json.loads(self.broker.client.get(f"celery-task-meta-{task.id}") or "{}")
            return meta.get("status") in ("SUCCESS", "FAILURE") and meta

        meta = wait_until(finished, 60)
        return meta["result"]["exc_type"] if meta["status"] == "FAILURE" else meta["result"]

    def let_go(self, name):
        self.broker.client.rpush(f"go {name}", 1)
