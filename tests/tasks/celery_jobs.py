"""Tasks for real Celery workers."""

import json
import time

import pydantic
from celery import shared_task
from celery.signals import before_task_publish, task_received

from django_redislock import LockUnavailable, current_lease, distributed_lock, resume
from django_redislock.tasks import unique

from ..support.board import await_go, board, report, work
from ..support.locks import SHORT_TTL
from .bodies import fails_when_told, record


@shared_task(name="unique.gathers", max_retries=0)
@unique("{name}", delay=1)
def gathers(name):
    return work(name)


@shared_task(name="unique.brief", acks_late=True, reject_on_worker_lost=True, ignore_result=True)
@unique("{name}", ttl=SHORT_TTL)
def brief(name):
    """It reports all the while, so that a run that is killed has a known end too."""
    for step in range(5):
        report(f"steps {name}", run=current_lease().id, step=step)
        time.sleep(0.1 if name == "name:0" else 0.01)  # so that its next run comes too early


# On a Redis broker, a worker pops a message and only then records it as unacknowledged. These
# copies let a test deliver what a kill loses in between, as a broker with acknowledgements would.
@before_task_publish.connect(sender="unique.brief")
def keep_a_copy(body, headers, **signal):
    copy = {"args": body[0], "headers": {"_redislock": headers["_redislock"]}}
    board().hset("not received", headers["id"], json.dumps(copy))


@task_received.connect
def drop_the_copy(request, **signal):
    if request.name == "unique.brief":
        board().hdel("not received", request.id)


@shared_task(name="unique.part")
def part(name):
    work(name)


@shared_task(name="unique.finish")
def finish(results, token, name):
    with resume(token):
        work(name)


@shared_task(name="unique.collect")
def collect(results):
    return results


@shared_task(max_retries=0)
@distributed_lock("export:{tenant}", limit=2, on_busy="retry")
def exports(tenant):
    return work(tenant)


@shared_task(max_retries=0)
@unique("{row[id]}", delay=1, max_delay=3)
def settles(row):
    return record(row)


@shared_task(max_retries=0)
@fails_when_told
@unique("{row[id]}", ttl=SHORT_TTL)
def records(row):
    return record(row)


@shared_task(bind=True, max_retries=1)
@unique("{name}")
def retries(self, name):
    report("ran", retries=self.request.retries)
    if not self.request.retries:
        raise self.retry(countdown=3)


class Order(pydantic.BaseModel):
    id: int


@shared_task(pydantic=True)
@unique("order:{order[id]}")
def places(order: Order):
    return current_lease().name, order.id


@shared_task
@unique("{name}", wait=60)
def waits(name):
    return name


@shared_task(autoretry_for=(LockUnavailable,), default_retry_delay=0.5, max_retries=20)
def resumes(token):
    report("resuming")
    await_go("resume")
    with resume(token) as lease:
        return lease.name


@shared_task(acks_late=True, reject_on_worker_lost=True)
@distributed_lock("{name}", on_busy="skip", ttl=12)  # a pool takes seconds to notice a death
def skips(name):
    return work(name)
