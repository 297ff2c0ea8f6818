"""A decoder layer's first norm and its attention's projections, computed ahead as one step."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Linear

from ..norm.projections import normed_projections
from ..runtime.dispatch import autocasting, is_eager, is_unhooked
from ..runtime.recompute import remembered
from ..runtime.sharding import dtensors, local
from . import adapters
from .forwards import StandIn
from .norms import settings
from .residual import add_route
from .wrappers import first_obstacle, only_watches_output, parallel_of, plain_parameters


class Computed(StandIn):
    """A child whose result for one input is known. Any other call goes to the child."""

    def __init__(self, child: Any, given: Tensor, result: Tensor) -> None:
        self._child, self._given, self._result = child, given, result

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if not (args or kwargs) and self._is_given(x):
            return self._result
        return self._child(x, *args, **kwargs)

    def _is_given(self, x: Any) -> bool:
        given = self._given
        if is_compiling() or given.is_inference():  # Neither counts the writes to a tensor.
            return x is given
        # A backward hook hands on an alias of its module's input.
        same = x is given or (type(x) is Tensor and x.requires_grad and x.is_set_to(given))
        return same and not given._version  # Nothing has overwritten it.


Ahead = tuple[Tensor, Tensor, dict[str, Any]]
"""The residual, the normed values and stand-ins for the attention's linear layers."""


def project(norm: Any, attention: Any, names: tuple[str, ...], x: Tensor) -> Ahead | None:
    """Return None if nothing fuses."""
    stand_ins = {
        name: StandIn(child, adapters.call)
        for name, child in attention._modules.items()
        if type(child) is not Linear and adapters.is_adapted(child)
    }
    if stand_ins:
        return _with_adapters(norm, attention, names, x, stand_ins)
    return None if is_compiling() else _without_adapters(norm, attention, names, x)


def _with_adapters(
    norm: Any, attention: Any, names: tuple[str, ...], x: Tensor, stand_ins: dict[str, Any]
) -> Ahead | None:
    reachable = is_unhooked(attention) if is_compiling() else only_watches_output(attention)
    if not remembered(attention, reachable):
        return None
    own = settings(norm) if add_route(norm) is True else None
    if remembered(norm, own is not None and is_eager((x, own[0]))):
        x, normed = normed_projections(x, *(own := own or settings(norm)), None)
        adapters.mark_source(normed, x, own)
    else:
        normed = norm(x)
    linears = [attention._modules.get(name) for name in names]
    if layers := len(names) <= 3 and adapters.fusable(attention._modules, linears, normed):
        known = zip(names, linears, adapters.fused(layers, normed), strict=True)
        stand_ins |= {name: Computed(linear, normed, output) for name, linear, output in known}
    return x, normed, stand_ins


def _without_adapters(norm: Any, attention: Any, names: tuple[str, ...], x: Tensor) -> Ahead | None:
    linears = [attention._modules.get(name) for name in names]
    tensors = plain_parameters(linears)
    route = remembered(attention, _route(norm, attention, names, x, tensors))
    if route is None:
        return None
    if tensors is None:
        tensors = [local(getattr(each, name)) for name in ("weight", "bias") for each in linears]
    x, normed, *outputs = normed_projections(x, *settings(norm), route[0], *tensors)
    known = zip(names, linears, outputs, strict=True)
    return x, normed, {name: Computed(linear, normed, output) for name, linear, output in known}


def _route(
    norm: Any, attention: Any, names: tuple[str, ...], x: Tensor, tensors: list[Any] | None
) -> tuple[Any] | None:
    """Return, in a tuple, the process group that splits the heads. None is for no fusion."""
    if not (x.requires_grad and torch.is_grad_enabled() and add_route(norm) is True):
        return None
    weight, group = settings(norm)[0], None
    if not (is_eager((x, weight)) and only_watches_output(attention)):
        return None
    if tensors is None:
        if _obstacle(norm, attention, names):
            return None
        if (parallel := parallel_of(attention._modules[names[0]])) is None:
            return None
        group, tensors = parallel.mesh.get_group(), [attention._modules[n].weight for n in names]
    dtypes = {x.dtype, weight.dtype, *[tensor.dtype for tensor in tensors[: len(names)]]}
    if autocasting():
        dtypes.add(torch.get_autocast_dtype(x.device.type))
    return (group,) if len(dtypes) == 1 else None


def limit(norm: Any, attention: Any, names: tuple[str, ...]) -> str | None:
    if not any(map(adapters.is_adapted, attention.children())):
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
