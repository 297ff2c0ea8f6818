"""A lazy residual stream, in which an add waits for the norm after it and is fused with that."""

from typing import Any

import torch
from torch import Tensor

from ..norm.ops import add_rms_norm
from ..runtime.dispatch import is_unhooked
from ..runtime.recompute import remembered
from ..runtime.sharding import is_dtensor, local
from .forwards import RECIPE
from .lazy import Lazy, computed
from .norms import settings
from .wrappers import parallel_of


class Residual(Lazy):
    """The residual stream, perhaps with an update that is still to be added."""

    def __init__(self, stream: Tensor, update: Tensor | None = None) -> None:
        self.stream, self.update = stream, update

    def value(self) -> Tensor:
        if self.update is not None:
            self.stream, self.update = self.stream + self.update, None
        return self.stream

    def record(self, name: str, *operands: Any) -> "Residual | None":
        if name == "add" and isinstance(operands[0], Tensor):
            return Residual(self.value(), operands[0])
        return None


def normed(norm: Any, x: Any) -> Any:
    """Stand in for a call of one of our norms."""
    if type(x) is not Residual or x.update is None or x.update.shape != x.stream.shape:
        return norm(computed(x))
    route = remembered(norm, add_route(norm))
    if not route:
        return norm(x.value())
    update, stream, (weight, eps, offset) = x.update, x.stream, settings(norm)
    if update.dtype != stream.dtype and not torch.is_autocast_enabled(update.device.type):
        dtype = torch.promote_types(update.dtype, stream.dtype)
        update, stream = update.to(dtype), stream.to(dtype)
    if route is True:
        result, summed = add_rms_norm(update, stream, weight, eps, weight_offset=offset)
    else:
        rows = route.enter(update), route.enter(stream)
        result, whole = add_rms_norm(*rows, weight, eps, weight_offset=offset)
        result, summed = route.leave(result), whole if is_dtensor(stream) else local(whole)
    x.stream, x.update = summed, None
    return result


def add_route(norm: Any) -> Any:
    """Return whether the add is fused, or the sequence parallelism under which it is."""
    if RECIPE not in norm.__dict__:  # It has been replaced since the layer was patched.
        return False
    if is_unhooked(norm):
        return True
    parallel = parallel_of(norm)
    return parallel if parallel and parallel.style == "sequence" else False
