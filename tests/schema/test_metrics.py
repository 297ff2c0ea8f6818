"""A row of the table is all that the rest of the tracker needs to know of a metric."""

import subprocess
import sys
from dataclasses import fields, replace
from types import MethodType

import pytest
from asv_runner.benchmarks._base import get_source_code

from kernelzoo_bench.asv.benchmark import KernelBenchmark
from kernelzoo_bench.report.tables import tables
from kernelzoo_bench.schema import derive
from kernelzoo_bench.schema.comparisons import Examination
from kernelzoo_bench.schema.metrics import METRICS, metric_named, tracked_by
from kernelzoo_bench.schema.pairs import Reading
from kernelzoo_bench.schema.records import CaseId, Measurement, Timing

NEW_ROW = """
from kernelzoo_bench.schema import metrics
from kernelzoo_bench.schema.records import CaseId, Measurement, Timing

def workspace(measurement):
    return [3 << 20]

row = metrics.Metric(
    name="workspace", kind="memory", unit="bytes", threshold=0.05, exact_from=0.0,
    benchmark="track_workspace", samples=workspace, key="peak_bytes", title="Workspace",
    column="workspace MiB",
)
metrics.METRICS += (row,)

from kernelzoo_bench.asv.benchmark import WallClockBenchmark
from kernelzoo_bench.report.tables import tables
from kernelzoo_bench.site.ops import METRIC_TITLES
from kernelzoo_bench.suite.policy import Policy

assert WallClockBenchmark.track_workspace.unit == "bytes"
assert Policy.from_settings({"thresholds": {"workspace": "7%"}}).thresholds["workspace"] == 0.07
assert METRIC_TITLES["track_workspace"] == "Workspace"
timings = dict.fromkeys(("ours", "eager"), Timing([1.0], [], 0, 0))
(table,) = tables([Measurement(CaseId("Op", {}, "1"), "ok", timings=timings)])
assert dict(zip(table.header, table.rows[0]))["workspace MiB"] == "3.00"
"""


def test_a_new_row_gets_a_benchmark_a_threshold_a_column_and_a_chart():
    done = subprocess.run([sys.executable, "-c", NEW_ROW], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("metric", [m for m in METRICS if m.judged], ids=lambda m: m.name)
def test_a_judged_metric_has_its_field_in_the_records(metric):
    for record in (Timing, Examination if metric.exact else Reading):
        assert metric.key in {field.name for field in fields(record)}


def test_every_control_is_a_benchmark():
    assert {m.control for m in METRICS} <= {None, *(m.benchmark for m in METRICS)}


def test_a_latency_depends_on_the_device_and_the_timer():
    flags = [(False, False), (False, True), (True, True)]
    names = [tracked_by("bench.Op.track_latency", *own).name for own in flags]
    assert names == ["device_time", "wall_time", "cpu_time"]


def test_a_name_says_nothing_about_a_metrics_kind():
    assert not metric_named("compile_time").is_time
    assert not tracked_by("Op.track_speedup_of_mine").higher_is_better


def test_asv_shows_a_generated_benchmark_as_a_method_with_its_description():
    shown = get_source_code([MethodType(KernelBenchmark.track_error, object())]).splitlines()
    assert shown[:2] == ["class KernelBenchmark:", "    def track_error(self, *params):"]
    assert metric_named("error").description in shown[2]


def test_the_lone_lead_is_over_the_peer_that_is_fastest_behind_an_ordinary_kernel():
    def timing(stream, *lone):
        return Timing([stream * 1e-6], [], 0, 0, lone_seconds=[own * 1e-6 for own in lone])

    timings = {
        "ours": timing(1, 2),
        "eager": timing(9),
        "pdl": timing(1.5, 3),
        "plain": timing(2.5, 2.5),
    }
    measurement = Measurement(CaseId("Op", {}, "1"), "ok", timings=timings)
    (table,) = tables([measurement])
    cells = dict(zip(table.header, table.rows[0], strict=True))
    assert [cells[name] for name in ("vs peer", "lone µs", "lone vs peer")] == [
        "1.50×",
        "2.00",
        "1.25×",
    ]
    assert derive.is_sound(measurement)
    assert not derive.is_sound(replace(measurement, timings=timings | {"ours": timing(1)}))
