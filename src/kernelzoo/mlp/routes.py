"""Plans for the gated MLP: its buffers, and which of its steps are fused and which go to BLAS.

`projected` is [rows, 2 * width]: each token's gate projection, then its up projection. BLAS is
always given its output, which keeps autocast out of it.
"""

from collections.abc import Callable
from functools import partial
from math import gcd, prod

import torch
from torch import Tensor

from ..runtime import layout
from ..runtime.device import Device
from . import launch, portable
from .launch import Fill

# 256 rows of fp32, the most that one tile takes, then span less than 2 GiB.
_LONGEST_BLAS_STRIDE = 1 << 21


def activation(device: Device | None, gate: Tensor, up: Tensor, name: str) -> Fill:
    if device is None:
        return partial(portable.activation, name=name)
    return launch.activation(device, gate, up, name)


def activation_backward(
    device: Device | None, grad: Tensor, gate: Tensor, up: Tensor, result: Tensor, name: str
) -> Fill:
    if device is None:
        return partial(portable.activation_backward, name=name)
    return launch.activation_backward(device, grad, gate, up, result, name)


def forward(
    device: Device | None, examples: tuple[Tensor, ...], name: str, keep: bool
) -> Callable[..., tuple[Tensor, Tensor, Tensor | None]]:
    """Return a function from x and the weights to the output, `hidden` and any kept `projected`."""
    x, gate_weight, up_weight, down_weight = examples
    rows, width = prod(x.shape[:-1]), len(gate_weight)
    out_shape = (*x.shape[:-1], len(down_weight))
    hidden = _example(x, rows, width)
    gate, up = _halves(_example(x, rows, 2 * width)) if keep else (hidden, hidden)
    activate = activation(device, gate, up, name)
    project = device and launch.projection(device, _as_dense_rows(x), gate_weight, up_weight, name)
    down = device and launch.down(device, hidden, down_weight)

    def run(
        x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        hidden = x.new_empty((rows, width))
        projected = x.new_empty((rows, 2 * width)) if keep else None
        halves = (None, None) if projected is None else _halves(projected)
        if project and _aligned(x, gate_weight, up_weight):
            project(x, gate_weight, up_weight, hidden, *halves)
        else:
            gate = _product(_rows(x), gate_weight.T, halves[0] if keep else hidden)
            up = _product(_rows(x), up_weight.T, halves[1])
            activate(gate, up, hidden)
            del up
        out = x.new_empty(out_shape)
        if down and _aligned(down_weight):
            down(hidden, down_weight, out)
        else:
            _product(hidden, down_weight.T, _rows(out))
        return out, hidden, projected

    return layout.with_dense_rows(run, x)


def projected_gradient(
    device: Device | None, grad: Tensor, down_weight: Tensor, name: str, overwrite: bool
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Return a function from the output's gradient, the down weight and `projected` to its own."""
    rows, width = prod(grad.shape[:-1]), down_weight.shape[1]
    gate, up = _halves(_example(grad, rows, 2 * width))
    differentiate = activation_backward(device, _example(grad, rows, width), gate, up, gate, name)
    fused = device and launch.projection_backward(device, _as_dense_rows(grad), down_weight, name)

    def run(grad: Tensor, down_weight: Tensor, projected: Tensor) -> Tensor:
        result = projected if overwrite else torch.empty_like(projected)
        halves = _halves(projected)
        results = halves if overwrite else _halves(result)
        if fused and _aligned(grad, down_weight, projected):
            fused(grad, down_weight, *halves, *results)
        else:
            differentiate(_product(_rows(grad), down_weight), *halves, *results)
        return result

    return layout.with_dense_rows(run, grad)


def input_gradient(
    grad_projected: Tensor, x: Tensor, gate_weight: Tensor, up_weight: Tensor
) -> Tensor:
    grad_gate, grad_up = _halves(grad_projected)
    grad_x = x.new_empty(x.shape)
    total = _product(grad_gate, gate_weight, _rows(grad_x))
    if x.dtype == torch.float32:  # One long sum would double the error that fp32 can show.
        total.add_(_product(grad_up, up_weight))
    else:
        total.addmm_(grad_up, _compact(up_weight))
    return grad_x


def weight_gradient(grad: Tensor, inputs: Tensor) -> Tensor:
    return _product(_rows(grad).T, _rows(inputs))


def _product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    if out is None:
        out = left.new_empty((left.shape[0], right.shape[1]))
    return torch.mm(_compact(left), _compact(right), out=out)


def _compact(matrix: Tensor) -> Tensor:
    """cuBLAS faults on rows that lie gigabytes apart."""
    return matrix.contiguous() if max(matrix.stride()) > _LONGEST_BLAS_STRIDE else matrix


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]


def _halves(projected: Tensor) -> tuple[Tensor, ...]:
    return projected.tensor_split(2, 1)


def _aligned(*tensors: Tensor) -> bool:
    return gcd(16, *map(Tensor.data_ptr, tensors)) == 16


def _example(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device="meta")


def _as_dense_rows(tensor: Tensor) -> Tensor:
    """Return an example of what `layout.with_dense_rows` makes of `tensor`."""
    return _example(tensor, *tensor.shape) if layout.row_stride(tensor) is None else tensor
