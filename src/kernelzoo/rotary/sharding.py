"""Rotary embedding on DTensors. The batch, the heads and the positions may be split."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..runtime.sharding import Split


def rope(
    op: Callable[..., Any], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *options: Any
) -> Any:
    axes = ("batch", "head", "position", None)
    tables = ("batch" if cos.shape[0] > 1 else None, "position", None)
    split = Split((q, k, cos, sin), (q, axes), (k, axes))
    heads = split.local(q, axes), split.local(k, axes)
    q_out, k_out = op(*heads, split.local(cos, tables), split.local(sin, tables), *options)
    return split.whole(q_out, axes, q.shape), split.whole(k_out, axes, k.shape)
