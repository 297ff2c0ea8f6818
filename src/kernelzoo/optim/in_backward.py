"""AdamW that updates parameters while the backward pass goes on, and frees their gradients."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..runtime.dispatch import PLAIN_TYPES, after_backward
from .adamw import AdamW

_BUCKET_BYTES = 256 << 20
"""Gradients wait until there are this many bytes of them, since each update costs host time."""
_ACCUMULATION = (
    "a parameter got a second gradient before step(), and AdamWInBackward has already applied the "
    "first; use kernelzoo.optim.AdamW to accumulate gradients"
)


class AdamWInBackward(AdamW):
    """`AdamW`, whose updates run on a second stream during `backward`. The results are the same.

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
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._waiting: dict[tuple[int, torch.device], list[Tensor]] = defaultdict(list)
        self._waiting_bytes = 0
        self._in_flight: list[object] = []
        self._seen: set[Tensor] = set()
        weakref.finalize(self, _remove, self._hooks)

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

    def close(self) -> None:
        """Stop updating. Later backward passes leave their gradients in place."""
        _remove(self._hooks)
        self._end_step()
        self._closed = True

    def _collect(self, index: int, param: Tensor) -> None:
        if param in self._seen:
            raise RuntimeError(_ACCUMULATION)
        if not (self._waiting or self._in_flight):
            after_backward(self._finish)
        self._seen.add(param)
        self._waiting[index, param.device].append(param)
        self._waiting_bytes += param.nbytes
        if self._waiting_bytes >= _BUCKET_BYTES:
            self._update_waiting()

    @torch.no_grad()
    def _update_waiting(self) -> None:
        self._join()
        waiting, self._waiting, self._waiting_bytes = self._waiting, defaultdict(list), 0
        for (index, device), params in waiting.items():
            update = self._prepared(id(params[0]), index, params)
            self._in_flight.append(update)  # That keeps the gradients until the kernel has ended.
            self._run_beside(update, device)
            for param in params:
                if (marker := self._markers.get(param)) is None or not _alike(marker, param):
                    marker = self._markers[param] = FreedGradient(param)
                param.grad = marker

    def _run_beside(self, update: Callable[[], None], device: torch.device) -> None:
        if device.type != "cuda":
            update()
            return
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        self._streams[device].wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(self._streams[device]):
            update()

    def _join(self) -> None:
        """Make later work wait for the updates so far. Their gradients' memory is then free."""
        if self._in_flight:
            for device, stream in self._streams.items():
                torch.cuda.current_stream(device).wait_stream(stream)
            self._in_flight.clear()

    def _finish(self) -> None:
        self._update_waiting()
        self._join()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """End the step whose `backward` has updated the parameters, and allow the next."""
        if self._closed:
            raise RuntimeError("this AdamWInBackward is closed; expected a new optimizer")
        with torch.enable_grad():
            loss = closure() if closure else None
        self._end_step()
        torch.compiler.disable(self._step)()  # Gradients may also have been assigned by hand.
        return loss

    def _end_step(self) -> None:
        self._join()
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


def _remove(hooks: list[RemovableHandle]) -> None:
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
