"""What one call of a case ran: its kernels, their machine code, its buffers and its Python."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from .records import CaseId, Status

# A line of a journal that is outside these is damaged.
_Bytes = Annotated[int, Meta(ge=0, le=2**62)]
_Seconds = Annotated[float, Meta(ge=-1e9, le=1e9)]


@dataclass(frozen=True)
class Binary:
    """What a kernel was compiled to."""

    digest: str
    """A hash of the instructions alone, so that moving a line of source does not change it."""
    tiles: dict[str, str]
    """A Triton kernel's compile-time arguments, with the numbers of warps and stages."""
    registers: int
    spilled_bytes: int
    """A thread's local memory. Triton kernels use it only for spills, and others for arrays too."""
    shared_bytes: _Bytes
    instructions: int
    wgmma: int = 0
    """How many of the instructions are Hopper's `wgmma`."""
    serialised: bool = False
    """Whether ptxas made each of those wait for the one before."""


@dataclass(frozen=True)
class Kernel:
    name: str
    launches: int
    """In one call."""
    seconds: _Seconds | None = None
    """What those launches add to a call. Time that overlaps an earlier kernel is that one's."""
    grid: list[int] = field(default_factory=list)
    binary: Binary | None = None
    """None unless it is a Triton kernel, or one of the project's own libraries has it."""
    scalars: dict[str, str] | None = None
    """The numbers that its first launch was passed, where they were looked at."""


@dataclass(frozen=True)
class Trace:
    case: CaseId
    status: Status = "ok"
    reason: str = ""
    kernels: list[Kernel] = field(default_factory=list)
    """In the order of their first launches."""
    compiled_for: str | None = None
    """The architecture, where the kernels were compiled but not run. Then only Triton's appear."""
    buffers: int | None = None
    """How many tensors the call allocated."""
    buffer_bytes: _Bytes | None = None
    python_seconds: dict[str, _Seconds] = field(default_factory=dict)
    """The functions that took the host longest, under cProfile and without their Python callees."""


def kernel_seconds(kernels: Iterable[Kernel]) -> float:
    """Return what they take in one call. Those that were not timed add nothing."""
    return sum(kernel.seconds or 0 for kernel in kernels)
