"""The arguments of the FP8 linear layers, and their checks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..fp8.arguments import FP8, SCALE_DTYPES
from ..mlp.activation_ops import ACTIVATIONS
from ..moe.formats import GROUP
from ..runtime import checks
from ..runtime.sizes import ceil_div


class Layer(NamedTuple):
    """A weight's value is `weight * scale`."""

    weight: Tensor
    scale: Tensor
    bias: Tensor | None = None


def layers_of(tensors: Sequence[Any], each: int) -> list[Layer]:
    """`each` is 2 for weights and scales in turn, or 3 with biases."""
    return [Layer(*tensors[start : start + each]) for start in range(0, len(tensors), each)]


def granularities(layer: Layer) -> list[str]:
    """Say what the scale's shape can stand for. Where several fit, they give the same result."""
    rows, columns = layer.weight.shape
    shapes: dict[str, list[tuple[int, ...]]] = {
        "block": [(ceil_div(rows, GROUP), ceil_div(columns, GROUP))],
        "row": [(rows, 1), (rows,)],
        "tensor": [(), (1,), (1, 1)],
    }
    return [name for name, fitting in shapes.items() if tuple(layer.scale.shape) in fitting]


def shared_granularity(layers: Sequence[Layer]) -> str | None:
    """Return the granularity with which one GEMM can take all these layers' scales."""
    first, *others = map(granularities, layers)
    if any(layer.scale.dtype != layers[0].scale.dtype for layer in layers):
        return None
    return next((name for name in first if all(name in other for other in others)), None)


def check_linear(x: Any, weight: Any, scale: Any, bias: Any) -> None:
    _check_x(x)
    _check_layer(("weight", "weight_scale", "bias"), Layer(weight, scale, bias), x, x.shape[-1])


def check_qkv(x: Any, *tensors: Any) -> None:
    """Takes the weight, the scale and the bias of each of three layers."""
    _check_x(x)
    layers = layers_of(tensors, 3)
    for name, layer in zip("qkv", layers, strict=True):
        _check_layer(_names(name), layer, x, x.shape[-1])
    if not biases_alike(layers) or shared_granularity(layers) is None:
        raise ValueError(
            "the layers' scales or biases differ in kind; expected alike ones, or a call of "
            "fp8_linear for each"
        )


def biases_alike(layers: Sequence[Layer]) -> bool:
    """Whether none has a bias, or all have one in the same dtype."""
    return len({None if layer.bias is None else layer.bias.dtype for layer in layers}) == 1


def check_mlp(x: Any, *values: Any) -> None:
    """Takes the weight and the scale of the gate, up and down layers, and then the activation."""
    gate, up, down = layers_of(values[:6], 2)
    _check_x(x)
    _check_layer(_names("gate"), gate, x, x.shape[-1])
    _check_layer(_names("up"), up, x, x.shape[-1])
    checks.shape("up_weight", up.weight, gate.weight.shape, "like gate_weight")
    _check_layer(_names("down"), down, x, gate.weight.shape[0], "row of gate_weight")
    checks.dtype("up_scale", up.scale, gate.scale.dtype, "like gate_scale")
    if shared_granularity((gate, up)) is None:
        why = "like gate_scale, since one GEMM computes both"
        checks.shape("up_scale", up.scale, gate.scale.shape, why)
    checks.choice("activation", values[6], ACTIVATIONS)


def _names(layer: str) -> tuple[str, str, str]:
    return f"{layer}_weight", f"{layer}_scale", f"{layer}_bias"


def _check_x(x: Any) -> None:
    checks.float_tensors(x=x)
    checks.has_axis("x", x)


def _check_layer(
    names: tuple[str, str, str], layer: Layer, x: Tensor, columns: int, of: str = "column of x"
) -> None:
    weight, scale, bias = names
    typed: dict[str, tuple[Any, tuple[torch.dtype, ...]]] = {"x": (x, checks.FLOATS)}
    typed |= {weight: (layer.weight, (FP8,)), scale: (layer.scale, SCALE_DTYPES)}
    checks.typed_tensors(
        typed | ({} if layer.bias is None else {bias: (layer.bias, checks.FLOATS)})
    )
    if layer.weight.dim() != 2 or layer.weight.shape[1] != columns:
        raise ValueError(
            f"{weight} has shape {list(layer.weight.shape)}; expected [rows, {columns}], with a "
            f"column for each {of}"
        )
    rows = layer.weight.shape[0]
    if not granularities(layer):
        raise ValueError(
            f"{scale} has shape {list(layer.scale.shape)}; expected [] for all of {weight}, "
            f"[{rows}, 1] for its rows, or [{ceil_div(rows, GROUP)}, {ceil_div(columns, GROUP)}] "
            f"for its blocks of {GROUP} by {GROUP}"
        )
    if layer.bias is not None:
        checks.shape(bias, layer.bias, (rows,), f"a value for each row of {weight}")
