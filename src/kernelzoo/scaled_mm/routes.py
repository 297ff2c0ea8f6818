"""The steps of the FP8 linear layers on either device. Each function takes examples, and plans.

A plan takes x, and then each layer's weight, its scale, and its bias if it has one.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..fp8.arguments import UE8M0, require_fp8
from ..runtime.device import Device, describe
from ..runtime.layout import dense_and_aligned, row_count, row_stride
from . import launch, portable
from .arguments import Layer, layers_of
from .launch import Input


def result_shape(x: Tensor, *weights: Tensor) -> tuple[int, ...]:
    """Several layers' results follow each other along one axis."""
    if len(weights) == 1:
        return *x.shape[:-1], weights[0].shape[0]
    return (row_count(x) * sum(weight.shape[0] for weight in weights),)


def linears(x: Tensor, layers: Sequence[Layer]) -> Callable[..., Tensor]:
    each = 2 if layers[0].bias is None else 3
    shape = result_shape(x, *[layer.weight for layer in layers])
    if (device := _device(x, layers)) is None:
        return lambda x, *tensors: portable.linears(x, layers_of(tensors, each)).view(shape)
    source, read = _input(x)
    project = launch.projection(device, source, layers, shape)
    return lambda x, *tensors: project.run(read(x), None, [*map(_readable, tensors)])[0]


def gated_mlp(
    x: Tensor, gate: Layer, up: Layer, down: Layer, activation: str
) -> Callable[..., Tensor]:
    if (device := _device(x, (gate, up, down))) is None:
        plain = partial(portable.gated_mlp, activation=activation)
        return lambda x, *tensors: plain(x, *layers_of(tensors, 2))
    (source, read), width = _input(x), len(gate.weight)
    first = launch.projection(device, source, (gate, up), (source.rows, width), activation, down)
    hidden = source._replace(stride=width, quantized=first.requantizes)
    second = launch.projection(device, hidden, (down,), result_shape(x, down.weight))

    def run(x: Tensor, *tensors: Tensor) -> Tensor:
        ready = [*map(_readable, tensors)]
        return second.run(*first.run(read(x), None, ready[:4]), ready[4:])[0]

    return run


def _device(x: Tensor, layers: Sequence[Layer]) -> Device | None:
    """Return None where there is nothing for a kernel to do, too."""
    require_fp8("FP8 linear layers", x.device)
    has_work = x.numel() and all(layer.weight.numel() for layer in layers)
    return describe(x.device) if has_work else None


def _input(example: Tensor) -> tuple[Input, Callable[[Tensor], Tensor]]:
    """Also return a function from x to what kernels are to read: itself, or a copy."""
    stride = row_stride(example)
    source = Input(example.device, example.dtype, row_count(example), example.shape[-1])
    if stride is None:
        return source, Tensor.contiguous
    return source._replace(stride=stride), lambda x: x


def _readable(tensor: Tensor) -> Tensor:
    """Triton has no type for ue8m0."""
    return dense_and_aligned(tensor.view(torch.uint8) if tensor.dtype == UE8M0 else tensor)
