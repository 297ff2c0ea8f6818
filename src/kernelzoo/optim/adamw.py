"""The AdamW optimizer."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..runtime import checks, layout
from ..runtime.dispatch import PLAIN_TYPES, mark_written
from ..runtime.sharding import is_dtensor, local
from .plan import Plan, Work
from .records import Settings

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW(..., fused=True)`, with one kernel for all of a group's tensors.

    Arithmetic is fp32, and the moments are stored in each parameter's dtype. State dicts load
    into torch's optimizer and back. Each rank updates its own shard of a DTensor.

    `foreach`, `fused` and `capturable` choose among torch's implementations. Here there is one,
    which is all three, so any combination that torch allows is accepted.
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
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        flags = {"foreach": foreach, "capturable": capturable, "fused": fused}
        for name, value in flags.items():
            checks.flag(name, False if value is None else value)
        if foreach and fused:
            raise ValueError("foreach and fused are both True; expected at most one, as in torch")
        if differentiable:
            raise ValueError("differentiable is True; expected False, or torch.optim.AdamW")
        # `fused` has torch keep step counts on the device, and a GradScaler hand over its scale.
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            capturable=capturable,
            fused=True,
        )
        self._plans: dict[Hashable, Plan] = {}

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
        ready = [
            self._prepared(index, index, params)
            for index, group in enumerate(self.param_groups)
            if (params := [param for param in group["params"] if param.grad is not None])
        ]
        for update in ready:  # Only now, when no group can raise any more.
            update()

    def _prepared(self, key: Hashable, index: int, params: list[Any]) -> Callable[[], None]:
        """Check some parameters of a group, and return their update. Its plan is kept by `key`."""
        group = self.param_groups[index]
        scaling = [local(getattr(self, name, None)) for name in ("grad_scale", "found_inf")]
        grads, states = [p.grad for p in params], [self.state[p] for p in params]
        settings = checked_settings(index, group, *scaling)
        work = Work(params, grads, states, group["amsgrad"], group["maximize"], settings)
        plan, own = self._plans.get(key), _local_work(work)
        if plan is None or not plan.fits(own):
            for param, grad, state in zip(params, grads, states, strict=True):
                name = f"a parameter of group {index} with shape {list(param.shape)}"
                _check(name, param, grad)
                prepare_state(name, param, state, work.amsgrad)
            own = _local_work(work)
            plan = self._plans[key] = Plan(own)

        def update() -> None:
            plan.run(own)
            mark_written(tuple(params))

        return update


def _placed_like(param: Any, tensor: Any) -> Any:
    """A gradient may still be a partial sum."""
    if is_dtensor(param) and is_dtensor(tensor) and tensor.placements != param.placements:
        return tensor.redistribute(placements=param.placements)
    return tensor


def _local_work(work: Work) -> Work:
    if PLAIN_TYPES.issuperset(map(type, work.params)):
        return work
    pairs = zip(work.params, work.grads, strict=True)
    return work._replace(
        params=[*map(local, work.params)],
        grads=[local(_placed_like(param, grad)) for param, grad in pairs],
        states=[{name: local(value) for name, value in state.items()} for state in work.states],
    )


def _check(name: str, param: Tensor, grad: Tensor) -> None:
    for tensor in (param, grad):
        if type(local(tensor)) not in PLAIN_TYPES:
            kind = type(local(tensor)).__name__
            raise TypeError(f"{name} is or has a {kind}; expected plain tensors or DTensors")
    _check_sharded_alike(f"the gradient of {name}", grad, param)
    checks.float_tensors(**{name: param, f"the gradient of {name}": grad})
    checks.shape(f"the gradient of {name}", grad, param.shape, "like the parameter")
    if layout.overlaps_itself(local(param)):
        raise ValueError(f"{name} has elements that overlap; expected one to overwrite")


def _check_sharded_alike(name: str, tensor: Any, param: Any) -> None:
    found, wanted = (t.device_mesh if is_dtensor(t) else "no device mesh" for t in (tensor, param))
    if found != wanted:
        raise ValueError(f"{name} is on {found}; expected {wanted}, like the parameter")


def prepare_state(name: str, param: Tensor, state: dict[str, Any], amsgrad: bool) -> None:
    """Make a parameter's state, or bring it into the form that the kernels take."""
    own = local(param)
    step = torch.as_tensor(local(state["step"])) if "step" in state else own.new_zeros(())
    state["step"] = step.to(own.device, torch.float32)
    form = torch.empty_like(own, device="meta")
    for moment in _MOMENTS[: 3 if amsgrad else 2]:
        if (old := state.get(moment)) is None:
            state[moment] = torch.zeros_like(param)
            continue
        checks.shape(f"{moment} of {name}", old, param.shape, "like the parameter")
        _check_sharded_alike(f"{moment} of {name}", old, param)
        old = state[moment] = _placed_like(param, old)
        held = local(old)
        if (held.dtype, held.device) != (own.dtype, own.device) or not layout.dense_alike(
            held, form
        ):
            state[moment] = torch.empty_like(param).copy_(old)


def checked_settings(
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
