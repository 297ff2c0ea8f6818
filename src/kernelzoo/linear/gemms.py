"""Plans for sums of GEMMs, whose last term may be low-rank. Each takes examples of its operands.

On sm_90 a sum is one kernel, and each term adds K steps. Elsewhere cuBLAS adds the terms in turn.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..mlp import launch as mlp_launch
from ..mlp import routes as mlp_routes
from ..mlp.tiles import DECODE_ROWS
from ..runtime import dispatch
from ..runtime.architectures import specialized
from ..runtime.blas import as_matrix, compact, gemm
from ..runtime.device import Device
from ..runtime.layout import aligned

Fill = Callable[..., None]
Tensors = Sequence[Tensor]


def own_kernels(device: Device | None, family: str | None, *operands: Tensor) -> Any:
    """The first operand has a row for each token."""
    fits = device and len(operands[0]) > DECODE_ROWS and mlp_launch.readable_strides(*operands)
    return specialized(device, family) if device and fits else None


def _by_blas(lefts: Tensors, rights: Tensors, out: Tensor, transposed: bool) -> Tensor:
    """The smallest term goes first, so that the largest is rounded only once."""
    total = as_matrix(out)
    for count, (left, right) in enumerate(zip(lefts[::-1], rights[::-1], strict=True)):
        left, right = as_matrix(left), right if transposed else right.T
        if count == 0:
            gemm(left, right, total)
        elif out.dtype == torch.float32:  # One long sum would double the error that fp32 can show.
            total.add_(gemm(left, right))
        else:
            total.addmm_(compact(left), compact(right))
    return total


def summed(device: Device | None, lefts: Tensors, rights: Tensors, transposed: bool) -> Fill:
    """Takes the lefts, the rights and a dense output. `transposed` rights are [K, columns]."""
    own = own_kernels(device, __package__, *lefts, *rights)
    fused = own and own.summed(device, lefts, rights, transposed)

    def run(lefts: Tensors, rights: Tensors, out: Tensor) -> None:
        if fused and aligned(*lefts, *rights):
            fused(*lefts, *rights, out)
        else:
            _by_blas(lefts, rights, out, transposed)

    return run


def weight_gradient(
    device: Device | None, grad: Tensor, x: Tensor, where: torch.device
) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns `grad.T @ x`."""
    own = own_kernels(device, __package__, grad, x)
    fused = own and own.weight_gradient(device, grad, x)
    new = dispatch.empty((grad.shape[1], x.shape[1]), x.dtype, where)

    def run(grad: Tensor, x: Tensor) -> Tensor:
        out: Tensor = new()
        if fused and aligned(grad, x):
            fused(grad, x, out)
        else:
            gemm(as_matrix(grad).T, as_matrix(x), out)
        return out

    return run


def gated(device: Device | None, lefts: Tensors, rights: Tensors, half: Tensor, name: str) -> Fill:
    """Takes the lefts, their gate and up matrices in pairs, the hidden values, and gate and up.

    Those two are laid out like `half`.
    """
    own = own_kernels(device, __package__, *lefts, *rights)
    fused = own and own.gated(device, lefts, rights, name)
    if device and not own and len(lefts) == 1:
        fused = mlp_launch.projection(device, lefts[0], rights[0], rights[1], name, True)
    activate = mlp_routes.activation(device, half, half, name)

    def run(lefts: Tensors, rights: Tensors, hidden: Tensor, gate: Tensor, up: Tensor) -> None:
        if fused and aligned(*lefts, *rights):
            fused(*lefts, *rights, hidden, gate, up)
        else:
            _by_blas(lefts, rights[::2], gate, False)
            activate(gate, _by_blas(lefts, rights[1::2], up, False), hidden)

    return run


def gated_backward(
    device: Device | None, lefts: Tensors, rights: Tensors, name: str
) -> Fill | None:
    """Takes the aligned lefts and rights, then gate and up, and then their gradients."""
    own = own_kernels(device, __package__, *lefts, *rights)
    fill: Fill | None = own and own.gated_backward(device, lefts, rights, name)
    return fill
