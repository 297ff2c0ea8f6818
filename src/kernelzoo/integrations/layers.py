"""The `layers` of a build for Hugging Face `kernels`.

`kernelize` lends a layer's `forward` to a model's own module, and allows the layer no constructor
and no other member. At its first call, a layer probes the forward that it has replaced, and raises
`ValueError` unless it computes the same. A module with no forward of its own gets the usual one.
"""

import inspect
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..nn.mlp import GEGLUMLP, SwiGLUMLP
from . import mlps, norms, rotary
from .causal_loss import loss_of_hidden, loss_of_logits
from .probing import recipe_of

__all__ = [
    "GEGLUMLP",
    "GatedMLP",
    "GemmaRMSNorm",
    "LigerForCausalLMLoss",
    "LigerForCausalLMLossLayer",
    "LigerGEGLUMLP",
    "LigerLinear",
    "LigerRMSNorm",
    "LigerSwiGLUMLP",
    "LigerTiledGEGLUMLP",
    "LigerTiledSwiGLUMLP",
    "RMSNorm",
    "RMSNormGated",
    "RMSNormZeroCentered",
    "RotaryEmbedding",
    "SwiGLUMLP",
    "apply_rotary_transformers",
    "liger_rotary_pos_emb",
    "liger_rotary_pos_emb_layer",
]


class _Layer(Module):
    can_torch_compile = True
    has_backward = True


def _is_bare(module: Module) -> bool:
    return type(module).forward is Module.forward or isinstance(module, _Layer)


def _norm(norm: Module, offset: float = 0.0, gate: str | None = None) -> norms.Recipe:
    if not _is_bare(norm):
        return norms.recognise(norm)
    eps = "variance_epsilon" if hasattr(norm, "variance_epsilon") else "eps"
    return norms.Recipe("weight", eps, offset, gate)


def _gemma_norm(norm: Module) -> norms.Recipe:
    return _norm(norm, offset=1.0)


def _gated_norm(norm: Module) -> norms.Recipe:
    return _norm(norm, norms.ROUND_ONCE, "after")


class RMSNorm(_Layer):
    """For a norm like Llama's or Gemma's."""

    def forward(self, hidden_states: Tensor) -> Any:
        return norms.run(self, recipe_of(self, _norm), hidden_states)


class GemmaRMSNorm(_Layer):
    """As `RMSNorm`, but a module with no forward of its own scales by 1 + `weight`."""

    def forward(self, hidden_states: Tensor) -> Any:
        return norms.run(self, recipe_of(self, _gemma_norm), hidden_states)


class RMSNormGated(_Layer):
    """For a norm whose input or result is multiplied by silu(gate)."""

    def forward(self, hidden_states: Tensor, gate: Tensor | None = None) -> Any:
        return norms.run(self, recipe_of(self, _gated_norm), hidden_states, gate)


def _usual_mlp(self: Any, x: Tensor) -> Any:
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def _mlp(mlp: Module) -> mlps.Recipe:
    if _is_bare(mlp):
        return mlps.recognise(mlp, _usual_mlp)._replace(others=())
    return mlps.recognise(mlp)


def _geglu_mlp(mlp: Module) -> mlps.Recipe:
    return mlps.Recipe(getattr(mlp, "activation", "gelu_tanh")) if _is_bare(mlp) else _mlp(mlp)


def _swiglu_mlp(mlp: Module) -> mlps.Recipe:
    return mlps.Recipe(getattr(mlp, "activation", "silu")) if _is_bare(mlp) else _mlp(mlp)


class GatedMLP(_Layer):
    """For an MLP like Llama's, Gemma's or Phi-3's."""

    def forward(self, x: Tensor) -> Any:
        return mlps.run(self, recipe_of(self, _mlp), x)


class _HiddenConstructor:
    """An `__init__` that instances get, while `kernelize` finds `Module`'s on the class."""

    def __get__(self, instance: object, owner: type) -> Any:
        return Module.__init__ if instance is None else MethodType(GEGLUMLP.__init__, instance)


class _ShowsConstructor(type):
    @property
    def __signature__(cls) -> inspect.Signature:
        return inspect.signature(GEGLUMLP)


