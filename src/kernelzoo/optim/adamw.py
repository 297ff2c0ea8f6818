"""The AdamW optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..runtime import checks, layout
from .plan import Plan, Work
from .records import Settings

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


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
        self._plans: dict[int, Plan] = {}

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
        ready = []
        for index, group in enumerate(self.param_groups):
            params = [param for param in group["params"] if param.grad is not None]
            if not params:
                continue
            grads, states = [p.grad for p in params], [self.state[p] for p in params]
            settings = _settings(index, group, *scaling)
            work = Work(params, grads, states, group["amsgrad"], group["maximize"], settings)
            plan = self._plans.get(index)
            if plan is None or not plan.fits(work):
                for param, grad, state in zip(params, grads, states, strict=True):
                    name = f"a parameter of group {index} with shape {list(param.shape)}"
                    _check(name, param, grad)
                    _prepare(name, param, state, work.amsgrad)
                plan = self._plans[index] = Plan(work)
            ready.append((plan, work))
        for plan, work in ready:  # Only now, when no group can raise any more.
            plan.run(work)


def _check(name: str, param: Tensor, grad: Tensor) -> None:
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


def _prepare(name: str, param: Tensor, state: dict[str, Any], amsgrad: bool) -> None:
    """Make a parameter's state, or bring it into the form that the kernels take."""
    step = torch.as_tensor(state["step"]) if "step" in state else param.new_zeros(())
    state["step"] = step.to(param.device, torch.float32)
    form = torch.empty_like(param, device="meta")
    for moment in _MOMENTS[: 3 if amsgrad else 2]:
        if (old := state.get(moment)) is None:
            state[moment] = torch.zeros_like(param)
            continue
        checks.shape(f"{moment} of {name}", old, param.shape, "like the parameter")
        if (old.dtype, old.device) != (param.dtype, param.device) or not layout.dense_alike(
            old, form
        ):
            state[moment] = torch.empty_like(param).copy_(old)


def _settings(
    index: int, group: dict[str, Any], grad_scale: Tensor | None, found_inf: Tensor | None
) -> Settings:
    lr = group["lr"]
    if not (isinstance(lr, Tensor) and lr.is_cuda):  # To read that one would wait for the GPU.
        checks.number(f"lr of group {index}", lr := float(lr), minimum=0)
    eps, weight_decay, beta1, beta2 = map(
        float, (group["eps"], group["weight_decay"], *group["betas"])
    )
    checks.number(f"eps of group {index}", eps, minimum=0)
    checks.number(f"weight_decay of group {index}", weight_decay, minimum=0)
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(f"betas of group {index} are {beta1, beta2}; expected 0 or more, below 1")
    return Settings(lr, beta1, beta2, eps, weight_decay, grad_scale, found_inf)
