"""The plan for updating a weight inside the GEMM that computes its gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..linear.deferred import Product
from ..linear.gemms import own_kernels
from ..runtime import dispatch
from ..runtime.blas import as_matrix
from ..runtime.device import describe
from ..runtime.launcher import Chain, Launch
from ..runtime.layout import aligned
from ..runtime.plans import Planned
from . import kernels
from .records import NUMBERS, Settings

_SLOT = ["param", "exp_avg", "exp_avg_sq"]
_PREPARE = ["step", "factors", "lr_tensor", *NUMBERS[:4]]
_UPDATE = ["grad", "x", *_SLOT, *_SLOT, "factors", "rate1", "rate2", "eps"]


def update(product: Product, param: Tensor, state: dict[str, Tensor], settings: Settings) -> bool:
    """Return False, with nothing changed, if there is no kernel for these tensors."""
    matrices = product.grad, product.x, param, state["exp_avg"], state["exp_avg_sq"]
    rates = (settings.lr,) if isinstance(settings.lr, Tensor) else ()
    tensors = *matrices, state["step"], *rates
    return aligned(*matrices) and _plans.run(tensors, values=(settings.numbers(),))


@Planned
def _plans(tensors: tuple[Tensor, ...]) -> Callable[..., bool]:
    grad, x, param, *moments, step = tensors[:6]
    dense = all(
        (own.shape, own.dtype) == (param.shape, x.dtype) and own.is_contiguous()
        for own in (param, *moments)
    )
    placed = step.dtype == torch.float32 and all(own.device == x.device for own in tensors)
    device, operands = describe(x.device), (as_matrix(grad), as_matrix(x))
    if not (device and dense and placed and (own := own_kernels(device, __package__, *operands))):
        return lambda *arguments: False
    prepare = Launch(kernels.adamw_prepare_one, (1,), device, warps=1)
    names = ["factors", "grad", "x", *_SLOT, "step", "lr_tensor"][: 1 + len(tensors)]
    chain = Chain(
        [*names, *NUMBERS], [(prepare, _PREPARE), (own.update(device, *operands), _UPDATE)]
    )
    new_factors = dispatch.empty((3,), torch.float32, x.device)

    def run(*arguments: Any) -> bool:
        chain.run((new_factors(), *arguments[:-1]), arguments[-1])
        dispatch.mark_written(arguments[2:3])
        return True

    return run
