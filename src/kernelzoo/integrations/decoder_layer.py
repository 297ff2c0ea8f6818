"""A patched decoder layer, whose norms are fused with the residual adds and the projections.

It steps past a child module only where calling that child would do nothing more.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ..norm.ops import add_rms_norm
from ..norm.projections import normed_projections
from ..runtime.dispatch import autocasting, is_eager, is_plain_linear, is_unhooked
from . import forwards
from .conventions import eps_of

_PLAIN = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")
# Gemma 2 also normalises what each block adds.
_SANDWICH = (*_PLAIN[:3], "pre_feedforward_layernorm", "mlp", "post_feedforward_layernorm")


def skip_reason(stock: Any) -> str | None:
    if _children_called(stock) in (_PLAIN, _SANDWICH):
        return None
    return f"in this release of transformers {stock.__name__} has steps that are unknown here"


def forward_for(stock: Any) -> Callable[..., Tensor]:
    sandwich = _children_called(stock) == _SANDWICH

    @wraps(stock.forward)
    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        norm = self.pre_feedforward_layernorm if sandwich else self.post_attention_layernorm
        # A model passes everything else by name, and all of it is for the attention.
        if args or "attention_mask" not in kwargs or not _is_our_norm(norm):
            return stock.forward(self, hidden_states, *args, **kwargs)
        residual, update = _attend(self.input_layernorm, self.self_attn, hidden_states, kwargs)
        if sandwich:
            update = self.post_attention_layernorm(update)
        if update.dtype != residual.dtype and not torch.is_autocast_enabled(update.device.type):
            dtype = torch.promote_types(update.dtype, residual.dtype)
            update, residual = update.to(dtype), residual.to(dtype)
        normed, residual = add_rms_norm(
            update, residual, norm.weight, eps_of(norm), weight_offset=norm.weight_offset
        )
        update = self.mlp(normed)
        return residual + (self.post_feedforward_layernorm(update) if sandwich else update)

    return forward


def _children_called(stock: Any) -> tuple[str, ...]:
    names: tuple[str, ...] = inspect.unwrap(stock.forward).__code__.co_names
    return names


def _is_our_norm(norm: Any) -> bool:
    return type(norm).forward is forwards.norm and is_unhooked(norm)


def _attend(norm: Any, attention: Any, x: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Return the residual, and what the attention adds to it."""
    matrices = _fusable_matrices(norm, attention, x)
    if not matrices:
        return x, attention(hidden_states=norm(x), **kwargs)[0]
    x, q, k, v = normed_projections(x, norm.weight, eps_of(norm), norm.weight_offset, *matrices)
    # transformers' own code goes on from the projections. Of `hidden_states` it reads the shape.
    proxy = object.__new__(type(attention))
    vars(proxy).update(vars(attention), q_proj=lambda _: q, k_proj=lambda _: k, v_proj=lambda _: v)
    return x, proxy.forward(hidden_states=x, **kwargs)[0]


def _fusable_matrices(norm: Any, attention: Any, x: Tensor) -> list[Tensor]:
    if not (is_eager([x]) and x.requires_grad and torch.is_grad_enabled() and _is_our_norm(norm)):
        return []
    # A class from elsewhere might read the hidden states themselves.
    if not (type(attention).__module__.startswith("transformers.") and is_unhooked(attention)):
        return []
    linears = (attention.q_proj, attention.k_proj, attention.v_proj)
    if not (all(map(is_plain_linear, linears)) and is_eager([norm.weight])):
        return []
    matrices = [linear.weight for linear in linears]
    dtypes = {x.dtype, norm.weight.dtype, *(matrix.dtype for matrix in matrices)}
    if autocasting():
        dtypes.add(torch.get_autocast_dtype(x.device.type))
    return matrices if len(dtypes) == 1 else []
