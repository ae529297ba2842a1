"""`instrument()`, with OpenTelemetry's own SDK."""

import asyncio
import subprocess
import sys
import time

import pytest
from django.db import transaction
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from django_redislock import (
    LockBusy,
    LockLost,
    LockUnavailable,
    distributed_lock,
    force_release,
    telemetry,
)

from ..support.children import program_environment
from ..support.waiting import wait_until


class Seen:
    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        tracers = TracerProvider(shutdown_on_exit=False)
        tracers.add_span_processor(SimpleSpanProcessor(self.exporter))
        meters = MeterProvider([self.reader], shutdown_on_exit=False)
        self.providers = {"tracer_provider": tracers, "meter_provider": meters}
        self.span = tracers.get_tracer("tests").start_as_current_span

    def spans(self):
        return [span for span in self.exporter.get_finished_spans() if span.attributes]

    def outcomes(self):
        return [(s.attributes["redislock.outcome"], s.status.is_ok) for s in self.spans()]

    def parents(self):
        return [span.parent and span.parent.span_id for span in self.spans()]

    def points(self, name):
        [scope] = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        found = (one for one in scope.metrics if one.name == f"redislock.{name}")
        return [point for one in found for point in one.data.data_points]


@pytest.fixture
def seen(server):
    seen = Seen()
    telemetry.instrument(**seen.providers)
    yield seen
    telemetry.uninstrument()


@distributed_lock("order:{pk}", wait=0.1)
def pay(pk, work=lambda: None):
    return work()


@distributed_lock("order:{pk}")
async def pay_async(pk):
    pass


@pytest.mark.parametrize(
    "call", [pay, lambda pk: asyncio.run(pay_async(pk))], ids=["sync", "async"]
)
def test_the_wait_and_the_hold_are_under_the_callers_span(seen, call):
    with seen.span("request") as request:
        call(7)
    assert [span.name for span in seen.spans()] == ["lock wait order:{pk}", "lock hold order:{pk}"]
    assert seen.parents() == [request.context.span_id] * 2
    assert seen.outcomes() == [("acquired", True), ("released", True)]
    assert {span.attributes["redislock.name"] for span in seen.spans()} == {"order:7"}


def test_a_hold_covers_the_work(seen):
    pay(1, lambda: time.sleep(0.05))
    hold, [point] = seen.spans()[1], seen.points("hold.duration")
    assert (hold.end_time - hold.start_time) / 1e9 == pytest.approx(point.sum)
    assert point.sum >= 0.05


def test_metrics_have_one_series_however_many_names(seen):
    for pk in range(20):
        pay(pk)
        with distributed_lock(f"literal:{pk}\udcff"):
            pass
    for name in ("wait.duration", "hold.duration"):
        decorated, literal = seen.points(name)
        assert decorated.attributes == {"redislock.key": "order:{pk}", "redislock.alias": "default"}
        assert (decorated.count, literal.count) == (20, 20)
        assert decorated.explicit_bounds[0] < 0.01


def test_a_busy_lock_is_counted_with_its_wait(seen, holder):
    holder("order:1")
    with seen.span("request") as request, pytest.raises(LockBusy):
        pay(1)
    assert (seen.outcomes(), seen.parents()) == ([("busy", True)], [request.context.span_id])
    assert [point.value for point in seen.points("busy")] == [1]
    assert seen.points("wait.duration")[0].sum >= 0.09


def test_an_outage_is_counted(seen, server):
    server.kill()
    with pytest.raises(LockUnavailable):
        pay(1)
    assert seen.outcomes() == [("unavailable", False)]
    assert seen.spans()[0].attributes["error.type"] == "LockUnavailable"
    assert "can't be reached" in seen.spans()[0].status.description
    assert [point.value for point in seen.points("unavailable")] == [1]


def test_a_loss_that_is_found_in_the_background_stays_in_the_callers_trace(seen):
    def work():
        force_release("order:1")
        wait_until(lambda: len(seen.spans()) == 2)

    with seen.span("request") as request, pytest.raises(LockLost):
        pay(1, work)
    assert seen.outcomes() == [("acquired", True), ("lost", False)]
    assert [span.attributes.get("error.type") for span in seen.spans()] == [None, "LockLost"]
    assert seen.parents() == [request.context.span_id] * 2
    assert [point.value for point in seen.points("lost")] == [1]


@pytest.mark.django_db(transaction=True)
def test_a_hold_that_ends_at_the_commit_keeps_its_parent(seen):
    with seen.span("request"), transaction.atomic(), seen.span("inner") as inner:
        pay(1)
    assert seen.parents() == [inner.context.span_id] * 2


def test_readers_of_one_lock_keep_their_own_parents(seen, take):
    callers, leases = [], []
    for _ in range(2):
        with seen.span("request") as request:
            leases.append(take("a", shared=True))
        callers.append(request.context.span_id)
    for lease in leases:
        lease.release()
    assert seen.parents() == callers * 2


def test_holds_that_never_end_are_not_remembered_for_ever(seen, take, monkeypatch):
    monkeypatch.setattr(telemetry, "_MOST_OPEN_HOLDS", 1)
    with seen.span("request") as request:
        leases = [take("a"), take("b")]
    for lease in leases:
        lease.release()
    assert seen.parents()[2:] == [None, request.context.span_id]


def test_a_second_call_replaces_the_first_and_it_can_be_undone(seen):
    telemetry.instrument(**seen.providers)
    pay(1)
    telemetry.uninstrument()
    pay(1)
    assert len(seen.spans()) == 2


@pytest.mark.slow
def test_nothing_is_loaded_or_connected_until_it_is_asked_for():
    script = (
        "import django, sys; django.setup()\n"
        "from django_redislock import distributed_lock, signals\n"
        "distributed_lock('a').acquire().release()\n"
        "assert 'django_redislock.telemetry' not in sys.modules\n"
        "import django_redislock.telemetry\n"
        "assert not signals.lock_acquired.has_listeners()"
    )
    subprocess.run([sys.executable, "-c", script], env=program_environment(), check=True)
