"""FP8 layers as compressed-tensors leaves them when a checkpoint is loaded with default settings.

Each is an `nn.Linear` with an FP8 weight, a scheme, and a `forward` of its own that emulates the
quantising of its input. A hook on the model decompresses all weights at the first call. While the
layers are patched, those `forward`s and the hook are set aside.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch.nn import Module

from ..moe.formats import GROUP
from .probing import Mismatch, attempt

_FORWARD, _HOOK = "_kernelzoo_emulation", "_kernelzoo_decompression"
_WEIGHTS = {"tensor": "tensor", "channel": "row", "block": "block"}


def is_fp8(module: Module) -> bool:
    return _in_fp8(getattr(vars(module).get("quantization_scheme"), "weights", None))


def _in_fp8(arguments: Any) -> bool:
    return arguments is not None and (arguments.type, arguments.num_bits) == ("float", 8)


def granularity(linear: Any) -> str:
    """Return that of the weight's scales, if the scheme is what `fp8_linear` computes."""
    scheme = linear.quantization_scheme
    weights, inputs = scheme.weights, scheme.input_activations
    found = _WEIGHTS.get(weights.strategy)
    if found is None or (found == "block" and list(weights.block_structure) != [GROUP, GROUP]):
        raise Mismatch(
            f"its weight has {weights.strategy} scales; expected them for the tensor, for each "
            f"channel, or for blocks of {GROUP} by {GROUP}"
        )
    wanted = ("group", GROUP) if found == "block" else ("token", None)
    dynamic = _in_fp8(inputs) and inputs.dynamic is True
    if not dynamic or (inputs.strategy, inputs.group_size) != wanted:
        raise Mismatch(
            f"its inputs are not quantised to FP8 with a dynamic scale for each {wanted[0]}"
        )
    if not (weights.symmetric and inputs.symmetric) or scheme.output_activations is not None:
        raise Mismatch("it has zero points, or quantises its outputs")
    return found


def set_aside(model: Module, recognise: Callable[[Module], object]) -> dict[Module, str]:
    """Stop the decompression of each model whose compressed layers are all ones that we can run.

    The hook takes all of them or none. So return why the others' FP8 layers have to stay.
    """
    left: dict[Module, str] = {}
    for owner in model.modules():
        if (handle := vars(owner).get("ct_decompress_hook")) is None:
            continue
        layers = {
            name: module
            for name, module in owner.named_modules()
            if vars(module).get("quantization_status") == "compressed"
            and getattr(module.quantization_scheme, "weights", None) is not None
        }
        reasons = {name: _obstacle(module, recognise) for name, module in layers.items()}
        if first := next((name for name, reason in reasons.items() if reason), None):
            shared = f"compressed-tensors is to decompress it together with {first}"
            left |= {module: reasons[name] or shared for name, module in layers.items()}
            continue
        vars(owner)[_HOOK] = owner._forward_pre_hooks.pop(handle.id)
        for layer in layers.values():
            members, name = vars(layer), _slot(layer)
            members[_FORWARD] = members.pop(name)
            if name != "forward":
                members[name] = MethodType(type(layer).forward, layer)
    return left


def put_back(model: Module) -> None:
    for module in model.modules():
        members = vars(module)
        if _FORWARD in members:
            members[_slot(module)] = members.pop(_FORWARD)
        if _HOOK in members:
            module._forward_pre_hooks[members["ct_decompress_hook"].id] = members.pop(_HOOK)


def _slot(layer: Module) -> str:
    """accelerate's device hooks keep the `forward` that they found under another name."""
    return "_old_forward" if "_old_forward" in vars(layer) else "forward"


def _obstacle(layer: Module, recognise: Callable[[Module], object]) -> str | None:
    try:
        attempt(recognise, layer)
    except Mismatch as reason:
        return str(reason)
    code = getattr(vars(layer).get(_slot(layer)), "__code__", None)
    if code is None or code.co_name != "quantized_forward":
        return "another library has replaced its forward"
    return None
