"""Bound launches of the gated MLP's kernels.

Each function takes example tensors, and returns a function that fills the outputs of calls like
that one. For a GEMM it returns None where cuBLAS is to run instead.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime import layout
from ..runtime.architectures import specialized
from ..runtime.device import Device
from ..runtime.launcher import Launch
from ..runtime.sizes import ceil_div, power_of_two
from . import kernels, tiles

Fill = Callable[..., None]


def activation(device: Device, gate: Tensor, up: Tensor, name: str) -> Fill:
    """Takes gate, up and a dense output."""
    return _elementwise(kernels.gated_fwd, device, name, gate_stride=gate, up_stride=up)


def activation_backward(
    device: Device, grad: Tensor, gate: Tensor, up: Tensor, result: Tensor, name: str
) -> Fill:
    """Takes grad, gate, up and two outputs that are laid out like `result`."""
    examples = {"grad_stride": grad, "gate_stride": gate, "up_stride": up, "result_stride": result}
    return _elementwise(kernels.gated_bwd, device, name, **examples)


def _elementwise(kernel: object, device: Device, name: str, **examples: Tensor) -> Fill:
    gate = examples["gate_stride"]
    if gate.numel() == 0:
        return lambda *tensors: None
    width = gate.shape[-1]
    rows = layout.row_count(gate)
    tile = tiles.elementwise(width, gate.element_size())
    strides = {key: layout.dense_row_stride(tensor) for key, tensor in examples.items()}
    launch = Launch(
        kernel,
        (ceil_div(rows, tile.rows) * ceil_div(width, tile.block),),
        device,
        warps=tile.warps,
        rows=rows,
        ACTIVATION=name,
        WIDTH=width,
        ALIGN=layout.alignment(width, *strides.values()),
        ROWS=tile.rows,
        BLOCK=tile.block,
        **strides,
    )
    return layout.with_dense_rows(launch.run, *examples.values())


def projection(
    device: Device, x: Tensor, gate_weight: Tensor, up_weight: Tensor, name: str, keep: bool
) -> Fill | None:
    """Takes x, the two weights, the hidden values, and the two projections if it keeps them."""
    if not (strides := operand_strides(x, gate_weight, up_weight)):
        return None
    x_stride, gate_stride, up_stride = strides
    width, k = gate_weight.shape
    rows = layout.row_count(x)
    arguments: dict[str, Any] = {
        "x_stride": x_stride,
        "gate_stride": gate_stride,
        "up_stride": up_stride,
    }
    arguments |= {"ACTIVATION": name} | ({} if keep else {"gate_ptr": None, "up_ptr": None})
    if rows <= tiles.DECODE_ROWS:
        tile = tiles.projection(device, rows, k, width)
        arguments |= {"BLOCK": power_of_two(tile.columns), "PREFETCH": tile.prefetch}
        return _gemm(kernels.gated_projection_fwd, device, tile, x, width, **arguments)
    if own := specialized(device, __package__):
        fill: Fill | None = own.projection(device, x, gate_weight, up_weight, name, keep)
        return fill
    if not (large := tiles.large_projection(device, rows, k, width)):
        return None
    kernel = kernels.gated_projection_fwd_tiled
    return _gemm(kernel, device, large, x, width, GROUP_M=tiles.GROUP_M, **arguments)


def down(device: Device, hidden: Tensor, weight: Tensor) -> Fill | None:
    """Takes the dense hidden values, the weight and the output."""
    if not (strides := operand_strides(hidden, weight)):
        return None
    width, k = weight.shape
    if layout.row_count(hidden) > tiles.DECODE_DOWN_ROWS:
        own = specialized(device, __package__)
        return own.down(device, hidden, weight) if own else None
    if not (tile := tiles.down(device, layout.row_count(hidden), k, width)):
        return None
    kernel = kernels.down_projection_fwd
    arguments = {"weight_stride": strides[1], "SPLIT_K": tile.split_k, "PREFETCH": tile.prefetch}
    return _gemm(kernel, device, tile, hidden, width, **arguments)


def projection_backward(device: Device, grad: Tensor, weight: Tensor, name: str) -> Fill | None:
    """Takes the output's gradient, the down weight, the two projections and their gradients."""
    if layout.row_count(grad) <= tiles.DECODE_ROWS or not operand_strides(grad, weight):
        return None
    own = specialized(device, __package__)
    return own.projection_backward(device, grad, weight, name) if own else None


def input_gradient(
    device: Device, grad_gate: Tensor, gate_weight: Tensor, up_weight: Tensor
) -> Fill | None:
    """Takes the gradients of the two projections, their weights and the dense output."""
    if len(grad_gate) <= tiles.DECODE_ROWS or not operand_strides(gate_weight, up_weight):
        return None
    own = specialized(device, __package__)
    return own.input_gradient(device, grad_gate, gate_weight, up_weight) if own else None


def operand_strides(*operands: Tensor) -> list[int] | None:
    """`readable_strides`, if the last operand's rows also fill whole vectors of the result."""
    return readable_strides(*operands) if len(operands[-1]) % 8 == 0 else None


def readable_strides(*operands: Tensor) -> list[int] | None:
    """Return the row strides, if the fused kernels can read these operands 16 bytes at a time."""
    strides = [layout.row_stride(operand) or 0 for operand in operands]
    readable = all(
        operand.dtype != torch.float32
        and operand.numel() > 0
        and stride >= operand.shape[-1]
        and layout.alignment(stride, operand.shape[-1]) >= 8
        for operand, stride in zip(operands, strides, strict=True)
    )
    return strides if readable else None


def _gemm(
    kernel: object, device: Device, tile: tiles.Gemm, x: Tensor, width: int, **arguments: object
) -> Fill:
    k = x.shape[-1]
    rows = layout.row_count(x)
    return Launch(
        kernel,
        (tile.programs(rows, width),),
        device,
        warps=tile.warps,
        rows=rows,
        K=k,
        WIDTH=width,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        BLOCK_K=tile.block_k,
        STAGES=tile.stages,
        **arguments,
    ).run
