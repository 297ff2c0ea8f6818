"""The AdamW optimizer."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..runtime import checks, layout
from ..runtime.device import describe
from ..runtime.dispatch import is_eager, mark_written
from . import launch, portable
from .records import Settings, Slot

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_Update = Callable[[list[Slot], list[Tensor], Settings], None]


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW(..., fused=True)`, with one kernel for all of a group's tensors.

    Arithmetic is fp32, and the moments are stored in each parameter's dtype. State dicts load
    into torch's optimizer and back.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        # `fused` has torch keep step counts on the device, and a GradScaler hand over its scale.
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, fused=True
        )
        self._plans: dict[int, _Plan] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for group in state["param_groups"]:
            group.update(fused=True, foreach=None)
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._plans = {}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        torch.compiler.disable(self._step)()  # As a decorator, it would slow `import kernelzoo`.
        return loss

    @torch.no_grad()
    def _step(self) -> None:
        scaling = [getattr(self, name, None) for name in ("grad_scale", "found_inf")]
        work = []
        for index, group in enumerate(self.param_groups):
            params = [param for param in group["params"] if param.grad is not None]
            settings = _settings(index, group, *scaling)
            plan = self._plans.get(index)
            if plan is None or plan.key != self._key(group, params, settings):
                slots = [self._slot(index, group, param) for param in params]
                key = self._key(group, params, settings)
                plan = self._plans[index] = _Plan(key, slots, group["maximize"])
            work.append((plan, params, settings))
        for plan, params, settings in work:  # Only now, when no group can raise any more.
            plan.run(params, [self.state[param] for param in params], settings)

    def _key(self, group: dict[str, Any], params: list[Tensor], settings: Settings) -> list[Any]:
        """Return all that a plan depends on. Users move parameters, and replace their state."""
        key: list[Any] = [group["amsgrad"], group["maximize"]]
        key += [value.dtype if isinstance(value, Tensor) else None for value in settings]
        for param in params:
            grad: Any = param.grad
            if not is_eager(param, grad) or grad.is_sparse:
                return [object()]
            key += (param.data_ptr(), param.dtype, param.shape, param.stride(), grad.dtype)
            key += (grad.shape, grad.stride())
            for value in self.state.get(param, {}).values():
                if isinstance(value, Tensor):
                    key += (value.data_ptr(), value.dtype, value.numel())
        return key

    def _slot(self, index: int, group: dict[str, Any], param: Tensor) -> Slot:
        """Check a parameter, and give it its state in the form that the kernels take."""
        name = f"a parameter of group {index} with shape {list(param.shape)}"
        grad: Any = param.grad
        for tensor in (param, grad):
            if type(tensor) not in (Tensor, torch.nn.Parameter):
                raise TypeError(
                    f"{name} is or has a {type(tensor).__name__}; expected plain tensors "
                    "(torch.optim.AdamW takes sharded ones)"
                )
        checks.float_tensors(**{name: param, f"the gradient of {name}": grad})
        checks.shape(f"the gradient of {name}", grad, param.shape, "like the parameter")
        if layout.overlaps_itself(param):
            raise ValueError(f"{name} has elements that overlap; expected one to overwrite")
        state = self.state[param]
        step = torch.as_tensor(state["step"]) if "step" in state else param.new_zeros(())
        state["step"] = step.to(param.device, torch.float32)
        for moment in _MOMENTS[: 3 if group["amsgrad"] else 2]:
            old = state.get(moment)
            if old is None:
                state[moment] = torch.zeros_like(param)
                continue
            checks.shape(f"{moment} of {name}", old, param.shape, "like the parameter")
            if (old.dtype, old.device) != (param.dtype, param.device) or not _alike(old, param):
                state[moment] = torch.empty_like(param).copy_(old)
        return _slot_of(param, state, group["amsgrad"])


class _Plan:
    """One group's updates. It keeps no tensor of the group's alive."""

    def __init__(self, key: list[Any], slots: list[Slot], maximize: bool) -> None:
        self.key, self._maximize = key, maximize
        self._amsgrad = any(slot.max_exp_avg_sq is not None for slot in slots)
        self._awkward: list[int] = []
        kinds: dict[Hashable, list[int]] = defaultdict(list)
        for place, slot in enumerate(slots):
            param, grad = slot.param, _grad(slot.param)
            if _alike(param, slot.exp_avg) and _alike(param, grad):
                kinds[param.device, param.dtype, grad.dtype].append(place)
            else:
                self._awkward.append(place)
        self._batches = [
            (batch, _plan_update([slots[place] for place in batch], maximize))
            for places in kinds.values()
            for batch in _batched(places)
        ]

    def run(self, params: list[Tensor], states: list[dict[str, Any]], settings: Settings) -> None:
        slots = [_slot_of(p, s, self._amsgrad) for p, s in zip(params, states, strict=True)]
        for batch, update in self._batches:
            own = [slots[place] for place in batch]
            update(own, [_grad(slot.param) for slot in own], _on(own[0].param.device, settings))
        for place in self._awkward:
            self._run_on_copies(slots[place], _on(params[place].device, settings))
        mark_written(tuple(params))

    def _run_on_copies(self, slot: Slot, settings: Settings) -> None:
        """For a parameter with gaps, or a gradient in another layout."""
        like, grad = slot.exp_avg, _grad(slot.param)
        param, own_grad = (
            t if _alike(t, like) else torch.empty_like(like, dtype=t.dtype).copy_(t)
            for t in (slot.param, grad)
        )
        dense = [slot._replace(param=param)]
        _plan_update(dense, self._maximize, grad.dtype)(dense, [own_grad], settings)
        slot.param.copy_(param)
        if settings.grad_scale is not None:
            grad.copy_(own_grad)


def _plan_update(
    slots: list[Slot], maximize: bool, grad_dtype: torch.dtype | None = None
) -> _Update:
    param = slots[0].param
    if device := describe(param.device):
        return launch.Update(device, slots, grad_dtype or _grad(param).dtype, maximize)
    return partial(portable.update, maximize=maximize)


def _settings(
    index: int, group: dict[str, Any], grad_scale: Tensor | None, found_inf: Tensor | None
) -> Settings:
    lr = group["lr"]
    numbers = {"lr": 0.0 if isinstance(lr, Tensor) and lr.is_cuda else float(lr)}
    numbers |= {name: float(group[name]) for name in ("eps", "weight_decay")}
    beta1, beta2 = map(float, group["betas"])
    for name, value in numbers.items():
        checks.number(f"{name} of group {index}", value, minimum=0)
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(f"betas of group {index} are {beta1, beta2}; expected 0 up to, not 1")
    lr = lr if isinstance(lr, Tensor) and lr.is_cuda else numbers["lr"]
    return Settings(
        lr, beta1, beta2, numbers["eps"], numbers["weight_decay"], grad_scale, found_inf
    )


def _on(device: torch.device, settings: Settings) -> Settings:
    moved: list[Any] = [v.to(device) if isinstance(v, Tensor) else v for v in settings]
    return Settings(*moved)


def _slot_of(param: Tensor, state: dict[str, Any], amsgrad: bool) -> Slot:
    most = state["max_exp_avg_sq"] if amsgrad else None
    return Slot(param, state["exp_avg"], state["exp_avg_sq"], most, state["step"])


def _grad(param: Tensor) -> Tensor:
    assert param.grad is not None
    return param.grad


def _alike(first: Tensor, second: Tensor) -> bool:
    """Whether both are dense, with each element at the same place."""
    steps = zip(first.shape, first.stride(), second.stride(), strict=True)
    dense = layout.span_bytes(first) == first.nbytes and not layout.overlaps_itself(first)
    return first.numel() == 0 or (dense and all(size == 1 or a == b for size, a, b in steps))


def _batched(places: list[int]) -> Iterator[list[int]]:
    for start in range(0, len(places), launch.MOST_TENSORS):
        yield places[start : start + launch.MOST_TENSORS]
