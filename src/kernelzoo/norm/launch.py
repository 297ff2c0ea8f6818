"""Plans for the norms on a GPU: grids, buffers and bound launches.

Each function takes example tensors and returns a function for all calls like that one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..runtime import layout
from ..runtime.device import Device
from ..runtime.launcher import Launch
from . import kernels, tiles
from .dtypes import backward_sums_in_fp64, forward_sums_in_fp64, output_dtypes


def forward(
    device: Device, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float
) -> Callable[..., tuple[Tensor, Tensor]]:
    normed_dtype, summed_dtype = output_dtypes(x, residual, weight, offset)
    new_normed, new_summed = layout.allocator(x, normed_dtype), layout.allocator(x, summed_dtype)
    launch = _forward_launch(device, x, residual, eps, offset, in_place=False)

    def run(x: Tensor, weight: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        normed = new_normed(x)
        summed = None if residual is None else new_summed(x)
        launch(x, residual, weight, normed, summed)
        return normed, x if summed is None else summed

    return layout.with_dense_rows(run, x, weight, residual)


def in_place(
    device: Device, input: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> Callable[..., None]:
    launch = _forward_launch(device, input, residual, eps, 0.0, in_place=True)
    return layout.with_dense_rows(launch, input, residual, weight, written=2)


def backward(
    device: Device,
    grad_normed: Tensor,
    grad_summed: Tensor | None,
    x: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    weight_grad: bool,
) -> Callable[..., tuple[Tensor, Tensor | None]]:
    new_grad_x, new_grad_weight = (
        layout.allocator(x, x.dtype),
        layout.allocator(weight, weight.dtype),
    )
    if x.numel() == 0:
        return lambda grad_normed, x, weight, grad_summed=None: (
            new_grad_x(x),
            new_grad_weight(weight).zero_() if weight_grad else None,
        )
    width = x.shape[-1]
    rows = layout.row_count(x)
    fp64 = backward_sums_in_fp64(x, weight, offset)
    column_bytes = _column_bytes(grad_normed, grad_summed, x)
    tile, parts = tiles.backward(device, rows, width, column_bytes, fp64)
    strides = {
        "grad_normed_stride": layout.dense_row_stride(grad_normed),
        "grad_summed_stride": layout.dense_row_stride(grad_summed),
        "x_stride": layout.dense_row_stride(x),
    }
    shared = _constants(width, strides, offset, fp64)
    arguments: dict[str, Any] = {"warps": tile.warps, "rows": rows, "eps": eps, "BLOCK": tile.block}
    arguments |= strides | shared
    row_sums = None
    if tile.whole_rows:
        main = Launch(kernels.rms_norm_bwd_wide, (parts,), device, **arguments).run
    else:
        grid, tiling = (parts * tile.blocks(width),), {"ROWS": tile.rows, "STAGES": tile.stages}
        if width > tile.block:
            row_sums = _row_sums(device, x, grad_normed, shared)
        else:
            arguments["sums_ptr"] = None
        main = Launch(kernels.rms_norm_bwd, grid, device, **tiling, **arguments).run
    total = tiles.weight_grad(parts)
    sum_partials = Launch(
        kernels.rms_norm_bwd_weight,
        (total.blocks(width),),
        device,
        warps=total.warps,
        parts=parts,
        WIDTH=width,
        SUMS=shared["SUMS"],
        ROWS=total.rows,
        BLOCK=total.block,
    ).run

    def run(
        grad_normed: Tensor, x: Tensor, weight: Tensor, grad_summed: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        grad_x = new_grad_x(x)
        partials = x.new_empty((parts, width), dtype=torch.float32) if weight_grad else None
        sums = () if row_sums is None else (row_sums(x, grad_normed, weight),)
        main(grad_normed, grad_summed, x, weight, grad_x, partials, *sums)
        if partials is None:
            return grad_x, None
        grad_weight = new_grad_weight(weight)
        sum_partials(partials, grad_weight)
        return grad_x, grad_weight

    return layout.with_dense_rows(run, grad_normed, x, weight, grad_summed)


def _forward_launch(
    device: Device, x: Tensor, residual: Tensor | None, eps: float, offset: float, *, in_place: bool
) -> Callable[..., None]:
    """Return a function of x, the residual, the weight and, unless in place, the two outputs."""
    if x.numel() == 0:
        return lambda *tensors: None
    width = x.shape[-1]
    rows = layout.row_count(x)
    fp64 = forward_sums_in_fp64(x, residual)
    row_bytes = width * _column_bytes(x, residual)
    tile = tiles.forward(device, rows, width, row_bytes, fp64)
    strides = {
        "x_stride": layout.dense_row_stride(x),
        "residual_stride": layout.dense_row_stride(residual),
    }
    shared = _constants(width, strides, offset, fp64)
    bind = partial(
        Launch,
        kernels.rms_norm_fwd,
        (tile.row_tiles(rows) * tile.blocks(width),),
        device,
        warps=tile.warps,
        rows=rows,
        prefetched_rows=tiles.prefetched_rows(rows, width, row_bytes),
        eps=eps,
        IN_PLACE=in_place,
        STREAM=tiles.streams(rows, row_bytes),
        ROWS=tile.rows,
        BLOCK=tile.block,
        **strides,
        **shared,
    )
    if width <= tile.block:
        if in_place:
            return bind(normed_ptr=None, summed_ptr=None, sums_ptr=None).run
        return bind(sums_ptr=None).run
    # Operands of different dtypes promote to fp32, where the sum needs no rounding.
    round_sum = not in_place and residual is not None and residual.dtype == x.dtype
    main, row_sums = bind().run, _row_sums(device, x, residual, shared, round_sum=round_sum)
    return lambda x, residual, weight, normed=None, summed=None: main(
        x, residual, weight, normed, summed, row_sums(x, residual, None)
    )


def _constants(width: int, strides: dict[str, int], offset: float, fp64: bool) -> dict[str, object]:
    return {
        "WIDTH": width,
        "ALIGN": layout.alignment(width, *strides.values()),
        "OFFSET": offset,
        "SUMS": tl.float64 if fp64 else tl.float32,
    }


def _row_sums(
    device: Device,
    x: Tensor,
    other: Tensor | None,
    shared: dict[str, object],
    *,
    round_sum: bool = False,
) -> Callable[[Tensor, Tensor | None, Tensor | None], Tensor]:
    rows = layout.row_count(x)
    dtype = torch.float64 if shared["SUMS"] == tl.float64 else torch.float32
    launch = Launch(
        kernels.rms_norm_row_sums,
        (rows,),
        device,
        warps=tiles.WIDE_WARPS,
        x_stride=layout.dense_row_stride(x),
        other_stride=layout.dense_row_stride(other),
        ROUND_SUM=round_sum,
        BLOCK=tiles.WIDE_BLOCK,
        **shared,
    )

    def run(x: Tensor, other: Tensor | None, weight: Tensor | None) -> Tensor:
        sums = x.new_empty((rows, 2), dtype=dtype)
        launch.run(x, other, weight, sums)
        return sums

    return run


def _column_bytes(*tensors: Tensor | None) -> int:
    return sum(tensor.element_size() for tensor in tensors if tensor is not None)
