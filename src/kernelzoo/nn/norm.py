"""The RMSNorm module."""

from typing import Self

import torch
from torch import Tensor

from ..norm.ops import rms_norm
from ..runtime import checks


class RMSNorm(torch.nn.Module):
    """`kernelzoo.rms_norm` with a learned weight, and the state dict of transformers' norms."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        *,
        weight_offset: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.size("hidden_size", hidden_size)
        checks.number("eps", eps, minimum=0)
        checks.number("weight_offset", weight_offset)
        self.eps = eps
        self.weight_offset = weight_offset
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.reset_parameters()

    @classmethod
    def from_transformers(cls, norm: torch.nn.Module) -> Self:
        """Adopt a transformers RMSNorm: the same weight Parameter, eps and offset.

        The offset is read from what the norm computes, since class names do not tell. A module
        that computes anything else, such as a LayerNorm or a gated norm, is refused.
        """
        kind = type(norm).__name__
        weight = getattr(norm, "weight", None)
        eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
        if not isinstance(weight, torch.nn.Parameter) or weight.dim() != 1 or eps is None:
            raise TypeError(
                f"norm is a {kind}; expected an RMSNorm module with a one-axis `weight` and a "
                "`variance_epsilon` or `eps`"
            )
        offset = _find_offset(norm, len(weight), eps)
        if offset is None:
            raise TypeError(
                f"norm is a {kind} that does not compute x * rsqrt(mean(x²) + eps) times weight "
                "or 1 + weight from x alone; expected a norm like Llama's or Gemma's"
            )
        adopted = cls(len(weight), eps, weight_offset=offset, device="meta")
        adopted.weight = weight
        return adopted.train(norm.training)

    def reset_parameters(self) -> None:
        """Make the scale 1."""
        torch.nn.init.constant_(self.weight, 1.0 - self.weight_offset)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, self.eps, weight_offset=self.weight_offset)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}, weight_offset={self.weight_offset}"


def _find_offset(norm: torch.nn.Module, width: int, eps: float) -> float | None:
    """Run the norm's own `forward` on a CPU probe, leaving its weight and hooks alone."""
    if [name for name, _ in norm.named_parameters()] != ["weight"]:
        return None
    x = torch.linspace(-1.0, 3.0, width, dtype=torch.float32, device="cpu").view(1, 1, width)
    weight = x.flatten() / 4 + 1
    proxy = object.__new__(type(norm))
    vars(proxy).update(vars(norm), _parameters=norm._parameters | {"weight": weight})
    try:
        seen = type(norm).forward(proxy, x.clone())
    except (TypeError, AttributeError, RuntimeError):  # It needs a gate, or another layout.
        return None
    normed = x * torch.rsqrt(x.square().mean() + eps)
    for offset in (0.0, 1.0):
        if isinstance(seen, Tensor) and torch.allclose(
            seen, normed * (weight + offset), 1e-4, 1e-5
        ):
            return offset
    return None
