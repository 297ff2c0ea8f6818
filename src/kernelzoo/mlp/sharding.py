"""The gated activations and MLP on DTensors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..runtime.sharding import Split, rows


def activation(op: Callable[..., Tensor], gate: Tensor, up: Tensor, name: str) -> Any:
    axes = rows(gate, whole=0)
    split = Split((gate, up), (gate, axes), (up, axes))
    return split.whole(op(split.local(gate, axes), split.local(up, axes), name), axes, gate.shape)


def gated_mlp(
    op: Callable[..., Tensor], x: Tensor, gate: Tensor, up: Tensor, down: Tensor, *options: Any
) -> Any:
    """Where the intermediate size is split, as in tensor parallelism, the result is partial."""
    axes, by_row, by_column = rows(x), ("intermediate", None), (None, "intermediate")
    split = Split((x, gate, up, down), (gate, by_row), (x, axes))
    weights = split.local(gate, by_row), split.local(up, by_row), split.local(down, by_column)
    out = op(split.local(x, axes), *weights, *options)
    return split.whole(out, axes, (*x.shape[:-1], down.shape[0]))
