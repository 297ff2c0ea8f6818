"""A case: one call on seeded inputs, with everything needed to judge and time it."""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .schema.records import UNCHECKED

Function = Callable[..., Any]
Outputs = tuple[Tensor, ...]


class Unavailable(NotImplementedError):
    """The thing to be measured is not installed, or does not exist at this commit."""


def require(module: str, name: str) -> Function:
    """Import `name` from `module`. A missing one is `Unavailable`; a broken one raises as it is."""
    try:
        found: Any = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name and f"{module}.".startswith(f"{error.name}."):
            raise Unavailable(f"{error.name} is not installed") from None
        raise
    for part in name.split("."):
        if not hasattr(found, part):
            raise Unavailable(f"{module} has no {name}")
        found = getattr(found, part)
    function: Function = found
    return function


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"dtype is {name!r}; expected a torch dtype such as 'bfloat16'")
    return dtype


def round_counts(declared: object) -> None:
    """Records hold whole numbers, and a declaration may well say `2e9`, or half a byte a value."""
    for name in ("bytes_moved", "flops", "tokens"):
        value = getattr(declared, name)
        if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise ValueError(f"{name} is {value!r}; expected a number of 0 or more")
        object.__setattr__(declared, name, round(value))


class Draw:
    """Seeded random tensors on the device being measured."""

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.device = device
        self.generator = torch.Generator(device).manual_seed(seed)

    def normal(
        self,
        *shape: int,
        dtype: torch.dtype = torch.float32,
        mean: float = 0,
        std: float = 1,
        grad: bool = False,
    ) -> Tensor:
        values = torch.empty(shape, device=self.device).normal_(mean, std, generator=self.generator)
        return values.to(dtype).requires_grad_(grad)

    def integers(self, *shape: int, below: int) -> Tensor:
        return torch.randint(below, shape, device=self.device, generator=self.generator)


class Repacked:
    """A peer that keeps some inputs in a layout of its own, as it would a model's weights.

    `pack` runs outside the timers, from a case's inputs to the peer's, output gradients included.
    `unpack` goes from the peer's results to the case's, and should return views.
    """

    def __init__(
        self,
        function: Function,
        pack: Callable[..., Sequence[Any]],
        unpack: Callable[..., Outputs] = lambda *results: results,
    ) -> None:
        self.function, self._pack, self.unpack = function, pack, unpack
        self._packed: dict[int, tuple[Any, Sequence[Any]]] = {}

    def __call__(self, *inputs: Any) -> Any:
        return self.function(*self.packed(inputs))

    def packed(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if (key := id(inputs[0])) not in self._packed:
            self._packed[key] = (
                inputs[0],
                self._pack(*inputs),
            )  # Held, so that its id stays its own.
        return self._packed[key][1]


@dataclass(frozen=True, kw_only=True)
class Case:
    inputs: Callable[[Draw], Sequence[Any]]
    """Makes the positional arguments that every implementation receives."""
    ours: Function
    reference: Function | None
    """Plain PyTorch. On the inputs it is the eager baseline; on fp64 copies it is the truth.
    With None there is neither, and every report says that the result was not checked."""
    tolerance: float | None = None
    """The relative error that is allowed, in place of twice the reference's own."""
    peers: Mapping[str, Callable[[], Function]] = field(default_factory=dict)
    """Functions that load each peer, so that a missing one costs only itself."""
    hub_peer: Callable[[ModuleType], Function] | None = None
    """Makes a peer of a module from Hugging Face `kernels`, when a command names one."""
    bytes_moved: int = 0
    """The least device memory traffic: each input read once and each output written once.
    Without it there is no bandwidth, and no share of the ceiling."""
    flops: int = 0
    """Matrix FLOPs, where tensor cores could be the limit."""
    flops_dtype: torch.dtype = torch.bfloat16
    overwrites: tuple[int, ...] = ()
    """Positions of the inputs that hold the outputs of an implementation that returns None."""
    output_grads: int = 0
    """How many of the last inputs are gradients of the first outputs. With any, calls include
    backward."""
    loop: bool = False
    """Time back-to-back calls by the wall clock. A graph cannot hold a peer that waits."""
    waiting: tuple[str, ...] = ()
    """Those of "eager" and the peers that wait for the GPU. Only they are timed in a loop."""
    tuning: tuple[str, ...] = ()
    """Those of the peers that tune for minutes, and keep their choices on disk. They run only with
    KERNELZOO_PEERS=all, and tune in a process that times nothing."""
    ranks: int = 0
    """How many processes of a `torch.distributed` group run it together. Only profiles do that."""
    tokens: int = 0
    """How many one call processes, where a rate of them is of interest."""

    def __post_init__(self) -> None:
        round_counts(self)
        if self.tolerance is not None:
            if not (isinstance(self.tolerance, Real) and 0 <= float(self.tolerance) < 1):
                raise ValueError(f"tolerance is {self.tolerance!r}; expected a fraction, as 1e-2")
            if self.reference is None:
                raise ValueError("a tolerance needs a reference to hold the result against")

    @property
    def caveat(self) -> str:
        """What a report has to say if the result is not held to the usual standard."""
        if self.reference is None:
            return UNCHECKED
        return "" if self.tolerance is None else f"held to its own tolerance of {self.tolerance:g}"

    @property
    def suits_a_cpu(self) -> bool:
        """Whether it is small enough to keep a commit's run on a CPU within a few minutes."""
        return self.bytes_moved <= 32 << 20 and self.flops <= 1e9

    def runner(self, function: Function) -> Callable[..., Outputs]:
        """Return a function from this case's inputs to all of `function`'s results."""
        if isinstance(function, Repacked):
            run = self.runner(function.function)
            return lambda *inputs: function.unpack(*run(*function.packed(inputs)))

        def forward(*inputs: Any) -> Outputs:
            result = function(*inputs)
            if result is None:
                return tuple([inputs[position] for position in self.overwrites])
            if isinstance(result, Tensor):
                return (result,)
            return tuple([output for output in result if output is not None])

        def forward_and_backward(*inputs: Any) -> Outputs:
            arguments, grads = inputs[: -self.output_grads], inputs[-self.output_grads :]
            outputs = forward(*arguments)
            leaves = [a for a in arguments if isinstance(a, Tensor) and a.requires_grad]
            found = torch.autograd.grad(outputs[: len(grads)], leaves, grads, allow_unused=True)
            return (*[o.detach() for o in outputs], *[grad for grad in found if grad is not None])

        return forward_and_backward if self.output_grads else forward
