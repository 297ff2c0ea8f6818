"""The base class that turns a declared case into asv benchmarks."""

import inspect
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from ..case import Case
from ..measure.waiting import REPEAT, WaitedCall
from ..schema.metrics import CONTROL_TRAIT, METRICS, WALL_TIME, Metric
from ..schema.records import CaseId, Measurement, Param
from ..store.journal import Journal
from ..workload import Workload
from .handover import JOURNAL_VARIABLE, Tracked, tracked
from .runner import CaseRunner

HARNESS_REVISION = 1
"""Raise this when a change to `measure/` makes new results incomparable with stored ones."""


class KernelBenchmark(ABC):
    """Subclasses give `params`, `param_names` and `case`, and get a benchmark for each metric."""

    params: ClassVar[Sequence[Sequence[Param]]] = ()
    """One list of values for each name. They must be the same on every machine."""
    param_names: ClassVar[Sequence[str]] = ()
    headline: ClassVar[Sequence[Sequence[Param]] | None] = None
    """The parameter lists of `time_call`. Default: the first."""
    routine: ClassVar[Mapping[str, Sequence[Param]]] = {}
    """The values that a run without `-b` keeps of some parameters. New `params` clear it."""
    revision: ClassVar[int] = 1
    """Raise this when the case changes enough that its history should start again."""
    timeout: ClassVar[float] = 300
    """Seconds for one case, with time for peers that compile at their first call."""
    op_name: ClassVar[str] = ""
    """What users call, for the site. Default: the first name that `case` passes to `require`."""
    version: ClassVar[str]

    def __init_subclass__(cls) -> None:
        for name in ("params", "headline"):
            _check_axes(cls, name)
        if "params" in vars(cls):
            cls.routine = vars(cls).get("routine", {})
        _check_routine(cls)
        cls.version = f"{HARNESS_REVISION}.{cls.revision}"
        cls.time_call = _time_call(cls)  # type: ignore[attr-defined]

    @abstractmethod
    def case(self, *params: Any) -> Case | Workload:
        """Declare the case for one combination of parameters."""

    @classmethod
    def suite_name(cls) -> str:
        return ".".join([*cls.__module__.split(".")[1:], cls.__name__])

    @classmethod
    def case_id(cls, params: Sequence[Param]) -> CaseId:
        return CaseId(
            cls.suite_name(), dict(zip(cls.param_names, params, strict=True)), cls.version
        )

    def setup(self, *params: Param) -> None:
        """Fetch this case's measurement. A case that is wrong or has failed is never timed."""
        self.measurement = _measurement(type(self), params)
        if self.measurement.status == "skipped":
            raise NotImplementedError(self.measurement.reason)
        if self.measurement.status != "ok":
            raise RuntimeError(f"{self.measurement.status}: {self.measurement.reason}")


def _check_axes(suite: type[KernelBenchmark], name: str) -> None:
    axes = getattr(suite, name)
    if axes is None:
        return
    if len(axes) != len(suite.param_names) or not all(
        isinstance(axis, list | tuple) and axis and all(isinstance(v, Param) for v in axis)
        for axis in axes
    ):
        raise TypeError(
            f"{suite.__name__}.{name} is {axes!r}; expected one list of numbers or strings for "
            f"each of param_names {list(suite.param_names)}"
        )


def _check_routine(suite: type[KernelBenchmark]) -> None:
    axes, routine = dict(zip(suite.param_names, suite.params, strict=False)), suite.routine
    if not isinstance(routine, Mapping) or not all(
        name in axes and isinstance(kept, list | tuple) and all(v in axes[name] for v in kept)
        for name, kept in routine.items()
    ):
        raise TypeError(
            f"{suite.__name__}.routine is {routine!r}; expected a dict with lists of some of "
            f"these values: {axes}"
        )


def _time_call(suite: type[KernelBenchmark]) -> Callable[..., None]:
    """Each class needs its own function, because asv reads the parameters from the function."""

    @cache  # asv runs `setup` again before every call.
    def prepared(*params: Param) -> WaitedCall:
        return WaitedCall(suite().case(*params))

    def time_call(self: KernelBenchmark, *params: Param) -> None:
        """What a Python caller waits for one call and a synchronisation."""
        prepared(*params).call()

    def setup(*params: Param) -> None:
        prepared(*params).reset()

    vars(time_call).update(
        setup=setup,
        params=suite.headline or [axis[:1] for axis in suite.params],
        number=1,
        rounds=1,
        repeat=REPEAT,
        kernel_case=True,
        host_clock=True,
        routine=dict(suite.routine),  # benchmarks.json has no other entry that is the class's own.
        op_name=suite.op_name or _required_name(suite),
    )
    return time_call


def _required_name(suite: type[KernelBenchmark]) -> str:
    try:
        found = re.search(
            r"""require\([^,()]+,\s*["']([\w.]+)["']""", inspect.getsource(suite.case)
        )
    except (OSError, TypeError):  # It was typed into a prompt.
        return ""
    return found[1] if found else ""


class WallClockBenchmark(KernelBenchmark):
    """For loops and workloads. Their times move with the host's speed, as their baseline's do."""


def _track(metric: Metric, control: str | None) -> Callable[..., Tracked]:
    """Return the asv benchmark of a metric. Its attributes go into `benchmarks.json`."""
    samples = metric.samples
    assert samples and metric.benchmark

    def track(self: KernelBenchmark, *params: Param) -> Tracked:
        return tracked(samples(self.measurement))

    track.__name__, track.__doc__ = metric.benchmark, metric.description
    track.__qualname__ = f"KernelBenchmark.{metric.benchmark}"
    traits = {
        "figure": samples.__name__,
        "unit": metric.unit,
        "kernel_case": True,
        "higher_is_better": metric.higher_is_better,
        "host_clock": metric.host_clock,
        CONTROL_TRAIT: control,
        "pretty_source": f'def {metric.benchmark}(self, *params):\n    """{metric.description}"""',
    }
    vars(track).update({name: value for name, value in traits.items() if value})
    return track


def _add_benchmarks() -> None:
    for metric in METRICS:
        if metric.benchmark and metric.samples:
            if not metric.wall_clock_only:
                setattr(KernelBenchmark, metric.benchmark, _track(metric, metric.control))
            # A wall time is no control, since it moves with the host. Its own control is.
            follows_latency = metric.control == WALL_TIME.benchmark
            if metric.wall_clock_only or follows_latency:
                control = WALL_TIME.control if follows_latency else metric.control
                setattr(WallClockBenchmark, metric.benchmark, _track(metric, control))


_add_benchmarks()


@cache
def _measurement(suite: type[KernelBenchmark], params: tuple[Param, ...]) -> Measurement:
    case = suite.case_id(params)
    if journal := os.environ.get(JOURNAL_VARIABLE):
        return Journal(Path(journal)).read().cases[str(case)]
    # Without the plugin nothing has been measured in advance. This is slow, but right.
    folder = Path(sys.modules[suite.__module__.partition(".")[0]].__path__[0])
    environ = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with CaseRunner(folder, environ=environ) as runner:
        return runner.measure(case, timeout_seconds=suite.timeout)
