"""Which of a group's parameters share a launch, for as long as none of their tensors changes."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.device import describe
from ..runtime.dispatch import matcher
from ..runtime.layout import dense_alike
from . import launch, portable
from .records import Settings, Slot

_address = Tensor.data_ptr


class Work(NamedTuple):
    """One step of one group. The lists cover the parameters that have a gradient."""

    params: list[Tensor]
    grads: list[Tensor]
    states: list[dict[str, Any]]
    amsgrad: bool
    maximize: bool
    settings: Settings

    def slot(self, place: int) -> Slot:
        state = self.states[place]
        most = state["max_exp_avg_sq"] if self.amsgrad else None
        return Slot(self.params[place], state["exp_avg"], state["exp_avg_sq"], most, state["step"])

    def lasting_tensors(self) -> list[Tensor]:
        values = [value for state in self.states for value in state.values()]
        return self.params + [value for value in values if isinstance(value, Tensor)]

    def kind(self) -> Hashable:
        dtypes = [value.dtype if isinstance(value, Tensor) else None for value in self.settings]
        return len(self.params), self.amsgrad, self.maximize, *dtypes


class Plan:
    """It keeps none of the tensors alive."""

    def __init__(self, work: Work) -> None:
        lasting = work.lasting_tensors()
        self._kind, self._addresses = work.kind(), [*map(_address, lasting)]
        self._matches = matcher((*lasting, *work.grads))
        self._alone: list[int] = []
        self._batches = []
        alike = defaultdict(list)
        for place, (param, grad) in enumerate(zip(work.params, work.grads, strict=True)):
            if dense_alike(param, grad) and (device := describe(param.device)):
                alike[device, param.dtype, grad.dtype].append(place)
            else:
                self._alone.append(place)
        for (device, _, grad_dtype), places in alike.items():
            for start in range(0, len(places), launch.MOST_TENSORS):
                batch = places[start : start + launch.MOST_TENSORS]
                update = launch.Update(device, [*map(work.slot, batch)], grad_dtype, work.maximize)
                self._batches.append((batch, update))

    def fits(self, work: Work) -> bool:
        """Users move parameters, and replace their state."""
        lasting = work.lasting_tensors()
        return (
            (self._kind, len(self._addresses)) == (work.kind(), len(lasting))
            and self._matches is not None
            and self._matches(*lasting, *work.grads)
            and self._addresses == [*map(_address, lasting)]
        )

    def run(self, work: Work) -> None:
        for batch, update in self._batches:
            update([work.grads[place] for place in batch], work.settings)
        for place in self._alone:
            _update_alone(work.slot(place), work.grads[place], work)


def _update_alone(slot: Slot, grad: Tensor, work: Work) -> None:
    """For a parameter on a CPU, one with gaps, or one whose gradient has another layout."""
    if (device := describe(grad.device)) is None:
        portable.update(slot, grad, work.settings, work.maximize)
        return
    like = slot.exp_avg
    param, dense_grad = (
        t if dense_alike(t, like) else torch.empty_like(like, dtype=t.dtype).copy_(t)
        for t in (slot.param, grad)
    )
    update = launch.Update(device, [slot._replace(param=param)], grad.dtype, work.maximize)
    update([dense_grad], work.settings)
    slot.param.copy_(param)
    if work.settings.grad_scale is not None:
        grad.copy_(dense_grad)
