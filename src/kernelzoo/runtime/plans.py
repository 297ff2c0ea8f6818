"""Do an op's checking and deciding once for each kind of call, not once for each call."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch

Result = TypeVar("Result")

# Serving sees a new token count on most calls; the bound keeps that from being a leak.
_MOST_PLANS = 4096
_caches: list[dict[Any, Any]] = []


class Planned(Generic[Result]):
    """Decorates a planner: a function from example arguments to a function of the tensors alone.

    The planner checks the arguments, picks tiles and binds launches. It runs once for each
    combination of shapes, strides, dtypes, devices and options, so it must decide from nothing
    else, and its plan must not hold on to the example tensors.
    """

    def __init__(self, planner: Callable[..., Callable[..., Result]]) -> None:
        self._planner = planner
        self._plans: dict[Hashable, Callable[..., Result]] = {}
        _caches.append(self._plans)

    def run(self, tensors: tuple[torch.Tensor | None, ...], *options: Hashable) -> Result:
        key = (
            *[None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors],
            options,
        )
        try:
            plan = self._plans.get(key)
        except TypeError:  # An unhashable option, which the planner rejects by name.
            plan = None
        if plan is None:
            plan = self._planner(*tensors, *options)
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        return plan(*tensors)


def forget_plans() -> None:
    """Plan every call afresh, for example after a change of `KERNELZOO_LAUNCHER`."""
    for plans in _caches:
        plans.clear()