class LigerGEGLUMLP(_Layer, GEGLUMLP, metaclass=_ShowsConstructor):
    """`GEGLUMLP` when it is built from a config, and `GatedMLP` for `kernelize`."""

    __init__ = _HiddenConstructor()

    def forward(self, x: Tensor) -> Any:
        return mlps.run(self, recipe_of(self, _geglu_mlp), x)


class LigerSwiGLUMLP(_Layer, SwiGLUMLP, metaclass=_ShowsConstructor):
    """`SwiGLUMLP` when it is built from a config, and `GatedMLP` for `kernelize`."""

    __init__ = _HiddenConstructor()

    def forward(self, x: Tensor) -> Any:
        return mlps.run(self, recipe_of(self, _swiglu_mlp), x)


class LigerLinear(_Layer):
    """The module's own `forward`. Liger's only splits the tokens, and we have no faster GEMM."""

    def forward(self, input: Tensor) -> Any:
        kind: Any = torch.nn.Linear if _is_bare(self) else type(self)
        return kind.forward(self, input)


_USUAL_ROTARY = rotary.Recipe(
    ("q", "k", "cos", "sin", "unsqueeze_dim"), 1, ((3, 1), (3, 2), (2, 0)), False, True
)


def _rotary(module: Any) -> rotary.Recipe:
    if _is_bare(module):
        return _USUAL_ROTARY
    return rotary.recognise_function(MethodType(type(module).forward, object.__new__(type(module))))


def _refuse_rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int) -> Any:
    raise ValueError(
        f"q, k and cos have shapes {[list(t.shape) for t in (q, k, cos)]} with unsqueeze_dim "
        f"{unsqueeze_dim}; expected four axes, and constant tables with a row for each position"
    )


def liger_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> Any:
    """transformers' `apply_rotary_pos_emb`, as Llama has it."""
    return rotary.run(_refuse_rotary, _USUAL_ROTARY, q, k, cos, sin, unsqueeze_dim)


class RotaryEmbedding(_Layer):
    """For the functions that transformers marks as "rotary_pos_emb"."""

    def forward(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
    ) -> Any:
        def own(*arguments: Any) -> Any:
            if _is_bare(self):
                return _refuse_rotary(*arguments)
            return type(self).forward(type(self)(), *arguments)

        return rotary.run(own, recipe_of(self, _rotary), q, k, cos, sin, unsqueeze_dim)


def LigerForCausalLMLoss(
    logits: Tensor | None,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    hidden_states: Tensor | None = None,
    lm_head_weight: Tensor | None = None,
    lm_head_bias: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """transformers' `ForCausalLMLoss`. Given the head's input and weight, it needs no logits."""
    for name in ("ce_weight", "label_smoothing", "lse_square_scale", "use_token_scaling"):
        if isinstance(kwargs.get(name), Tensor) or kwargs.get(name):
            raise ValueError(f"{name} is given; expected kernelzoo's own loss functions for that")
    rest = labels, vocab_size, num_items_in_batch, ignore_index, shift_labels
    if hidden_states is not None and lm_head_weight is not None:
        softcap = kwargs.get("final_logit_softcapping")
        return loss_of_hidden(hidden_states, lm_head_weight, lm_head_bias, softcap, *rest)
    if logits is None:
        raise ValueError("logits is None; expected logits, or hidden_states and lm_head_weight")
    return loss_of_logits(logits, *rest)


class LigerForCausalLMLossLayer(_Layer):
    """`LigerForCausalLMLoss` as a layer."""

    def forward(
        self,
        logits: Tensor | None,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        hidden_states: Tensor | None = None,
        lm_head_weight: Tensor | None = None,
        lm_head_bias: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        rest = labels, vocab_size, num_items_in_batch, ignore_index, shift_labels
        head = hidden_states, lm_head_weight, lm_head_bias
        return LigerForCausalLMLoss(logits, *rest, *head, **kwargs)


for _function in (liger_rotary_pos_emb, LigerForCausalLMLoss):
    vars(_function)["can_torch_compile"] = True

# As transformers' marks, kernels-community/rotary and kernels-community/liger-kernels name them.
RMSNormZeroCentered = GemmaRMSNorm
apply_rotary_transformers = liger_rotary_pos_emb_layer = RotaryEmbedding
LigerRMSNorm = RMSNorm
LigerTiledGEGLUMLP = LigerGEGLUMLP
LigerTiledSwiGLUMLP = LigerSwiGLUMLP
