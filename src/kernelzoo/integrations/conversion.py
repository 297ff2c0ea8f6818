"""`to_fp8`: quantise a model in place, into a format that transformers saves and loads."""

import importlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter

from ..fp8.arguments import require_fp8
from ..fp8.quantize_ops import quantize_fp8
from ..moe.formats import GROUP
from ..runtime import checks
from ..runtime.dispatch import PLAIN_TYPES, is_unhooked
from . import experts, saving
from .classes import unpatch
from .patching import patch
from .probing import Mismatch, attempt, isolated
from .report import Patch, warn_of
from .saving import of_transformers
from .weight_uses import reader_of

_ROUTER = re.compile(r"(^|[._])(gate|router)(\.|$)")
"""A small error in a router's logits sends a token to another expert."""


def to_fp8(model: Module, *, granularity: str = "block", skip: Sequence[str] = ()) -> Patch:
    """Quantise a transformers model's linear layers and experts in place, and `patch` it.

    With "block" scales, `save_pretrained` then writes transformers' fine-grained FP8. With "row"
    scales it writes compressed-tensors' format, and needs that library. The head, routers, and the
    modules that `skip` names, in full or by their last parts, stay as they are. The model is left
    in eval mode, and its original weights are gone.
    """
    checks.choice("granularity", granularity, ("block", "row"))
    if not isinstance(model, of_transformers("modeling_utils").PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}; expected a transformers model")
    chosen = _chosen(model, skip)
    convert = _in_blocks if granularity == "block" else _in_rows
    if granularity == "row":
        importlib.import_module("compressed_tensors")  # Before anything changes.
    left = {
        name: why for name, module in chosen.items() if (why := _obstacle(model, name, granularity))
    }
    # A config's list of what is not quantised covers those modules' children too.
    inside = tuple(f"{name}." for name in left)
    names = [name for name in chosen if not f"{name}.".startswith(inside)]
    if not names:
        why = "".join(f" ({name}: {reason})" for name, reason in [*left.items()][:1])
        raise ValueError(f"model has no linear layer that can be quantised{why}; expected some")
    del chosen  # So that each old weight is freed as the next is quantised.
    unpatch(model)
    with torch.no_grad():
        model.config.quantization_config = convert(model, names)
    vars(model)["is_quantized"] = True  # transformers then refuses to cast its weights.
    report = patch(model.eval())
    warn_of("kernelzoo.to_fp8 did not quantise", left)
    reasons = {name: f"it is not quantised, since {reason}" for name, reason in left.items()}
    return replace(report, skipped=report.skipped | reasons)


def _is_convertible(name: str, module: Module) -> bool:
    """Whether transformers would put an FP8 module in its place, when it loads a checkpoint."""
    return isinstance(module, Linear) or name.endswith(".experts")


def _chosen(model: Any, skip: Sequence[str]) -> dict[str, Module]:
    if getattr(model.config, "quantization_config", None) is not None:
        raise ValueError("model is quantised already; expected one in bf16, fp16 or fp32")
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise ValueError("model has adapters; expected them merged into it, or added afterwards")
    if not isinstance(skip, list | tuple | set) or not all(isinstance(name, str) for name in skip):
        raise TypeError(f"skip is {skip!r}; expected a list of modules' names")
    modules = dict(model.named_modules())
    for part in skip:
        if not any(f".{name}".endswith(f".{part}") for name in modules):
            raise ValueError(f"skip has {part!r}; expected the name of a module, or its last parts")
    tied = of_transformers("quantizers.base").get_keys_to_not_convert(model)
    kept = [*skip, *tied, *(model._keep_in_fp32_modules or ())]
    chosen = {
        name: module
        for name, module in modules.items()
        if _is_convertible(name, module)
        and not (_ROUTER.search(name) or any(f".{part}." in f".{name}." for part in kept))
    }
    for name, module in chosen.items():
        for weight in module.parameters():
            if (
                weight.is_meta
                or type(weight) not in PLAIN_TYPES
                or weight.dtype not in checks.FLOATS
            ):
                raise ValueError(
                    f"{name} has a {type(weight).__name__} of {weight.dtype} on {weight.device}; "
                    "expected a model that is loaded, and neither sharded, offloaded nor quantised"
                )
            require_fp8("FP8 models", weight.device)
    return chosen


