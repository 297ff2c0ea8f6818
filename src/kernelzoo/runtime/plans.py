"""Do an op's checking and deciding once for each kind of call, not once for each call."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from torch import Tensor

from .dispatch import matcher

Result = TypeVar("Result")

# Serving sees a new token count on most calls; the bound keeps that from being a leak.
_MOST_PLANS = 4096
_MOST_MATCHERS = 8
_caches: list[dict[Any, Any]] = []


class Planned(Generic[Result]):
    """Decorates a planner: a function from example tensors and options to a function of tensors.

    The planner checks the arguments, picks tiles and binds launches. It runs once for each
    combination of shapes, strides, dtypes, devices and options, so it must decide from nothing
    else, and its plan must not hold on to the examples. Optional tensors go last, or are left out.
    """

    def __init__(self, planner: Callable[..., Callable[..., Result]]) -> None:
        self._planner = planner
        self._plans: dict[Hashable, Callable[..., Result]] = {}
        # Reading every tensor's metadata from Python costs as much as a launch. So the first
        # shape picks a few candidates, and each is checked in one call into C++.
        self._recent: dict[Hashable, list[tuple[Callable[..., bool], Callable[..., Result]]]] = {}
        _caches.extend((self._plans, self._recent))

    def run(
        self, tensors: tuple[Tensor, ...], *options: Hashable, values: tuple[object, ...] = ()
    ) -> Result:
        """`values` may change from call to call. The plan receives them after the tensors."""
        hint = (tensors[0].shape, len(tensors), options)
        try:
            candidates = self._recent.get(hint, ())
        except TypeError:  # An unhashable option, which the planner rejects by name.
            return self._planner(tensors, *options)(*tensors, *values)
        for matches, plan in candidates:
            if matches(*tensors):
                return plan(*tensors, *values)
        return self._look_up(hint, tensors, options)(*tensors, *values)

    def _look_up(
        self, hint: Hashable, tensors: tuple[Tensor, ...], options: tuple[Hashable, ...]
    ) -> Callable[..., Result]:
        key = (*[(t.shape, t.stride(), t.dtype, t.device, t.layout) for t in tensors], options)
        plan = self._plans.get(key)
        if plan is None:
            plan = self._planner(tensors, *options)
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
                self._recent.clear()
            self._plans[key] = plan
        if matches := matcher(tensors):
            self._recent[hint] = [(matches, plan), *self._recent.get(hint, ())][:_MOST_MATCHERS]
        return plan


def forget_plans() -> None:
    """Plan every call afresh, for example after a change of `KERNELZOO_LAUNCHER`."""
    for cache in _caches:
        cache.clear()
