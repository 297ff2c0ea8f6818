"""Plans for layers that share an input, and for a gated MLP that is two such groups.

`parameters` has four items for each layer: its weight, bias, `a` and `b`, or None. Gradients come
in the same order. Inputs and gradients are dense.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..mlp import routes as mlp_routes
from ..mlp.activation_ops import gated_activation
from ..runtime import dispatch
from ..runtime.blas import as_matrix
from ..runtime.device import describe
from ..runtime.layout import aligned
from ..runtime.sizes import ceil_div
from . import deferred, gemms, launch, portable, tiles
from .records import Adapter, Group, Layer

Parameters = Sequence[Any]
Keys = Tensor | None


def padded(rank: int) -> int:
    return ceil_div(rank, tiles.RANK_UNIT) * tiles.RANK_UNIT


def _example(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _group(rows: int, layers: Sequence[Layer], own: range, joint: bool) -> Group:
    """Describe the `own` ones among a call's layers."""
    adapters: list[Adapter] = []
    for place, mask in enumerate(own):
        _, _, a, b, scale, dropout = layers[mask]
        if a is not None and b is not None:
            first, factor = sum(adapter.columns for adapter in adapters), scale / (1 - dropout)
            sizes, examples = (len(a), first, padded(len(a))), (_example(a), _example(b))
            adapters.append(Adapter(place, *sizes, factor, dropout, mask, *examples))
    like, widths = layers[own[0]].weight, tuple(len(layers[i].weight) for i in own)
    keys = len(layers), max(layer.weight.shape[1] for layer in layers)
    return Group(rows, like.shape[1], widths, (*adapters,), like.dtype, like.device, joint, *keys)


class _Shared:
    """The steps of one group that are the same in both kinds of block."""

    def __init__(
        self, group: Group, layers: Sequence[Layer], leading: Sequence[int], activation: str | None
    ) -> None:
        """With an `activation`, the backward pass is given gate and up values for its input."""
        self.group, self.device, self._activation = group, describe(group.device), activation
        self.weights = [_example(layer.weight) for layer in layers]
        self.places = [adapter.layer for adapter in group.adapters]
        self._spots = [4 * place + item for item in (2, 3) for place in self.places]
        self._matrices: Any = self._spots and itemgetter(*self._spots)
        self.drops = group.drops
        self.steps: Any = self._steps(activation) if self.places else None
        self.new_input = dispatch.empty((*leading, group.in_features), group.dtype, group.device)
        self.grad_examples = [self.matrix(n, group.grad_stride) for n in group.out_features]
        x = self.matrix(group.in_features)
        self._weight_gradients = [
            cache(partial(gemms.weight_gradient, self.device, grad, x, group.device))
            for grad in self.grad_examples
        ]
        self.right_examples = list(self.weights)
        if self.places and not self.drops:
            self.grad_examples.append(self.matrix(group.columns))
            self.right_examples.append(self.matrix(group.in_features, rows=group.columns))
        self._sum = gemms.summed(self.device, self.grad_examples, self.right_examples, True)

    def _steps(self, activation: str | None) -> Any:
        if self.device and self.group.dtype != torch.float32:
            return launch.Steps(self.device, self.group, activation)
        return portable.Steps(self.group, activation)

    def matrix(self, width: int, stride: int | None = None, rows: int | None = None) -> Tensor:
        shape, strides = (rows or self.group.rows, width), (stride or width, 1)
        return torch.empty_strided(shape, strides, dtype=self.group.dtype, device="meta")

    def forward(self, x: Tensor, parameters: Parameters, keys: Keys) -> Any:
        return self.steps.forward(x, self._matrices(parameters), (keys,) if self.drops else ())

    def parameter_gradients(
        self,
        grads: Sequence[Tensor],
        x: Any,
        parameters: Parameters,
        low: Tensor | None,
        keys: Keys,
        wanted: Sequence[bool],
        hidden: Tensor | None = None,
    ) -> tuple[list[Any], tuple[Tensor, ...]]:
        """Also return the operands of the low-rank term in the gradient of x, if it has one."""
        found: list[Any] = [None] * len(parameters)
        if any(wanted[::4]):
            if self._activation and hidden is None:
                gate, up = x.tensor_split(2, 1)
                hidden = gated_activation(gate, up, self._activation)
            given = x if hidden is None else hidden
            for place, plan in enumerate(self._weight_gradients):
                if wanted[spot := 4 * place]:
                    found[spot] = deferred.gradient_of(
                        parameters[spot], grads[place], given, plan()
                    )
        for place, grad in enumerate(grads):
            if wanted[4 * place + 1]:
                found[4 * place + 1] = as_matrix(grad).sum(0)
        if not self.steps:
            return found, ()
        own, matrices = [grads[place] for place in self.places], self._matrices(parameters)
        if not any(self._matrices(wanted)):
            return found, self.steps.backward_frozen(own, matrices)[0]
        term, results = self.steps.backward(
            own, matrices, (x, low, keys) if self.drops else (x, low)
        )
        for spot, result in zip(self._spots, results, strict=True):
            found[spot] = result
        return found, term

    def input_gradient(
        self, grads: Sequence[Tensor], parameters: Parameters, term: Sequence[Tensor], keys: Keys
    ) -> Tensor:
        grad_x: Tensor = self.new_input()
        if self.steps and self.drops:
            self._sum(grads, parameters[::4], grad_x)
            self.steps.add_dropped(grad_x, *term, keys)
        else:
            self._sum((*grads, *term[:1]), (*parameters[::4], *term[1:]), grad_x)
        return grad_x


