"""The FP8 linear layers on DTensors. The tokens may be split, and each rank needs whole weights."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..runtime.sharding import Split, rows


def by_tokens(op: Callable[..., Tensor], x: Tensor, *others: Any) -> Any:
    axes = rows(x)
    split = Split((x, *others), (x, axes))
    own = [split.local(value) if isinstance(value, Tensor) else value for value in others]
    out = op(split.local(x, axes), *own)
    return split.whole(out, axes, (*x.shape[:-1], out.shape[-1]))
