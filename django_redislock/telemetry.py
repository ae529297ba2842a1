"""OpenTelemetry spans and metrics, made from the signals. It needs the `telemetry` extra."""

from __future__ import annotations

import time
from collections import OrderedDict
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.context import Context

from . import signals
from .exceptions import LockError, LockLost
from .utils.text import printable

__all__ = ["instrument", "uninstrument"]

_SCOPE = "django_redislock"
_SECONDS = (0.001, 0.005, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 600, 3600)
# Some holds never end in this process, such as those that a forked child inherits.
_MOST_OPEN_HOLDS = 100_000

_SIGNALS = {
    "acquired": signals.lock_acquired,
    "busy": signals.lock_busy,
    "unavailable": signals.lock_unavailable,
    "released": signals.lock_released,
    "lost": signals.lock_lost,
}


def instrument(
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> None:
    """Report each wait and each hold from now on, by default to the global providers."""
    uninstrument()
    recorder = _Recorder(
        trace.get_tracer(_SCOPE, tracer_provider=tracer_provider),
        metrics.get_meter(_SCOPE, meter_provider=meter_provider),
    )
    for outcome, signal in _SIGNALS.items():
        signal.connect(getattr(recorder, outcome), weak=False, dispatch_uid=__name__)


def uninstrument() -> None:
    for signal in _SIGNALS.values():
        signal.disconnect(dispatch_uid=__name__)


class _Recorder:
    """A signal comes when a wait or a hold has ended, so its span is made then, and backdated."""

    def __init__(self, tracer: trace.Tracer, meter: metrics.Meter) -> None:
        self._tracer = tracer
        self._durations = {
            phase: meter.create_histogram(
                f"redislock.{phase}.duration",
                "s",
                about,
                explicit_bucket_boundaries_advisory=_SECONDS,
            )
            for phase, about in (("wait", "Time spent waiting"), ("hold", "Time spent holding"))
        }
        self._counts = {
            outcome: meter.create_counter(f"redislock.{outcome}", "{lock}", about)
            for outcome, about in (
                ("busy", "Callers that gave up on a lock"),
                ("unavailable", "Callers that could not reach the locks' server"),
                ("lost", "Locks that were lost while held"),
            )
        }
        # A hold may end on any thread, so the span of the caller that took it is kept here.
        self._callers: OrderedDict[tuple[object, ...], Context] = OrderedDict()

    def acquired(self, **event: Any) -> None:
        caller = trace.NonRecordingSpan(trace.get_current_span().get_span_context())
        self._callers[_hold(event)] = trace.set_span_in_context(caller, Context())
        if len(self._callers) > _MOST_OPEN_HOLDS:
            self._callers.popitem(last=False)
        self._record("wait", "acquired", event["waited"], event)

    def busy(self, **event: Any) -> None:
        self._record("wait", "busy", event["waited"], event)

    def unavailable(self, **event: Any) -> None:
        self._record("wait", "unavailable", event["waited"], event, error=event["error"])

    def released(self, **event: Any) -> None:
        self._end_hold("released", event)

    def lost(self, **event: Any) -> None:
        self._end_hold("lost", event, error=LockLost("The lock was lost."))

    def _end_hold(
        self, outcome: str, event: dict[str, Any], error: LockError | None = None
    ) -> None:
        caller = self._callers.pop(_hold(event), None)
        self._record("hold", outcome, event["held"], event, caller=caller, error=error)

    def _record(
        self,
        phase: str,
        outcome: str,
        seconds: float,
        event: dict[str, Any],
        *,
        caller: Context | None = None,
        error: LockError | None = None,
    ) -> None:
        now = time.time_ns()
        key = printable(event["key"])
        labels = {"redislock.key": key, "redislock.alias": event["using"]}
        self._durations[phase].record(seconds, labels, caller)
        if outcome in self._counts:
            self._counts[outcome].add(1, labels, caller)

        details = {"redislock.name": printable(event["name"] or ""), "redislock.outcome": outcome}
        span = self._tracer.start_span(
            f"lock {phase} {key}",
            caller,
            attributes=labels | details,
            start_time=now - round(seconds * 1e9),
        )
        if error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(trace.StatusCode.ERROR, printable(str(error)))
        span.end(now)


def _hold(event: dict[str, Any]) -> tuple[object, ...]:
    return event["using"], event["name"], event["id"]
