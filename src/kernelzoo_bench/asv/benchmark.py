"""The base class that turns a declared case into asv benchmarks."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from ..case import Case
from ..history import figures
from ..history.journal import Journal
from ..history.records import CaseId, Measurement, Param
from ..measure.supervisor import Supervisor
from ..measure.waiting import REPEAT, WaitedCall
from ..workload import Workload
from .handover import JOURNAL_VARIABLE, Tracked, tracked

HARNESS_REVISION = 1
"""Raise this when a change to `measure/` makes new figures incomparable with stored ones."""

Method = TypeVar("Method", bound=Callable[..., Any])


def _tracks(figure: Callable[..., Any], unit: str, **traits: object) -> Callable[[Method], Method]:
    """Describe a benchmark in `benchmarks.json`, which is where the plugin's commands look."""

    def describe(method: Method) -> Method:
        vars(method).update(traits, figure=figure.__name__, unit=unit, kernel_case=True)
        return method

    return describe


class KernelBenchmark(ABC):
    """Subclasses give `params`, `param_names` and `case`, and inherit every benchmark below."""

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

    @_tracks(figures.latency, "seconds")
    def track_latency(self, *params: Param) -> Tracked:
        """Device time of one call, from a CUDA graph on a cold L2."""
        return tracked(figures.latency(self.measurement))

    @_tracks(figures.host_cost, "seconds", host_clock=True, witness="track_host_cost_vs_native")
    def track_host_cost(self, *params: Param) -> Tracked:
        """What issuing one call costs the Python thread."""
        return tracked(figures.host_cost(self.measurement))

    @_tracks(figures.native_calls, "x", host_clock=True)
    def track_host_cost_vs_native(self, *params: Param) -> Tracked:
        """The host cost over that of `Tensor.add_`, which takes the host's own speed out."""
        return tracked(figures.native_calls(self.measurement))

    @_tracks(figures.speedup, "x", higher_is_better=True)
    def track_speedup(self, *params: Param) -> Tracked:
        """Eager PyTorch's latency over ours."""
        return tracked(figures.speedup(self.measurement))

    @_tracks(figures.speedup_vs_peer, "x", higher_is_better=True)
    def track_speedup_vs_peer(self, *params: Param) -> Tracked:
        """The fastest installed peer's latency over ours."""
        return tracked(figures.speedup_vs_peer(self.measurement))

    @_tracks(figures.peak_memory, "bytes")
    def track_peak_memory(self, *params: Param) -> Tracked:
        """The most device memory that one call holds, beyond its inputs."""
        return tracked(figures.peak_memory(self.measurement))

    @_tracks(figures.error, "relative")
    def track_error(self, *params: Param) -> Tracked:
        """Relative L2 error against the fp64 reference."""
        return tracked(figures.error(self.measurement))

    @_tracks(figures.ceiling_share, "%", higher_is_better=True, witness="track_latency")
    def track_ceiling_share(self, *params: Param) -> Tracked:
        """GB/s or TFLOP/s, as a share of what this card was measured to reach."""
        return tracked(figures.ceiling_share(self.measurement))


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
    )
    return time_call


class WallClockBenchmark(KernelBenchmark):
    """For loops and workloads. Their times move with the host's speed, as their baseline's do."""

    @_tracks(figures.latency, "seconds", witness="track_speedup")
    def track_latency(self, *params: Param) -> Tracked:
        """Wall time of one call, until the device has finished it."""
        return tracked(figures.latency(self.measurement))

    @_tracks(figures.token_rate, "tokens/s", higher_is_better=True, witness="track_speedup")
    def track_tokens_per_second(self, *params: Param) -> Tracked:
        """The case's `tokens` over its latency."""
        return tracked(figures.token_rate(self.measurement))

    @_tracks(figures.ceiling_share, "%", higher_is_better=True, witness="track_speedup")
    def track_ceiling_share(self, *params: Param) -> Tracked:
        """GB/s or TFLOP/s, as a share of what this card was measured to reach."""
        return tracked(figures.ceiling_share(self.measurement))


@cache
def _measurement(suite: type[KernelBenchmark], params: tuple[Param, ...]) -> Measurement:
    case = suite.case_id(params)
    if journal := os.environ.get(JOURNAL_VARIABLE):
        return Journal(Path(journal)).read().cases[str(case)]
    # Without the plugin nothing has been measured in advance. This is slow, but right.
    folder = Path(sys.modules[suite.__module__.partition(".")[0]].__path__[0])
    environ = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with Supervisor(folder, environ=environ) as supervisor:
        return supervisor.measure(case, timeout_seconds=suite.timeout)
