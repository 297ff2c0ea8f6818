"""A decoder layer's norms, each computed as one step with the linear layers that come after it."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Linear

from ..linear.normed import normed_block
from ..linear.records import Layer
from ..runtime.dispatch import is_eager, is_unhooked
from ..runtime.recompute import remembered, remembered_if_any
from ..runtime.sharding import dtensors, local
from ..scaled_mm.arguments import biases_alike
from ..scaled_mm.ops import fp8_qkv
from ..scaled_mm.tiles import FEW_TOKENS
from . import adapters, fp8_linears, mlps
from .forwards import StandIn
from .norms import settings
from .residual import Residual, add_route, normed
from .wrappers import first_obstacle, only_watches_output, parallel_of


class Computed(StandIn):
    """A child whose result for one input is known. Any other call goes to the child."""

    def __init__(self, child: Any, given: Tensor | None, result: Tensor | None) -> None:
        self._child, self._given, self._result = child, given, result

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if not (args or kwargs) and self._is_given(x):
            return self._result
        return self._child(x, *args, **kwargs)

    def _is_given(self, x: Any) -> bool:
        given = self._given
        # Neither of the last two counts the writes to a tensor.
        if given is None or is_compiling() or given.is_inference():
            return x is given
        # A backward hook hands on an alias of its module's input.
        same = x is given or (type(x) is Tensor and x.requires_grad and x.is_set_to(given))
        return same and not given._version  # Nothing has overwritten it.


class ComputedMlp(Computed):
    """An MLP that is computed when the norm before it is called."""

    def __init__(self, mlp: Any) -> None:
        super().__init__(mlp, None, None)

    def after(self, norm: Any, x: Any) -> Any:
        """Stand in for a call of that norm."""
        if type(x) is not Residual or x.update is None:
            return normed(norm, x)
        if not (route := remembered_if_any(norm._modules, self._route(norm, x.stream, x.update))):
            return normed(norm, x)
        x.stream, self._given, self._result = normed_block(x.stream, x.update, *route)
        x.update = None
        return self._given

    def _route(self, norm: Any, x: Tensor, update: Tensor) -> tuple[Any, ...] | None:
        if not (recipe := mlps.replaceable(mlp := self._child)):
            return None
        linears = [mlp._modules[name] for name in recipe.linears]
        if not (update.requires_grad or x.requires_grad or any(map(adapters.is_adapted, linears))):
            return None
        own = _training_norm(norm, x, update)
        if not own or (update.shape, update.dtype) != (x.shape, x.dtype):
            return None
        layers = mlps.as_block(linears, x)
        return (own, layers, recipe.activation) if _fit(layers, x) else None


def _training_norm(norm: Any, x: Tensor, *others: Tensor) -> tuple[Tensor, float, float] | None:
    """Return the norm's settings, if `normed_block` may take its place."""
    if is_compiling() or not (torch.is_grad_enabled() and add_route(norm) is True):
        return None
    own = settings(norm)
    return own if is_eager((x, own[0], *others)) and own[0].dtype == x.dtype else None


def _fit(layers: list[Layer] | None, x: Tensor) -> bool:
    return layers is not None and adapters.needs_no_cast(layers, x)


Ahead = tuple[Tensor, Tensor, dict[str, Any]]
"""The residual, the normed values and stand-ins for the attention's linear layers."""


def project(norm: Any, attention: Any, names: tuple[str, ...], x: Tensor) -> Ahead | None:
    """Return None if nothing fuses."""
    children = attention._modules
    if len(names) == 3 and (ahead := _in_fp8(norm, attention, names, x)):
        return ahead
    adapted = [n for n, c in children.items() if type(c) is not Linear and adapters.is_adapted(c)]
    if not adapted and (is_compiling() or not x.requires_grad):
        return None
    if not remembered(attention, _is_reachable(attention) and len(names) <= 3):
        return None
    linears, outputs = [children.get(name) for name in names], []
    if route := remembered_if_any(norm, _route(norm, attention, names, linears, x)):
        x, result, *outputs = normed_block(x, None, *route)
        others = [name for name, child in children.items() if type(child) is Linear] + adapted
    elif adapted:
        result, others = norm(x), adapted
        if layers := adapters.fusable(children, linears, result):
            outputs = [*adapters.fused(layers, result)]
    else:
        return None
    stand_ins: dict[str, Any] = {
        name: Computed(linear, result, output)
        for name, linear, output in zip(names, linears, outputs, strict=False)
    }
    for name in others:
        if name not in stand_ins:
            stand_ins[name] = StandIn(children[name], adapters.call)
    return x, result, stand_ins


def _is_reachable(attention: Any) -> bool:
    return is_unhooked(attention) if is_compiling() else only_watches_output(attention)


def _in_fp8(norm: Any, attention: Any, names: tuple[str, ...], x: Tensor) -> Ahead | None:
    """On few tokens, the three layers are too small to fill the GPU one by one."""
    if type(attention._modules.get(names[0])) is Linear or not _is_reachable(attention):
        return None
    linears = [attention._modules.get(name) for name in names]
    layers = fp8_linears.fusable(linears, x, together=3)
    if layers is None or x.numel() > FEW_TOKENS * x.shape[-1] or not biases_alike(layers):
        return None
    result = norm(x)
    outputs = zip(names, linears, fp8_qkv(result, layers), strict=True)
    return x, result, {name: Computed(linear, result, out) for name, linear, out in outputs}


def _route(
    norm: Any, attention: Any, names: tuple[str, ...], linears: list[Any], x: Tensor
) -> tuple[Any, ...] | None:
    """Return `normed_block`'s later arguments. The process group is one that splits the heads."""
    if not (own := _training_norm(norm, x)):
        return None
    layers, group = adapters.layers_for(linears, x), None
    parallel = layers is None and not _obstacle(norm, attention, names) and parallel_of(linears[0])
    if parallel and x.numel():
        layers = [Layer(local(linear.weight), local(linear.bias)) for linear in linears]
        group = parallel.mesh.get_group()
    return (own, layers, None, group) if _fit(layers, x) else None


def limit(norm: Any, attention: Any, names: tuple[str, ...]) -> str | None:
    if not any(map(adapters.is_adapted, attention.children())):
        if any(map(fp8_linears.is_patched, attention.children())):
            return None  # That fusion is for training, of which the FP8 layers' report speaks.
        reason = _obstacle(norm, attention, names)
        return reason and f"the projections are not fused with their norm, since {reason}"
    reason = adapters.unfused(attention, tuple(attention._modules))
    if not only_watches_output(attention):
        reason = "the attention has hooks or a wrapper"
    return reason and f"not every adapter of the attention is fused, since {reason}"


def _obstacle(norm: Any, attention: Any, names: tuple[str, ...]) -> str | None:
    if add_route(norm) is not True:
        return "the norm has hooks"
    if not (only_watches_output(attention) and set(names) <= attention._modules.keys()):
        return "the attention has hooks or a wrapper"
    if found := first_obstacle(attention, names, bias=True):
        return found
    first, *others = (parallel_of(attention._modules[name]) for name in names)
    by_heads = first is None or (
        first.splits_output and first.local and first.given == (dtensors().Replicate(),)
    )
    return None if by_heads and others == [first] * len(others) else "they are not split by heads"
