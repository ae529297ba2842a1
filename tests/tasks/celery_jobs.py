"""Tasks for real Celery workers."""

import pydantic
from celery import shared_task

from django_redislock import LockUnavailable, current_lease, distributed_lock, resume
from django_redislock.tasks import unique

from ..support.board import await_go, report, work
from ..support.locks import SHORT_TTL
from .bodies import fails_when_told, record


@shared_task(name="unique.gathers", max_retries=0)
@unique("{name}", delay=1, wait=0)
def gathers(name):
    return work(name)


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
@distributed_lock("export:{tenant}", limit=2, on_busy="retry", wait=0)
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
