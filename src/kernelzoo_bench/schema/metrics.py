"""The table of metrics. Everything that stores, judges or shows a metric reads its row here.

To add one, give it a row and a function in `derive`, add its field to the records, and measure it.
Its asv benchmark, its threshold in the config, its column in reports and its chart follow.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from . import derive
from .records import Measurement

Kind = Literal[
    "device_time",
    "wall_time",
    "cpu_time",
    "host_time",
    "memory",
    "accuracy",
    "code",
    "speedup",
    "rate",
    "other",
]
"""What a metric measures, which decides where the cause of a change is looked for."""

FP32_ROUNDING = 2**-23
CONTROL_TRAIT = "witness"
"""The key under which `benchmarks.json` names a benchmark's control."""


@dataclass(frozen=True, kw_only=True)
class Metric:
    name: str
    """In the config, in reports and in `watch.jsonl`."""
    kind: Kind
    unit: str = ""
    higher_is_better: bool = False
    threshold: float | None = None
    """The smallest change that is reported by default, as a fraction. None for a metric that is
    derived from the others, and so is shown but not judged."""
    exact_from: float | None = None
    """None for a noisy metric. An exact one is the same in every run, and values below this floor
    count as the floor."""
    repeats_within: tuple[float, float] = (0.1, 0.1)
    """How far two runs of the same code can differ, as fractions: on one card, and on two."""
    spread_weight: float = 1
    """How many interquartile ranges of a run's own samples are added to that."""
    control: str | None = None
    """The benchmark that shows the same change without the host's speed or the measured ceiling.
    If that held still, it was not the package that changed."""
    host_clock: bool = False
    """Whether the host's clock times it even on a GPU, which makes it far noisier."""
    benchmark: str | None = None
    """The method under which asv tracks it."""
    wall_clock_only: bool = False
    """Whether only a `WallClockBenchmark` has that method."""
    samples: Callable[[Measurement], list[float]] | None = None
    key: str | None = None
    """In the JSON of `kernelzoo bench`. For a judged metric it is also the field that holds it: of
    `Timing`, and in a check of `Examination` if it is exact, or else of `Reading`."""
    title: str = ""
    """On the site."""
    column: str | None = None
    """In the tables of `kernelzoo bench`."""
    description: str = ""

    @property
    def exact(self) -> bool:
        return self.exact_from is not None

    @property
    def judged(self) -> bool:
        return self.threshold is not None

    @property
    def is_time(self) -> bool:
        return self.unit == "seconds"


DEVICE_TIME = Metric(
    name="device_time",
    kind="device_time",
    unit="seconds",
    threshold=0.02,
    repeats_within=(0.02, 0.044),
    spread_weight=0.4,  # At its power limit a card's samples swing, and their median repeats.
    benchmark="track_latency",
    samples=derive.latency,
    key="latency_seconds",
    title="Latency",
    description="Device time of one call, from a CUDA graph on a cold L2.",
)
WALL_TIME = replace(
    DEVICE_TIME,
    name="wall_time",
    kind="wall_time",
    spread_weight=3,  # A loop that waits for the host has wide samples, and follows the host.
    control="track_speedup",
    wall_clock_only=True,
    description="Wall time of one call, until the device has finished it.",
)
HOST_CLOCK_REPEATS_WITHIN = (0.5, 0.75)
CPU_TIME = replace(
    DEVICE_TIME,
    name="cpu_time",
    kind="cpu_time",
    threshold=0.2,
    repeats_within=HOST_CLOCK_REPEATS_WITHIN,
    spread_weight=1,
    benchmark=None,
)
HOST_COST = Metric(
    name="host_cost",
    kind="host_time",
    unit="seconds",
    threshold=0.2,
    repeats_within=HOST_CLOCK_REPEATS_WITHIN,
    control="track_host_cost_vs_native",
    host_clock=True,
    benchmark="track_host_cost",
    samples=derive.host_cost,
    key="host_seconds",
    title="Host cost",
    column="host µs",
    description="What issuing one call costs the Python thread.",
)
COMPILED_CODE = Metric(name="compiled_code", kind="code")
PLAIN_TIME = Metric(name="time", kind="other", unit="seconds")
PLAIN_VALUE = Metric(name="value", kind="other")
"""These two stand for any plain asv benchmark."""

