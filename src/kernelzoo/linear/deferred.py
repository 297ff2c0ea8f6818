"""Weight gradients whose GEMM waits for the optimizer, which can then update in its epilogue.

Only autograd knows when a gradient is complete: a weight may have other uses, or hooks. So the
operands travel through it as a tensor. Whatever reads that on the way makes the GEMM run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..runtime.dispatch import accumulates_everywhere

awaited: set[int] = set()
"""The addresses of the weights whose optimizer takes a `DeferredGradient`."""


@dataclass
class Product:
    grad: Tensor
    x: Tensor
    multiply: Callable[[Tensor, Tensor], Tensor]
    computed: Tensor | None = None

    def value(self) -> Tensor:
        if self.computed is None:
            self.computed = self.multiply(self.grad, self.x)
        return self.computed


def gradient_of(
    weight: Tensor, grad: Tensor, x: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    if awaited and weight.data_ptr() in awaited and accumulates_everywhere():
        return DeferredGradient(Product(grad, x, multiply))
    return multiply(grad, x)


class DeferredGradient(Tensor):
    product: Product

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, product: Product) -> "DeferredGradient":
        x, shape = product.x, (product.grad.shape[-1], product.x.shape[-1])
        tensor = cls._make_wrapper_subclass(cls, shape, dtype=x.dtype, device=x.device)
        tensor.product = product
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.detach.default:  # That is how autograd stores a gradient.
            return cls(args[0].product)
        args, kwargs = tree_map_only(cls, lambda own: own.product.value(), (args, kwargs or {}))
        return function(*args, **kwargs)
