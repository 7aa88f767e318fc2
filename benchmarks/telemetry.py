"""Calls while the OpenTelemetry SDK records. A provider cannot be unset, so these must run after all others."""

import functools

from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

import holdoff
from benchmarks import calls, successes
from benchmarks.measuring import Ratio, policy
from benchmarks.peers import every_peer


@functools.cache
def set_provider():
    metrics.set_meter_provider(MeterProvider([InMemoryMetricReader()]))


def measure_gates(rounds):
    set_provider()
    return successes.measure_gates(rounds, "success under three gates, with metrics", 0.75)


def measure_calls(rounds):
    """Successes and retries with metrics on, inside one recording span."""
    set_provider()
    with TracerProvider().get_tracer("benchmark").start_as_current_span("work"):
        figures = calls.timings(
            lambda mode: {"holdoff": holdoff.retry(policy()), "tenacity": every_peer(mode)["tenacity"]}, rounds
        )
    figures = {f"{work}, with telemetry": costs for work, costs in figures.items()}
    return figures, [Ratio(work, "tenacity", c["holdoff"] / c["tenacity"], None) for work, c in figures.items()]