def _obstacle(model: Any, name: str, granularity: str) -> str | None:
    module = model.get_submodule(name)
    if next(module.parameters(), None) is next(model.parameters()):
        return "transformers would take its dtype for the model's"
    if not is_unhooked(module):
        return "it has hooks, which the FP8 module in its place would lack"
    if reader := reader_of(model, name):
        return f"{reader} reads its weight, and would not apply the scale"
    if isinstance(module, Linear):
        if type(module) is not Linear:
            return f"it is a {type(module).__name__}"
        return None if saving.keeps_scale(model, name) else "saving would part it from its scale"
    if granularity == "row":
        return "transformers keeps experts in FP8 only with blocks"
    try:
        recipe = isolated(attempt, experts.recognise, module)
        if module.has_bias or module.is_transposed or module.down_proj.shape[-1] % GROUP:
            return f"FP8 experts need a multiple of {GROUP} rows, no bias and no transposed weights"
        if min(module.down_proj.shape[1:]) <= GROUP:  # transformers 5.17 saves such scales wrongly.
            return f"FP8 experts need more than {GROUP} rows and columns"
        new = attempt(_fp8_module, model, module)
        shapes = [(m.gate_up_proj.shape, m.down_proj.shape) for m in (new, module)]
        if shapes[0] != shapes[1] or isolated(attempt, experts.recognise, new) != recipe:
            return "transformers' FP8 experts would have other sizes or another activation"
    except Mismatch as reason:
        return str(reason)
    return None


def _fp8_module(model: Any, module: Module) -> Any:
    """Return the module, without weights, that transformers would load a checkpoint into."""
    holder: Any = Module()
    holder.config, holder.layer = model.config, Module()
    holder.layer.add_module(name := "linear" if type(module) is Linear else "experts", module)
    config = of_transformers("utils.quantization_config").FineGrainedFP8Config()
    of_transformers("integrations.finegrained_fp8").replace_with_fp8_linear(holder, None, config)
    return getattr(holder.layer, name)


def _others(model: Module, names: list[str]) -> list[str]:
    taken = set(names)
    return [n for n, m in model.named_modules() if _is_convertible(n, m) and n not in taken]


def _frozen(tensor: Tensor) -> Parameter:
    return Parameter(tensor, requires_grad=False)


def _in_blocks(model: Any, names: list[str]) -> Any:
    others = _others(model, names)
    for name in names:
        new = _fp8_module(model, old := model.get_submodule(name))
        for kind, weight in old.named_parameters():
            if kind == "bias":
                new.bias = weight
                continue
            values, scale = quantize_fp8(weight, granularity=(GROUP, GROUP))
            setattr(new, kind, _frozen(values))
            setattr(new, f"{kind}_scale_inv", _frozen(scale))
        model.set_submodule(name, new)
    saving.split_scales_like_experts(model)
    config = of_transformers("utils.quantization_config").FineGrainedFP8Config
    return config(modules_to_not_convert=saving.stored_names(model, others))


def _in_rows(model: Any, names: list[str]) -> Any:
    """The library quantises the weights itself, once it has their scales."""
    library = importlib.import_module("compressed_tensors")
    scheme = library.quantization.preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
    linears = [
        name for name in _others(model, names) if isinstance(model.get_submodule(name), Linear)
    ]
    config = of_transformers("utils.quantization_config").CompressedTensorsConfig(
        config_groups={"group_0": scheme},
        format="float-quantized",
        quantization_status="frozen",
        ignore=saving.stored_names(model, linears),
    )
    library.quantization.apply_quantization_config(model, config.quantization_config)
    for name in names:
        linear = model.get_submodule(name)
        linear.weight_scale.copy_(quantize_fp8(linear.weight, granularity="row")[1])
    library.compressors.ModelCompressor.from_compression_config(config).compress_model(model)
    return config
