"""For children that may have the previous release's code, so it uses public names alone."""

from celery import Celery

from django_redislock import distributed_lock
from django_redislock.tasks import enqueue_once, unique

from ..support.broker import Queue


def hand_over(parent):
    return distributed_lock("a").acquire().hand_over(within=600)


def send(parent, broker):
    @Celery(broker=broker, fixups=[]).task(name="unique.gathers")
    @unique("{name}")
    def gathers(name):
        pass

    enqueue_once(gathers, "b")
    return hand_over(parent)


def run(parent, message):
    queue = Queue()
    queue.task(name="reindex")(unique("reindex")(lambda: "ran"))
    return queue.run(message)
