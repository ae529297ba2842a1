"""The process that asks for work, as a web server would.

It reads a call of one of its functions, or of its project's, from each line, and answers in one.
"""

import contextlib
import itertools
import json
import random
import sys
import threading
import time
from importlib import import_module

from django.db import connections

from django_redislock import LockError, distributed_lock, resume

from . import jobs

PER_SECOND = 2
KINDS = {"retry": 4, "limited": 2, "skip": 3, "unique": 6, "delayed": 3, "handed": 1, "long": 0.2}
MERGING = ("unique", "delayed")


class Sender:
    def __init__(self, project):
        self.project = project
        self._numbers = itertools.count()
        self._stop = threading.Event()
        self._stream = None

    def request(self, kind, name, seconds=0, special=False, job=None, **options):
        """Returns the id of its result, if it has sent a message."""
        own_part = "special" * special if kind in MERGING else next(self._numbers)
        job = job or f"{kind} {name} {own_part}".strip()
        seen = self.project.SEEN_IF_SPECIAL if special else self.project.SEEN_IF_PLAIN
        asked_at = time.monotonic()
        task_id = self._send(kind, [name, job, seconds], special, options)
        jobs.record("asked", job=job, kind=kind, id=task_id, asked_at=asked_at, seen=seen)
        return task_id

    def _send(self, kind, args, special, options):
        if kind != "handed":
            return self.project.send(kind, args, {}, special, **options)
        with distributed_lock(f"handed:{args[0]}", ttl=jobs.TTL, wait=0) as lease:
            token = lease.hand_over(within=30)
        try:
            return self.project.send(kind, args, {"token": token}, special, **options)
        except Exception:
            resume(token).release()
            raise

    def start_stream(self, seed):
        self._stop.clear()
        self._stream = threading.Thread(target=self._flow, args=[random.Random(seed)], daemon=True)
        self._stream.start()

    def stop_stream(self):
        self._stop.set()
        self._stream.join()

    def _flow(self, chance):
        while not self._stop.wait(chance.expovariate(PER_SECOND)):
            request = _draw(chance)
            burst = 1
            if request["kind"] != "skip":  # which is to meet no holder but its own kind
                burst = chance.choice([1, 1, 1, 3])
                if chance.random() < 0.1:
                    _hold_in_background(f"{request['kind']}:{request['name']}")
            try:
                for _ in range(burst):
                    self.request(**request)
            except Exception as error:  # the caller knows, so no run is owed
                jobs.record("refused", error=repr(error))
                connections.close_all()


def _hold_in_background(name):
    """For longer than a task stands in line, so that it comes back."""

    def hold():
        with contextlib.suppress(LockError), distributed_lock(name, wait=2):
            time.sleep(7)

    threading.Thread(target=hold, daemon=True).start()


def _draw(chance):
    [kind] = chance.choices(list(KINDS), KINDS.values())
    request = {"kind": kind, "name": chance.choice("ab"), "special": chance.random() < 0.4}
    if kind in MERGING:
        return {**request, "seconds": 0.2}
    request["flow"] = chance.choice([None, "chain", "chord"])
    if kind == "long":  # a worker that is told to stop keeps its messages meanwhile
        return {**request, "kind": "retry", "name": "long", "seconds": 5}
    if kind == "skip" and chance.random() < 0.7:  # then only a copy of itself can be in its way
        return {**request, "name": f"own {chance.getrandbits(48)}", "seconds": 1.5}
    return {**request, "seconds": chance.uniform(0, 0.5)}


if __name__ == "__main__":
    sender = Sender(import_module(sys.argv[1]))
    for line in sys.stdin:
        name, args, kwargs = json.loads(line)
        function = getattr(sender, name, None) or getattr(sender.project, name)
        connections.close_all()  # the database may have restarted
        print(json.dumps(function(*args, **kwargs)), flush=True)