class Linears:
    """Up to three layers that share an input. Their low-rank values are kept."""

    def __init__(
        self,
        leading: Sequence[int],
        layers: Sequence[Layer],
        own: range | None = None,
        activation: str | None = None,
    ) -> None:
        own = own or range(len(layers))
        group = _group(prod(leading), layers, own, joint=False)
        self.shared = shared = _Shared(group, layers[own.start : own.stop], leading, activation)
        slots = {adapter.layer: slot for slot, adapter in enumerate(group.adapters)}
        self._sizes = [adapter.columns for adapter in group.adapters]
        self._work: list[tuple[Callable[[], Tensor], gemms.Fill, int | None]] = []
        for place, weight in enumerate(shared.weights):
            lefts, rights = [shared.matrix(group.in_features)], [weight]
            if (slot := slots.get(place)) is not None:
                lefts.append(shared.matrix(self._sizes[slot], group.columns))
                rights.append(shared.matrix(self._sizes[slot], rows=len(weight)))
            new = dispatch.empty((*leading, len(weight)), group.dtype, group.device)
            self._work.append((new, gemms.summed(shared.device, lefts, rights, False), slot))

    def forward(self, x: Tensor, parameters: Parameters, keys: Keys) -> tuple[list[Any], ...]:
        """Return the outputs, and what is to be kept."""
        shared, low, outputs = self.shared, None, []
        if shared.steps:
            low, packed = shared.forward(x, parameters, keys)
            lows = low.split_with_sizes(self._sizes, 1) if len(packed) > 1 else (low,)
        each = zip(self._work, parameters[::4], parameters[1::4], strict=True)
        for (new, fill, slot), weight, bias in each:
            outputs.append(out := new())
            if slot is not None:
                fill((x, lows[slot]), (weight, packed[slot]), out)
                if bias is not None:
                    out.add_(bias)
            elif bias is None:
                fill((x,), (weight,), out)
            else:  # cuBLAS adds the bias before it rounds.
                torch.addmm(bias.to(x.dtype), as_matrix(x), weight.T, out=as_matrix(out))
        return outputs, [low]

    def backward(
        self,
        grads: Sequence[Tensor],
        x: Tensor | None,
        parameters: Parameters,
        kept: list[Any],
        keys: Keys,
        wanted: Sequence[bool],
        overwrite: bool,
    ) -> list[Tensor | None]:
        """`wanted` and the result have an item for x, and then those for the parameters."""
        shared = self.shared
        found, term = shared.parameter_gradients(grads, x, parameters, kept[0], keys, wanted[1:])
        return [shared.input_gradient(grads, parameters, term, keys) if wanted[0] else None, *found]


class Mlp:
    """Gate, up and down layers without biases. The hidden values come last of what is kept.

    The backward pass can do without them, and a frozen down layer has no use for them.
    """

    def __init__(self, leading: Sequence[int], layers: Sequence[Layer], activation: str) -> None:
        group = _group(prod(leading), layers, range(2), joint=True)
        self._first = first = _Shared(group, layers[:2], leading, None)
        self._down = Linears(leading, layers, range(2, 3), activation)
        down, width = self._down.shared, group.out_features[0]
        lefts, rights = [first.matrix(group.in_features)], list(first.weights)
        if first.steps:
            lefts.append(first.matrix(group.columns))
            rights += [first.matrix(group.columns, rows=width)] * 2
        half, hidden, device = first.matrix(width, 2 * width), first.matrix(width), first.device
        self._project = gemms.gated(device, lefts, rights, half, activation)
        self._new_projected = dispatch.empty((group.rows, 2 * width), group.dtype, group.device)
        self._new_hidden = dispatch.empty((group.rows, width), group.dtype, group.device)
        examples = down.grad_examples, down.right_examples
        self._fused = not down.drops and gemms.gated_backward(device, *examples, activation)
        self._differentiate = mlp_routes.activation_backward(
            device, hidden, half, half, half, activation
        )
        self._halves = [width, width]

    def forward(self, x: Tensor, parameters: Parameters, keys: Keys) -> tuple[list[Any], ...]:
        first, low = self._first, None
        lefts, rights = [x], [parameters[0], parameters[4]]
        if first.steps:
            low, packed = first.forward(x, parameters, keys)
            lefts.append(low)
            rights += packed
        hidden, projected = self._new_hidden(), self._new_projected()
        self._project(lefts, rights, hidden, *projected.split_with_sizes(self._halves, 1))
        outputs, kept = self._down.forward(hidden, parameters[8:], keys)
        return outputs, [low, *kept, projected, hidden]

    def backward(
        self,
        grads: Sequence[Tensor],
        x: Tensor | None,
        parameters: Parameters,
        kept: list[Any],
        keys: Keys,
        wanted: Sequence[bool],
        overwrite: bool,
    ) -> list[Tensor | None]:
        """With `overwrite`, the gradients of gate and up take the place of those values."""
        first, down, (low, down_low, projected) = self._first, self._down.shared, kept[:3]
        ours, last = parameters[:8], parameters[8:]
        of_down, term = down.parameter_gradients(
            grads, projected, last, down_low, keys, wanted[9:], kept.pop()
        )
        if not any(wanted[:9]):
            return [*[None] * 9, *of_down]
        halves = projected.split_with_sizes(self._halves, 1)
        results = halves if overwrite else self._new_projected().split_with_sizes(self._halves, 1)
        if self._fused and aligned(grads[0], last[0], projected):
            self._fused(grads[0], *term[:1], last[0], *term[1:], *halves, *results)
        else:
            grad_hidden = as_matrix(down.input_gradient(grads, last, term, keys))
            self._differentiate(grad_hidden, *halves, *results)
            del grad_hidden
        found, term = first.parameter_gradients(results, x, ours, low, keys, wanted[1:9])
        grad_x = first.input_gradient(results, ours, term, keys) if wanted[0] else None
        return [grad_x, *found, *of_down]
