"""The Celery app of the workers and the sender, under Sentry's SDK and one more tracer."""

import pickle
import uuid

import django
import kombu
import sentry_sdk
from celery import Celery, chord, current_task, signals
from django.conf import settings
from kombu.common import Broadcast
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport

from django_redislock import LockError
from django_redislock.tasks import enqueue_once

from ...support.board import board
from . import jobs

django.setup()

PAYLOAD = {7: (1, 2)}  # JSON would change it
SPECIAL = {
    "serializer": "pickle",
    "compression": "gzip",
    "argsrepr": "<hidden>",
    "queue": "second",
    "priority": 3,
    "time_limit": 200,
    "headers": {"shop": "acme"},
}
SEEN_IF_PLAIN = {"payload": "None", "hidden": False, "queue": "first", "more": [0, None, None]}
SEEN_IF_SPECIAL = {"payload": repr(PAYLOAD), "hidden": True, "queue": "second"}
SEEN_IF_SPECIAL["more"] = [3, 200, "acme"]


class SendsNothing(Transport):
    def capture_envelope(self, envelope):
        pass


sentry_sdk.init(
    dsn="http://tests@127.0.0.1/1",
    transport=SendsNothing,
    integrations=[CeleryIntegration()],
    default_integrations=False,
    auto_enabling_integrations=False,
)


@signals.before_task_publish.connect
def nest_only_its_own_headers(sender, headers, **signal):
    """As Datadog does, and as Sentry did before it began to copy the others in."""
    if sender != "whole":  # which workers of release 0.3 run too
        headers["headers"] = {"x-datadog-trace-id": "1"}


def _queues():
    if settings.BROKER == "quorum":
        exchange = kombu.Exchange("tasks", type="topic")
        quorum = {"x-queue-type": "quorum"}
        return [kombu.Queue(n, exchange, n, queue_arguments=quorum) for n in ("first", "second")]
    plain = [kombu.Queue(name, kombu.Exchange(name), name) for name in ("first", "second")]
    return [*plain, Broadcast("everyone")]


app = Celery("shop", broker=settings.BROKER_URL, backend=settings.BOARD_URL, fixups=[])
app.conf.update(
    task_queues=_queues(),
    task_default_queue="first",
    task_routes={"whole": {"queue": "deploy"}},
    task_acks_late=True,
    task_reject_on_worker_lost=True,
    accept_content=["json", "pickle"],
    broker_transport_options={"confirm_publish": True},
    broker_connection_max_retries=None,
    worker_enable_remote_control=False,
    # Or after a broker's restart, Celery's threads pool can deadlock as it restores the count.
    worker_enable_prefetch_count_reduction=False,
    worker_cancel_long_running_tasks_on_connection_loss=False,
)


def _register(kind, function):
    retries = {"autoretry_for": [LockError], "max_retries": None, "default_retry_delay": 2}
    return app.task(name=kind, lazy=False, **retries if kind == "handed" else {})(function)


def _options_seen():
    request = current_task.request
    route = request.delivery_info
    return {
        "hidden": request.argsrepr == "<hidden>",
        "queue": route["routing_key"].rpartition(".")[2],
        "more": [route["priority"] or 0, request.timelimit[0], request.get("shop")],
    }


TASKS = jobs.define(_register, _options_seen)


@app.task(name="follows")
def follows(job):
    jobs.record("followed", job=job)


def send(kind, args, kwargs, special=False, flow=None, **options):
    """Returns the id of the task's result, if a message was sent."""
    signature = TASKS[kind].s(*args, **kwargs).set(**options)
    if options.get("queue") == "everyone":  # or on Redis, kombu takes its exchange for a direct one
        signature.set(declare=[app.amqp.queues["everyone"].exchange])
    if special:
        signature = signature.clone(kwargs={"payload": PAYLOAD}).set(**SPECIAL)
    if kind in ("unique", "delayed", "whole"):
        call = [signature] if signature.options else [TASKS[kind], *args]
        result = enqueue_once(*call)
        return result and result.id
    task_id = str(uuid.uuid4())
    signature.set(task_id=task_id)
    job = args[1]
    if flow == "chain":
        signature = signature | follows.si(job)
    elif flow == "chord":
        signature = chord([signature], follows.si(job))
    signature.apply_async()
    return task_id


@signals.task_success.connect
def record_success(sender, **signal):
    if sender.name in TASKS:
        jobs.record("succeeded", job=sender.request.args[1], id=sender.request.id)


@signals.task_failure.connect
def record_failure(task_id, args, exception, **signal):
    jobs.record("failed", job=args[1], id=task_id, error=repr(exception))


@signals.task_received.connect
def record_delivery(request, **signal):
    if request.name in TASKS:
        jobs.record("received", job=request.args[1], id=request.id)
    board().srem("not received", request.request_dict["copy"])


def _publish_and_keep_a_copy(producer, body, **options):
    """For second deliveries. A Redis broker also loses what a worker was fetching as it died."""
    copy = str(uuid.uuid4())
    options["headers"] = {**options["headers"], "copy": copy}
    kept = {name: value for name, value in options.items() if name != "declare"}
    board().set(f"copy {copy}", pickle.dumps((body, kept)))
    board().sadd("not received", copy)
    board().rpush("copies", copy)
    return _publish(producer, body, **options)


_publish = kombu.Producer.publish
kombu.Producer.publish = _publish_and_keep_a_copy


def _deliver(copies):
    with app.producer_or_acquire() as producer:
        for copy in copies:
            body, options = pickle.loads(board().get(b"copy " + copy))
            _publish(producer, body, **options)


def deliver_again(count):
    _deliver(board().lrange("copies", -count, -1))


def deliver_what_is_held():
    """What a Redis broker does after its visibility timeout. Returns how many it had lost."""
    if settings.BROKER != "redis":
        return 0
    with app.connection(transport_options={"visibility_timeout": 0}) as connection:
        channel = connection.default_channel
        channel.client.delete("unacked_mutex")
        lost = []
        if not any(channel.queue_declare(name).message_count for name in ("first", "second")):
            lost = board().smembers("not received")
        channel.qos.restore_visible(num=10_000, interval=1)
    _deliver(lost)
    return len(lost)