METRICS = (
    DEVICE_TIME,
    WALL_TIME,
    CPU_TIME,
    Metric(
        name="lone_time",
        kind="device_time",
        unit="seconds",
        threshold=0.05,
        repeats_within=(0.04, 0.1),
        spread_weight=0.4,
        benchmark="track_lone_latency",
        samples=derive.lone_latency,
        key="lone_seconds",
        title="Latency behind an ordinary kernel",
        column="lone µs",
        description="The device time that one call adds between two ordinary kernels.",
    ),
    HOST_COST,
    Metric(
        name="peak_memory",
        kind="memory",
        unit="bytes",
        threshold=0.01,
        exact_from=0.0,
        benchmark="track_peak_memory",
        samples=derive.peak_memory,
        key="peak_bytes",
        title="Peak memory",
        column="peak MiB",
        description="The most device memory that one call holds, beyond its inputs.",
    ),
    Metric(
        name="error",
        kind="accuracy",
        unit="relative",
        threshold=0.25,
        exact_from=FP32_ROUNDING,  # Below one rounding of fp32, a ratio of errors is luck.
        benchmark="track_error",
        samples=derive.error,
        key="error",
        title="Error",
        column="error",
        description="Relative L2 error against the fp64 reference.",
    ),
    Metric(
        name="speedup",
        kind="speedup",
        unit="x",
        higher_is_better=True,
        benchmark="track_speedup",
        samples=derive.speedup,
        key="speedup",
        title="Speedup over eager",
        column="speedup",
        description="Eager PyTorch's latency over ours.",
    ),
    Metric(
        name="speedup_vs_peer",
        kind="speedup",
        unit="x",
        higher_is_better=True,
        benchmark="track_speedup_vs_peer",
        samples=derive.speedup_vs_peer,
        key="speedup_vs_peer",
        title="Speedup over the fastest peer",
        column="vs peer",
        description="The fastest installed peer's latency over ours.",
    ),
    Metric(
        name="lone_speedup_vs_peer",
        kind="speedup",
        unit="x",
        higher_is_better=True,
        benchmark="track_lone_speedup_vs_peer",
        samples=derive.lone_speedup_vs_peer,
        key="lone_speedup_vs_peer",
        title="Speedup over the fastest peer, behind an ordinary kernel",
        column="lone vs peer",
        description="The fastest installed peer's latency behind an ordinary kernel, over ours.",
    ),
    Metric(
        name="tokens_per_second",
        kind="rate",
        unit="tokens/s",
        higher_is_better=True,
        control="track_latency",
        benchmark="track_tokens_per_second",
        wall_clock_only=True,
        samples=derive.token_rate,
        key="tokens_per_second",
        title="Tokens a second",
        column="tokens/s",
        description="The case's `tokens` over its latency.",
    ),
    Metric(
        name="ceiling_share",
        kind="rate",
        unit="%",
        higher_is_better=True,
        control="track_latency",
        benchmark="track_ceiling_share",
        samples=derive.ceiling_share,
        key="ceiling_percent",
        title="Share of the ceiling",
        column="of ceiling",
        description="GB/s or TFLOP/s, as a share of what this card was measured to reach.",
    ),
    Metric(
        name="host_cost_vs_native",
        kind="host_time",
        unit="x",
        host_clock=True,
        benchmark="track_host_cost_vs_native",
        samples=derive.native_calls,
        title="Host cost over Tensor.add_",
        column="host / add_",
        description="The host cost over that of `Tensor.add_`, which cancels the host's speed.",
    ),
    # asv times this one itself, so it is not tracked from samples.
    Metric(
        name="waited_time",
        kind="other",
        unit="seconds",
        benchmark="time_call",
        title="One waited call",
    ),
    COMPILED_CODE,
    PLAIN_TIME,
    PLAIN_VALUE,
)

LATENCIES = (DEVICE_TIME, WALL_TIME, CPU_TIME)
"""A case has one of these, depending on its device and its timer."""
OTHER_TIMES = tuple(m for m in METRICS if m.judged and not m.exact and m not in LATENCIES)
EXACT_METRICS = tuple(metric for metric in METRICS if metric.exact)

_BY_NAME = {metric.name: metric for metric in METRICS}
_BY_BENCHMARK = {metric.benchmark: metric for metric in reversed(METRICS)}


def metric_named(name: str) -> Metric:
    """A name that this release does not know, as from a newer one's files, is a plain value."""
    return _BY_NAME.get(name, PLAIN_VALUE)


def latency_metric(on_cpu: bool, wall_clock: bool) -> Metric:
    return CPU_TIME if on_cpu else WALL_TIME if wall_clock else DEVICE_TIME


def tracked_by(benchmark: str, on_cpu: bool = False, wall_clock: bool = False) -> Metric:
    """Return the metric of a `KernelBenchmark`'s method, named with or without its class."""
    metric = _BY_BENCHMARK.get(benchmark.rpartition(".")[2], PLAIN_VALUE)
    return latency_metric(on_cpu, wall_clock) if metric is DEVICE_TIME else metric
