"""Real processes that run a function of a test module."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from django.conf import settings
from django.db import connections
from django.test import override_settings

ROOT = Path(__file__).parents[2]

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.support.child_setup", "pytest", "tests.support.children"])


def lock_settings():
    return {name: getattr(settings, name) for name in ("CACHES", "REDISLOCK", "LOCK_DATABASE")}


def program_environment(**more_settings):
    """For subprocess: `python -m django ...` then sees this test's servers."""
    return {
        **os.environ,
        "DJANGO_SETTINGS_MODULE": "tests.settings",
        "LOCK_TEST_SETTINGS": json.dumps({**lock_settings(), **more_settings}),
        "PYTHONPATH": str(ROOT),
    }


class Child:
    """Runs `function(parent, *args)`, where `parent` is a pipe with send() and recv().

    What the function returns is sent last.
    """

    def __init__(self, function, *args, **more_settings):
        self._pipe, theirs = context.Pipe()
        overrides = {**lock_settings(), **more_settings}
        self.process = context.Process(target=_run, args=(theirs, overrides, function, args))
        self.process.start()
        self.pid = self.process.pid
        theirs.close()

    def send(self, message=None):
        self._pipe.send(message)

    def has_sent(self):
        return self._pipe.poll()

    def recv(self, seconds=60):
        assert self._pipe.poll(seconds), f"the child sent nothing in {seconds} s"
        message = self._pipe.recv()
        assert not isinstance(message, _Crash), message
        return message

    def ask(self, message=None):
        self.send(message)
        return self.recv()

    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join()


class OtherRelease(Child):
    """A child that imports django_redislock from the folder `code`, and has no other app."""

    def __init__(self, code, function, *args):
        self._pipe, theirs = context.Pipe()
        program = f"from {__name__} import run_alone; run_alone({theirs.fileno()})"
        self.process = subprocess.Popen(
            [sys.executable, "-c", program],
            cwd=code,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            pass_fds=[theirs.fileno()],
        )
        self.pid = self.process.pid
        theirs.close()
        self.send(lock_settings())
        self.send((function, args))
        assert Path(self.recv()).parents[1] == Path(code).resolve()

    def kill(self):
        self.process.kill()
        self.process.wait()


def run_alone(descriptor):
    parent = Connection(descriptor)
    settings.configure(**parent.recv(), USE_I18N=False)
    function, args = parent.recv()
    parent.send(sys.modules["django_redislock"].__file__)
    _report(parent, function, args)


class _Crash(str):
    pass


def _run(parent, overrides, function, args):
    from . import child_setup  # noqa: F401

    override_settings(**overrides).enable()
    if settings.LOCK_DATABASE:
        connections.settings["locks"] = settings.LOCK_DATABASE
    _report(parent, function, args)


def _report(parent, function, args):
    try:
        parent.send(function(parent, *args))
    except Exception:
        parent.send(_Crash(traceback.format_exc()))
