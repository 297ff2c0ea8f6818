"""The linear layers of FP8 checkpoints, on `fp8_linear`.

Their own code runs only on a GPU, so no probe can try it. They are known by their classes, and by
what their settings and their tensors' shapes say.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..fp8.arguments import FP8, SCALE_DTYPES
from ..moe.formats import GROUP
from ..runtime.dispatch import is_unhooked
from ..runtime.sharding import is_dtensor
from ..scaled_mm.arguments import Layer, granularities
from ..scaled_mm.ops import fp8_linear
from ..scaled_mm.portable import weight_values
from . import compressed
from .forwards import RECIPE, innermost, positional, stock_class
from .probing import Mismatch

_FINE_GRAINED = "transformers.integrations.finegrained_fp8.FP8Linear.forward"
_ROW_WISE = "transformers.integrations.compressed_tensors.CompressedTensorsFP8Linear.forward"
IN_TRAINING = "in training mode, a pass that records gradients does not run on our FP8 kernels"


class Recipe(NamedTuple):
    scale: str
    """The name of the weight's scale."""
    granularity: str
    transposed: bool = False
    """Whether the scales of the rows are [1, N]."""


def is_candidate(module: Module) -> bool:
    weight = module._parameters.get("weight")
    in_a_byte = weight is not None and weight.is_floating_point() and weight.element_size() == 1
    return hasattr(module, "in_features") and (in_a_byte or compressed.is_fp8(module))


def recognise(linear: Any) -> Recipe:
    code = innermost(stock_class(linear))
    origin = f"{code.__module__}.{code.__qualname__}"
    if origin == _FINE_GRAINED:
        recipe = Recipe("weight_scale_inv", fine_grained(linear))
    elif origin == _ROW_WISE:
        recipe = Recipe("weight_scale", "row", transposed=True)
    elif compressed.is_fp8(linear) and code is torch.nn.Linear.forward:
        recipe = Recipe("weight_scale", compressed.granularity(linear))
    else:
        raise Mismatch(
            f"it is a {type(linear).__name__}; expected a linear layer of transformers' "
            "fine-grained FP8, or of compressed-tensors"
        )
    layer = _layer(linear, recipe)
    if layer.weight.dtype != FP8 or layer.scale.dtype not in SCALE_DTYPES:
        raise Mismatch(
            f"it has {layer.weight.dtype} weights and {layer.scale.dtype} scales; expected "
            f"{FP8}, with scales in fp32, bf16, fp16 or ue8m0"
        )
    if recipe.granularity not in granularities(layer):
        raise Mismatch(
            f"its {recipe.scale} has shape {list(layer.scale.shape)}; expected a scale for each "
            f"{recipe.granularity} of {list(layer.weight.shape)}"
        )
    return recipe


def fine_grained(module: Any) -> str:
    """Return the granularity of transformers' `FP8Linear` or `FP8Experts`."""
    if module.activation_scheme != "dynamic":
        raise Mismatch(f"its activations have {module.activation_scheme} scales; expected dynamic")
    if module.block_size is not None and list(module.block_size) != [GROUP, GROUP]:
        raise Mismatch(f"its blocks are {list(module.block_size)}; expected [{GROUP}, {GROUP}]")
    return "tensor" if module.block_size is None else "block"


def _layer(linear: Any, recipe: Recipe) -> Layer:
    scale = getattr(linear, recipe.scale)
    return Layer(linear.weight, scale.T if recipe.transposed else scale, linear.bias)


def trains(module: Module) -> bool:
    return module.training and torch.is_grad_enabled()


def members(stock: Any) -> dict[str, Any]:
    return {"forward": positional(stock, _run)}


def _run(linear: Any, recipe: Recipe, x: Tensor) -> Any:
    layer = _layer(linear, recipe)
    if _takes(linear, layer):
        return fp8_linear(x, *layer)
    if trains(linear) and recipe.scale == "weight_scale":  # Its own code has no backward pass.
        return torch.nn.functional.linear(x, weight_values(layer, x.dtype), layer.bias)
    return stock_class(linear).forward(linear, x)


def _takes(linear: Any, layer: Layer) -> bool:
    return layer.weight.dtype == FP8 and not (trains(linear) or is_dtensor(layer.weight))


def fusable(linears: Sequence[Any], x: Any, together: int) -> list[Layer] | None:
    """Return the layers, if our ops may take the place of their calls.

    The first few are to run `together` in one GEMM, so their scales must be alike.
    """
    recipes = [linear.__dict__.get(RECIPE) for linear in linears if linear is not None]
    if len(recipes) < len(linears) or not all([type(own) is Recipe for own in recipes]):  # noqa: C419
        return None
    if not is_unhooked(*linears) or not isinstance(x, Tensor) or is_dtensor(x):
        return None
    layers = [_layer(linear, recipe) for linear, recipe in zip(linears, recipes, strict=True)]
    for place, (linear, layer) in enumerate(zip(linears, layers, strict=True)):
        alike = recipes[place] == recipes[0] and layer.scale.dtype == layers[0].scale.dtype
        if not _takes(linear, layer) or (place < together and not alike):
            return None
    return layers


def halves(layer: Layer) -> tuple[Layer, Layer] | None:
    """Cut a layer's rows in two, unless that would cut through blocks."""
    weights, scale = layer.weight.chunk(2), layer.scale
    if scale.numel() == 1:
        return Layer(weights[0], scale), Layer(weights[1], scale)
    if scale.shape[0] != layer.weight.shape[0] and weights[0].shape[0] % GROUP:
        return None
    scales = scale.chunk(2)
    return Layer(weights[0], scales[0]), Layer(weights[1], scales[1])


def is_patched(linear: Module) -> bool:
    return type(vars(linear).get(RECIPE)) is Recipe


def limit(linear: Any) -> str | None:
    if linear.weight.dtype != FP8:
        return f"it runs its own forward, since its weight has been cast to {linear.weight.dtype}"
    if is_dtensor(linear.weight):
        return "it runs its own forward while its weight is a DTensor"
    return IN_TRAINING if linear.training else None
