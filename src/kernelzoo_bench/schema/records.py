"""What a measurement leaves behind."""

import re
from dataclasses import dataclass, field
from typing import Literal

Param = int | float | str | bool
Status = Literal["ok", "skipped", "wrong", "failed"]

OURS = "ours"
EAGER = "eager"

REQUEST_VARIABLE = "KERNELZOO_LARGE"
NOT_REQUESTED = f"runs on request: set {REQUEST_VARIABLE}=1"
"""The reason for a skip that says nothing about the commit."""
UNCHECKED = "it has no reference, so its result is not checked"
_MISSING_OP = re.compile(r"[\w.]+ has no [\w.]+|\w+\.[\w.]+ is not installed")


@dataclass(frozen=True)
class CaseId:
    suite: str
    """The benchmark class, as asv names it: `bench_norm.RMSNorm`."""
    params: dict[str, Param]
    version: str

    def __str__(self) -> str:
        return f"{self.suite}({', '.join(map(repr, self.params.values()))})"


@dataclass(frozen=True)
class Timing:
    """One implementation's measurements. Samples at the same index come from the same round."""

    latency_seconds: list[float]
    host_seconds: list[float]
    peak_bytes: int
    error: float
    """The largest relative L2 error among the outputs, against the exact reference."""
    looped: bool = False
    """Whether it waits for the GPU, and so has wall-clock latencies among device times."""
    lone_seconds: list[float] = field(default_factory=list)
    """The latency behind an ordinary kernel, which only small cases have."""


@dataclass(frozen=True)
class PeerTurns:
    """Rounds that ours took with the peers, other than those that its own metrics are from."""

    commit: str
    """Where they took place. Empty for the measurement's own commit."""
    timings: dict[str, Timing]
    alone: Timing | None = None
    """Ours without the peers at that commit, where it was timed both ways."""


@dataclass(frozen=True)
class CardState:
    """A GPU at one moment. None stands for what the driver would not tell."""

    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    temperature_celsius: int | None = None
    utilization_percent: int | None = None
    other_processes: int | None = None
    throttling: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Measurement:
    case: CaseId
    status: Status
    reason: str = ""
    timings: dict[str, Timing] = field(default_factory=dict)
    absent_peers: dict[str, str] = field(default_factory=dict)
    """Why each peer without a timing has none."""
    bytes_moved: int = 0
    flops: int = 0
    floor_seconds: float | None = None
    """The bytes or the FLOPs over this card's measured ceiling, whichever takes longer."""
    native_call_seconds: list[float] = field(default_factory=list)
    """The host cost of `Tensor.add_`, from the same rounds as the timings."""
    steady: bool = True
    card: CardState | None = None
    wall_clock: bool = False
    """Whether a GPU's latencies include the host's time, and are not from a graph."""
    tokens: int = 0
    waited_seconds: list[float] = field(default_factory=list)
    """The samples of `time_call`, where a run asked for them."""
    caveat: str = ""
    """Why its result was not held to the usual standard, if it was not."""
    peer_turns: PeerTurns | None = None
    """The peers, where they are not in `timings`."""

    @property
    def peers_from(self) -> str:
        """The commit at which the peers ran, if that is another."""
        return self.peer_turns.commit if self.peer_turns else ""

    @property
    def disturbed(self) -> bool:
        """Whether another process was on the card."""
        return bool(self.card and self.card.other_processes)

    @property
    def lacks_its_op(self) -> bool:
        """Whether `require` skipped it. Other skips are the benchmark's or the machine's doing."""
        return self.status == "skipped" and bool(_MISSING_OP.fullmatch(self.reason))


@dataclass(frozen=True)
class Conditions:
    """Where and with what a run was measured."""

    started: str
    device: str
    """The GPU's model, or `CPU: ` and the processor's."""
    processor: str
    versions: dict[str, str]
    package_digest: str | None = None
    """A hash of the files of the package that the worker imported."""
    driver: str | None = None
    max_sm_clock_mhz: int | None = None
    power_limit_watts: float | None = None
    card: CardState | None = None
    """The card before the run touched it."""
    card_id: str | None = None
    """The start of its UUID, which tells two cards of one model apart."""
    benchmarks_digest: str | None = None
    """A hash of the benchmarks' source."""
    libraries_digest: str | None = None
    """A hash of the names and versions of all that is installed, but the measured project."""
    copied_from: str | None = None
    """The commit at which this run took place, if it stands for another with the same package."""


def is_cpu(device: object) -> bool:
    """Read a device name as `Conditions` holds it. Results from stock asv have none."""
    return isinstance(device, str) and device.startswith("CPU")
