"""How `save_pretrained` would store a quantised model.

It undoes the conversions with which the model was loaded: it renames tensors, and splits, joins or
permutes some. Those conversions know nothing of scales that came later.
"""

import importlib
import re
from typing import Any

import torch


def of_transformers(module: str) -> Any:
    return importlib.import_module(f"transformers.{module}")


def keeps_scale(model: Any, name: str) -> bool:
    """Whether a linear layer's weight and a scale would be stored as they are, side by side.

    Or else joined to other layers', which transformers does to both alike.
    """
    for each in _conversions(model):
        only_splits = len(each.target_patterns) > 1 and len(getattr(each, "operations", ())) == 1
        if only_splits and each.reverse_transform().rename_source_key(f"{name}.weight")[1]:
            return True
    weight = model.get_submodule(name).weight.to("meta")
    scale = torch.empty_like(weight)
    tensors = {f"{name}.weight": weight, f"{name}.weight_scale": scale}
    try:
        stored = of_transformers("core_model_loading").revert_weight_conversion(model, tensors)
    except Exception:  # It has further steps, which need the other layers too.
        return False
    keys = {id(tensor): key for key, tensor in stored.items()}
    return id(weight) in keys and keys.get(id(scale)) == f"{keys[id(weight)]}_scale"


def stored_names(model: Any, names: list[str]) -> list[str]:
    """Return these modules' names, and also any others that they have in a checkpoint.

    Some releases of transformers look for the one kind in a config, and some for the other.
    """
    renaming = of_transformers("core_model_loading").WeightRenaming
    undone = [
        each.reverse_transform() for each in _conversions(model) if isinstance(each, renaming)
    ]
    found = dict.fromkeys(names)
    for name in names:
        key = f"{name}.weight"
        for each in reversed(undone):
            key = each.rename_source_key(key)[0]
        found[key.removesuffix(".weight")] = None
    return [*found]


def _conversions(model: Any) -> list[Any]:
    """A model that was not loaded gets the same default as in `save_pretrained`."""
    if (own := getattr(model, "_weight_conversions", None)) is not None:
        return [*own]
    known = of_transformers("conversion_mapping").get_model_conversion_mapping(
        model, add_legacy=False
    )
    prefixing = of_transformers("core_model_loading").PrefixChange
    return [each for each in known if not isinstance(each, prefixing)]


def split_scales_like_experts(model: Any) -> None:
    """Most checkpoints hold each expert apart, so its scales have to be stored apart too."""
    converter, conversions = (
        of_transformers("core_model_loading").WeightConverter,
        _conversions(model),
    )
    of_scales = [
        each.copy(
            [f"{source}_scale_inv" for source in each._original_source_patterns],
            [f"{target}_scale_inv" for target in each._original_target_patterns],
            operations=each.operations,
        )
        for each in conversions
        # Before it had `copy`, a conversion also took every name that began with one of its own.
        if isinstance(each, converter)
        and hasattr(each, "copy")
        and all(re.search(r"experts\.\*.*\.weight$", own) for own in each._original_source_patterns)
    ]
    if of_scales:
        model._weight_conversions = [*conversions, *of_scales]
