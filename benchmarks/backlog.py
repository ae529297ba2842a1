"""A backlog on one name, on a real Celery worker with 8 processes and a Redis broker."""

import collections
import time

from tests.torture.queues.sites import CelerySite

from .contenders import OURS

TASKS = 30
SECONDS = 1
KINDS = {OURS: "retry", "a lock that waits": "waits"}
_BACKLOG = f"{TASKS} tasks of {SECONDS} s on one name"


def backlog(bench):
    with CelerySite() as site:
        site.start_worker("prefork", 8)
        site.await_workers()
        for _ in range(bench.rounds):
            for contender, kind in KINDS.items():
                for measure, value in _work_off(site, kind).items():
                    yield f"{_BACKLOG}: {measure}", contender, value


def _work_off(site, kind):
    site.board.client.delete("history")
    for _ in range(TASKS):
        site.request(kind, "backlog", seconds=SECONDS)
    time.sleep(SECONDS)
    site.request(kind, "other", job="other")
    site.await_events("succeeded", count=TASKS + 1)

    took = site.history("ended")[-1]["at"] - site.history("asked")[0]["asked_at"]
    deliveries = collections.Counter(event["job"] for event in site.history("received"))
    [asked] = site.history("asked", "other")
    [began] = site.history("began", "other")
    return {
        "time ÷ the work's own": took / (TASKS * SECONDS),
        "most deliveries of one": max(deliveries.values()),
        "wait of a task on another name, s": began["at"] - asked["asked_at"],
    }
