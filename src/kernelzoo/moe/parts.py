"""The two kinds of part that a `ModularKernel` joins. Subclass either to add your own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor

from .formats import Batches, Tokens, Weights

Format = Literal["standard", "batched"]
"""`Tokens` or `Batches`."""


@dataclass(frozen=True)
class Schedule:
    """What holds for all the rounds of one call."""

    chunk: int
    """The most of its own tokens that this rank prepares in a round."""
    rounds: int
    local_experts: int
    global_experts: int
    expert_map: Tensor | None = None
    owners: Tensor | None = None
    """With several ranks, the one that runs each global expert."""
    recorded: tuple[bool, ...] = (False, False, False)
    """Whether any rank wants a gradient through the tokens, the router weights and the results."""
    absent: int | None = None
    """A rank that records no gradients, and so would not join a backward pass."""


class PrepareFinalize(ABC):
    """Takes quantised tokens to their experts, and brings the weighted sums back."""

    format: ClassVar[Format]
    differentiable: ClassVar[bool] = False
    """Whether autograd can follow it. If not, it runs under `no_grad`, and `backward` raises."""

    @abstractmethod
    def schedule(self, tokens: Tokens, weights: Weights, chunk: int) -> Schedule:
        """Plan a call on all of this rank's tokens, in rounds of at most `chunk`."""

    def refuse(self) -> None:  # noqa: B027 (only parts with several ranks need it)
        """Called in place of `schedule` when this rank's arguments are wrong."""

    @abstractmethod
    def prepare(self, tokens: Tokens, schedule: Schedule) -> tuple[Tokens | Batches, Any]:
        """Return one round's input to the experts, and a receipt for `finalize`."""

    @abstractmethod
    def finalize(self, results: Tensor, receipt: Any) -> Tensor:
        """Return [M, K] for the round's own tokens."""


class Experts(ABC):
    """Runs one rank's experts."""

    format: ClassVar[Format]
    differentiable: ClassVar[bool] = False
    """As for `PrepareFinalize`."""
    any_gating: ClassVar[bool] = False
    """Whether it takes biases, a limit, interleaved rows and "swigluoai". Else they are refused."""

    def check(self, weights: Weights) -> None:  # noqa: B027 (most take any)
        """Raise `ValueError` or `TypeError` for weights that this part cannot run."""

    @abstractmethod
    def apply(self, activations: Any, weights: Weights) -> Tensor:
        """Return the weighted sums of `Tokens`, or each row's unweighted result for `Batches`."""
