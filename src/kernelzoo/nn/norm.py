"""The RMSNorm module."""

from typing import Self

import torch
from torch import Tensor

from ..integrations import norms
from ..integrations.probing import Mismatch, isolated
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
        try:
            if not isinstance(norm, torch.nn.Module):
                raise Mismatch("it is no module")
            recipe = isolated(norms.recognise, norm)
            if recipe.gate or not recipe.weight:
                raise Mismatch("it takes a gate" if recipe.gate else "it has no weight")
        except Mismatch as reason:
            raise TypeError(
                f"norm is a {type(norm).__name__}, and {reason}; expected a norm like Llama's or "
                "Gemma's"
            ) from None
        weight, eps = getattr(norm, recipe.weight), getattr(norm, recipe.eps)
        adopted = cls(len(weight), eps, weight_offset=recipe.offset, device="meta")
        adopted.weight = weight
        return adopted.train(norm.training)

    def reset_parameters(self) -> None:
        """Make the scale 1."""
        torch.nn.init.constant_(self.weight, 1.0 - self.weight_offset)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, self.eps, weight_offset=self.weight_offset)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}, weight_offset={self.weight_offset}"
