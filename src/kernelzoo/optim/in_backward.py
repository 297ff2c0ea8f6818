"""AdamW that updates parameters while the backward pass goes on, and frees their gradients."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..linear import deferred
from ..runtime.dispatch import PLAIN_TYPES, after_backward
from . import in_gemm
from .adamw import AdamW, checked_settings, prepare_state

_BUCKET_BYTES = 256 << 20
"""Gradients wait until there are this many bytes of them, since each update costs host time."""
_ACCUMULATION = (
    "a parameter got a second gradient before step(), and AdamWInBackward has already applied the "
    "first; use kernelzoo.optim.AdamW to accumulate gradients"
)


class AdamWInBackward(AdamW):
    """`AdamW`, whose updates run during `backward`.

    On sm_90, a patched model's weights are updated inside the GEMMs that compute their gradients.

    No gradient outlives `backward`, so nothing can clip, accumulate, unscale or all-reduce them:
    each of those raises an error. Call `step` after each `backward`, as with any optimizer. The
    updates stop when the optimizer is deleted, or at `close`.
    """

    _hooks: list[RemovableHandle]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            raise RuntimeError(
                "AdamWInBackward would update before the ranks have combined their gradients; "
                "use kernelzoo.optim.AdamW with more than one rank"
            )
        self._start()
        try:
            super().__init__(*arguments, **keywords)
        except Exception:
            self.close()
            raise

    def _start(self) -> None:
        self._hooks, self._closed = [], False
        self._markers: dict[Tensor, Tensor] = {}
        self._waiting: dict[int, list[Tensor]] = defaultdict(list)
        self._waiting_bytes = 0
        self._awaited: set[int] = set()
        self._seen: set[Tensor] = set()
        weakref.finalize(self, _remove, self._hooks, self._awaited)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_hooks" not in vars(self):  # It is a copy, and its parameters have no hooks.
            self._start()
            for index in range(len(self.param_groups)):
                self._watch(index)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._watch(len(self.param_groups) - 1)
        except TypeError:
            self.param_groups.pop()
            raise

    def _watch(self, index: int) -> None:
        params = self.param_groups[index]["params"]
        if kinds := {type(param).__name__ for param in params if type(param) not in PLAIN_TYPES}:
            raise TypeError(f"a parameter is a {kinds.pop()}; expected plain tensors, or use AdamW")
        hook = partial(_on_gradient, weakref.ref(self), index)
        for param in params:
            trains = param.requires_grad  # A frozen one may be thawed later.
            self._hooks.append(param.requires_grad_().register_post_accumulate_grad_hook(hook))
            param.requires_grad_(trains)
        self._await_gradients()

    def _await_gradients(self) -> None:
        """Each step does this again, since parameters may move."""
        _stop_awaiting(self._awaited)
        self._awaited.update(p.data_ptr() for group in self.param_groups for p in group["params"])
        deferred.awaited.update(self._awaited)

    def close(self) -> None:
        """Stop updating. Later backward passes leave their gradients in place."""
        _remove(self._hooks, self._awaited)
        self._end_step()
        self._closed = True

    def _collect(self, index: int, param: Tensor) -> None:
        if param in self._seen:
            raise RuntimeError(_ACCUMULATION)
        self._seen.add(param)
        if isinstance(grad := param.grad, deferred.DeferredGradient):
            if self._update_in_gemm(index, param, grad.product):
                self._free(param)
                return
            param.grad = grad.product.value()
        if not self._waiting:
            after_backward(self._update_waiting)
        self._waiting[index].append(param)
        self._waiting_bytes += param.nbytes
        if self._waiting_bytes >= _BUCKET_BYTES:
            self._update_waiting()

    def _update_in_gemm(self, index: int, param: Tensor, product: deferred.Product) -> bool:
        group, state = self.param_groups[index], self.state[param]
        if product.computed is not None or group["amsgrad"] or group["maximize"]:
            return False
        settings = checked_settings(index, group, None, None)
        if not state:
            prepare_state(f"a parameter of group {index}", param, state, False)
        return in_gemm.update(product, param, state, settings)

    @torch.no_grad()
    def _update_waiting(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, defaultdict(list), 0
        for index, params in waiting.items():
            self._prepared(id(params[0]), index, params)()
            for param in params:
                self._free(param)

    def _free(self, param: Tensor) -> None:
        if (marker := self._markers.get(param)) is None or not _alike(marker, param):
            marker = self._markers[param] = FreedGradient(param)
        param.grad = marker

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """End the step whose `backward` has updated the parameters, and allow the next."""
        if self._closed:
            raise RuntimeError("this AdamWInBackward is closed; expected a new optimizer")
        with torch.enable_grad():
            loss = closure() if closure else None
        self._end_step()
        self._await_gradients()
        torch.compiler.disable(self._step)()  # Gradients may also have been assigned by hand.
        return loss

    def _end_step(self) -> None:
        for param in self._seen:
            if type(param.grad) is FreedGradient:
                param.grad = None
        self._seen.clear()
        self._waiting.clear()  # There are some only if `backward` failed.
        self._waiting_bytes = 0


def _on_gradient(optimizer: Callable[[], Any], index: int, param: Tensor) -> None:
    if type(param.grad) is FreedGradient:
        raise RuntimeError(
            "a parameter belongs to two AdamWInBackward optimizers; close() the earlier one"
        )
    if param.grad is not None:
        optimizer()._collect(index, param)


def _stop_awaiting(addresses: set[int]) -> None:
    deferred.awaited.difference_update(addresses)
    addresses.clear()


def _remove(hooks: list[RemovableHandle], awaited: set[int]) -> None:
    _stop_awaiting(awaited)
    while hooks:
        hooks.pop().remove()


def _alike(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


class FreedGradient(Tensor):
    """It stands in for a gradient until `step`. With None there, clipping would pass in silence."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, param: Tensor) -> "FreedGradient":
        return cls._make_wrapper_subclass(cls, param.shape, dtype=param.dtype, device=param.device)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return f"FreedGradient(shape={list(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, function: Any, *others: Any, **keywords: Any) -> NoReturn:  # type: ignore[override]
        if function is torch.ops.aten.add_.Tensor:
            raise RuntimeError(_ACCUMULATION)
        raise RuntimeError(
            f"AdamWInBackward has applied and freed this gradient, so {function} cannot read it; "
            "use kernelzoo.optim.AdamW to clip, unscale or log gradients, as Trainer does"
        )
