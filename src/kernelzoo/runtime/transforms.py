"""Our custom ops under `torch.func`, whose transforms cannot use a custom op's own autograd."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .dispatch import unwrap_if_dead

Function = Callable[..., Any]


def refuse_tangents(name: str) -> NoReturn:
    """A custom op would drop them, and the result's tangent would be zero."""
    raise NotImplementedError(
        f"kernelzoo's {name} has no forward-mode derivative; use reverse mode (backward, or "
        "torch.func.grad, vjp or jacrev), or unpatch the model for jvp, jacfwd and hessian"
    )


def transformable(
    name: str, custom_op: Function, save: Function | None = None, backward: Function | None = None
) -> Function:
    """Return `custom_op` as an `autograd.Function` that `grad`, `vjp` and `vmap` accept.

    Without a `backward`, asking for a gradient raises an error.
    """

    # Autograd does not look inside lists, so the Function takes leaves, and then their structure.
    def arguments_of(inputs: tuple[Any, ...]) -> Any:
        return pytree.tree_unflatten(inputs[:-1], inputs[-1])

    class Transformable(torch.autograd.Function):
        @staticmethod
        def forward(*inputs: Any) -> Any:
            return custom_op(*arguments_of(inputs))

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            if save:
                save(ctx, arguments_of(inputs), output)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Any:
            if backward is None:
                raise RuntimeError(f"kernelzoo's {name} has no derivative of its own")
            found = tuple(backward(_Unwrapped(ctx), *grads))
            return found + (None,) * (len(ctx.needs_input_grad) - len(found))

        @staticmethod
        def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
            refuse_tangents(name)

        @staticmethod
        def vmap(info: Any, axes: tuple[Any, ...], *inputs: Any) -> tuple[Any, int]:
            pairs = list(zip(inputs, axes, strict=True))
            outputs = [
                apply(*[value if axis is None else value.select(axis, i) for value, axis in pairs])
                for i in range(info.batch_size)
            ]
            return pytree.tree_map(lambda *parts: torch.stack(parts), *outputs), 0

    apply: Function = Transformable.apply

    def call(*arguments: Any) -> Any:
        leaves, structure = pytree.tree_flatten(arguments)
        return apply(*leaves, structure)

    return call


class _Unwrapped:
    """A context for a backward pass that may outlive its transform, as that of `vjp` does.

    The transform's wrappers have no memory that a kernel could read.
    """

    def __init__(self, ctx: Any) -> None:
        self._ctx = ctx
        self.saved_tensors = tuple(t if t is None else unwrap_if_dead(t) for t in ctx.saved_tensors)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)
