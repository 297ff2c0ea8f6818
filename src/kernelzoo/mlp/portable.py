"""The gated activations in plain PyTorch, for CPU tensors. They fill outputs, as the kernels do."""

import torch
from torch import Tensor

from .activations import SWIGLUOAI_ALPHA

_ALPHA: float = SWIGLUOAI_ALPHA.value
_APPROXIMATE = {"gelu_tanh": "tanh", "gelu": "none"}


def _widen(tensor: Tensor) -> Tensor:
    """torch's own ops round half precision where the kernels do."""
    tensor = tensor.contiguous()  # Its GELU gives other bits for a strided tensor.
    return tensor.double() if tensor.dtype == torch.float32 else tensor


def _activate(gate: Tensor, name: str) -> Tensor:
    if name == "silu":
        return torch.nn.functional.silu(gate)
    if name == "swigluoai":
        return (gate * (gate.double() * _ALPHA).sigmoid()).to(gate.dtype)
    return torch.nn.functional.gelu(gate, approximate=_APPROXIMATE[name])


def activation(gate: Tensor, up: Tensor, hidden: Tensor, *, name: str) -> None:
    torch.mul(_activate(_widen(gate), name), up, out=hidden)


def activation_backward(
    grad: Tensor, gate: Tensor, up: Tensor, grad_gate: Tensor, grad_up: Tensor, *, name: str
) -> None:
    """The outputs may be `gate` and `up` themselves."""
    grad, gate = _widen(grad), _widen(gate)
    grad_activated = grad * up
    torch.mul(_activate(gate, name), grad, out=grad_up)
    if name == "silu":
        grad_gate.copy_(torch.ops.aten.silu_backward(grad_activated, gate))
    elif name == "swigluoai":  # It is SiLU on a stretched axis, with the same slopes.
        grad_gate.copy_(torch.ops.aten.silu_backward(grad_activated, gate * _ALPHA))
    else:
        approximate = _APPROXIMATE[name]
        grad_gate.copy_(torch.ops.aten.gelu_backward(grad_activated, gate, approximate=approximate))
