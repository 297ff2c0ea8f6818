"""Plans for the gated MLP: its buffers, and which of its steps are fused and which go to BLAS.

`projected` is [rows, 2 * width]: each token's gate projection, then its up projection.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..runtime import dispatch, layout
from ..runtime.blas import as_matrix, compact, gemm
from ..runtime.device import Device
from . import launch, portable, tiles
from .launch import Fill

Forward = tuple[Tensor, Tensor | None, Tensor | None]
"""The output, `hidden` and `projected`."""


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
    device: Device | None,
    examples: tuple[Tensor, ...],
    name: str,
    keep_hidden: bool,
    keep_projected: bool,
) -> Callable[..., Forward]:
    """Return a function from x and the weights to the output, and to what it is told to keep."""
    x, *weights = examples
    rows, (out_width, width) = layout.row_count(x), weights[2].shape
    out_shape = (*x.shape[:-1], out_width)
    keeps = keep_hidden or keep_projected
    sizes = tiles.chunks(device, rows, width) if device and not keeps else [rows]
    steps = {size: _steps(device, x, size, weights, name, keep_projected) for size in set(sizes)}

    new_hidden, new_projected, new_out = (
        dispatch.empty(shape, x.dtype, x.device)
        for shape in ((rows, width), (rows, 2 * width), out_shape)
    )

    def run_whole(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Forward:
        project, project_down = steps[rows]
        hidden, projected = new_hidden(), new_projected() if keep_projected else None
        project(x, gate, up, hidden, *(() if projected is None else _halves(projected)))
        out = new_out()  # Only now, when an unfused projection has freed its buffer.
        project_down(hidden, down, out)
        return out, hidden if keep_hidden else None, projected

    def run_chunks(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Forward:
        buffer, out = x.new_empty((max(sizes), width)), x.new_empty(out_shape)
        sources, targets = (
            as_matrix(x).split_with_sizes(sizes),
            as_matrix(out).split_with_sizes(sizes),
        )
        for size, source, target in zip(sizes, sources, targets, strict=True):
            project, project_down = steps[size]
            hidden = buffer[:size]
            project(source, gate, up, hidden)
            project_down(hidden, down, target)
        return out, None, None

    return layout.with_dense_rows(run_whole if len(sizes) == 1 else run_chunks, x)


def _steps(
    device: Device | None, x: Tensor, rows: int, weights: list[Tensor], name: str, keep: bool
) -> tuple[Fill, Fill]:
    """Return the two steps for so many rows of x: up to the hidden values, and on from them."""
    gate_weight, up_weight, down_weight = weights
    x, width = _as_dense_rows(x, rows), len(gate_weight)
    hidden = _example(x, rows, width)
    gate, up = _halves(_example(x, rows, 2 * width)) if keep else (hidden, hidden)
    activate = activation(device, gate, up, name)
    fused = device and launch.projection(device, x, gate_weight, up_weight, name, keep)
    fused_down = device and launch.down(device, hidden, down_weight)

    def project(
        x: Tensor, gate_weight: Tensor, up_weight: Tensor, hidden: Tensor, *kept: Tensor
    ) -> None:
        if fused and layout.aligned(x, gate_weight, up_weight):
            fused(x, gate_weight, up_weight, hidden, *kept)
        else:
            x, (gate, up) = as_matrix(x), kept or (hidden, None)
            activate(gemm(x, gate_weight.T, gate), gemm(x, up_weight.T, up), hidden)

    def project_down(hidden: Tensor, down_weight: Tensor, out: Tensor) -> None:
        if fused_down and layout.aligned(down_weight):
            fused_down(hidden, down_weight, out)
        else:
            gemm(hidden, down_weight.T, as_matrix(out))

    return project, project_down


def projected_gradient(
    device: Device | None, grad: Tensor, down_weight: Tensor, name: str, overwrite: bool
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Return a function from the output's gradient, the down weight and `projected` to its own."""
    rows, width = layout.row_count(grad), down_weight.shape[1]
    gate, up = _halves(_example(grad, rows, 2 * width))
    differentiate = activation_backward(device, _example(grad, rows, width), gate, up, gate, name)
    dense = _as_dense_rows(grad, rows)
    fused = device and launch.projection_backward(device, dense, down_weight, name)

    def run(grad: Tensor, down_weight: Tensor, projected: Tensor) -> Tensor:
        result = projected if overwrite else torch.empty_like(projected)
        halves = _halves(projected)
        results = halves if overwrite else _halves(result)
        if fused and layout.aligned(grad, down_weight, projected):
            fused(grad, down_weight, *halves, *results)
        else:
            differentiate(gemm(as_matrix(grad), down_weight), *halves, *results)
        return result

    return layout.with_dense_rows(run, grad)


def input_gradient(
    device: Device | None, rows: int, gate_weight: Tensor, up_weight: Tensor
) -> Fill:
    """Takes the gradient of `projected`, the two weights and the dense output."""
    half = _halves(_example(gate_weight, rows, 2 * len(gate_weight)))[0]
    fused = device and launch.input_gradient(device, half, gate_weight, up_weight)

    def run(grad_projected: Tensor, gate_weight: Tensor, up_weight: Tensor, out: Tensor) -> None:
        grad_gate, grad_up = _halves(grad_projected)
        if fused and layout.aligned(grad_projected, gate_weight, up_weight):
            fused(grad_gate, grad_up, gate_weight, up_weight, out)
            return
        total = gemm(grad_gate, gate_weight, as_matrix(out))
        if out.dtype == torch.float32:  # One long sum would double the error that fp32 can show.
            total.add_(gemm(grad_up, up_weight))
        else:
            total.addmm_(grad_up, compact(up_weight))

    return run


def weight_gradient(grad: Tensor, inputs: Tensor) -> Tensor:
    return gemm(as_matrix(grad).T, as_matrix(inputs))


def _halves(projected: Tensor) -> tuple[Tensor, ...]:
    return projected.tensor_split(2, 1)


def _example(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device="meta")


def _as_dense_rows(tensor: Tensor, rows: int) -> Tensor:
    """Return an example of so many rows of what `layout.with_dense_rows` makes of `tensor`."""
    shape, strides = (rows, tensor.shape[-1]), (layout.dense_row_stride(tensor), 1)
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")
