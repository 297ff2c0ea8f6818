"""A decoder layer's first norm and its attention's projections, computed ahead as one step."""

from typing import Any

import torch
from torch import Tensor

from ..norm.projections import normed_projections
from ..runtime.dispatch import autocasting, is_eager
from ..runtime.recompute import remembered
from ..runtime.sharding import dtensors, local
from .forwards import StandIn
from .norms import settings
from .residual import add_route
from .wrappers import first_obstacle, only_watches_output, parallel_of, plain_parameters


class Computed(StandIn):
    """A child whose result for one input is known. Any other call goes to the child."""

    def __init__(self, child: Any, given: Tensor, result: Tensor) -> None:
        self._child, self._given, self._result = child, given, result

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        given = self._given
        # A backward hook hands on an alias of its module's input.
        same = x is given or (type(x) is Tensor and x.requires_grad and x.is_set_to(given))
        if same and not (given._version or args or kwargs):  # Nothing has overwritten it.
            return self._result
        return self._child(x, *args, **kwargs)


def project(
    norm: Any, attention: Any, names: tuple[str, ...], x: Tensor
) -> tuple[Tensor, Tensor, dict[str, Computed]] | None:
    """Return the residual, the normed values and stand-ins for the projections, if they fuse."""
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
        if obstacle(norm, attention, names):
            return None
        if (parallel := parallel_of(attention._modules[names[0]])) is None:
            return None
        group, tensors = parallel.mesh.get_group(), [attention._modules[n].weight for n in names]
    dtypes = {x.dtype, weight.dtype, *[tensor.dtype for tensor in tensors[: len(names)]]}
    if autocasting():
        dtypes.add(torch.get_autocast_dtype(x.device.type))
    return (group,) if len(dtypes) == 1 else None


def obstacle(norm: Any, attention: Any, names: tuple[str, ...]) -> str | None:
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
