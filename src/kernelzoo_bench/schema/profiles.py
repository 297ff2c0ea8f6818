"""What `kernelzoo profile` is asked to record, and what it finds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recording:
    """How many calls each phase of the schedule has, and what else the trace holds."""

    wait: int
    warmup: int
    active: int
    shapes: bool
    stacks: bool
    memory: bool


@dataclass(frozen=True)
class ProfileEvent:
    """One run of a kernel, or of a host operator without its children."""

    name: str
    seconds: float
    allocated_bytes: int = 0


@dataclass(frozen=True)
class Profile:
    calls: int
    kernels: list[ProfileEvent]
    host: list[ProfileEvent]
    busy_seconds: float
    """How long any kernel was running. Overlapping kernels make this less than their sum."""
    peak_bytes: int
    state_bytes: int = 0
    """What a workload holds between its steps, on a GPU."""
