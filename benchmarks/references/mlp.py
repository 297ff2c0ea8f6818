"""What the gated activations and the gated MLP compute, as transformers' models write them."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn.functional import gelu, linear, silu

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "gelu": gelu,
    "silu": silu,
}


def geglu(gate: Tensor, up: Tensor, *, approximate: str = "tanh") -> Tensor:
    return gelu(gate, approximate=approximate) * up


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    activation: str = "gelu_tanh",
) -> Tensor:
    activate = ACTIVATIONS[activation]
    return linear(activate(linear(x, gate_weight)) * linear(x, up_weight), down_weight)
