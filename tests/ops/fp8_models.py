"""Tiny FP8 models, and what they are to compute."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import kernelzoo as kz
from benchmarks.references import scaled_mm as reference

from .fp8_layers import MLP_BOUND, linear_bound
from .moe_layers import error
from .test_patch import batch, build, our_ops

SIZES = {"hidden_size": 144, "intermediate_size": 256, "head_dim": 36, "initializer_range": 0.05}
EXPERTS = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
}


def plain(device, family="llama", **settings):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    return build(device, family, **SIZES | EXPERTS.get(family, {}) | settings).eval()


def converted(device, family="llama", granularity="block", **settings):
    return kz.to_fp8(plain(device, family, **settings), granularity=granularity).model


def unpatched(model):
    kz.unpatch(other := copy.deepcopy(model))
    return other


def load(folder, device, kind=transformers.AutoModelForCausalLM, **options):
    """As on a GPU. Without one, transformers would dequantise a fine-grained checkpoint."""
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        model, found = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(found.values()), found
    return model.to(device)


@contextmanager
def stock_on_the_reference():
    """transformers' own FP8 modules, with our definition in place of the Hub's GPU kernel."""

    def linear(x, weight, scale, block_size=None, bias=None, *_, **__):
        return reference.fp8_linear(x, weight, scale, bias)

    with mock.patch.object(finegrained_fp8, "fp8_linear", linear):
        yield


@torch.no_grad()
def logits(model, device, rows=2):
    inputs = batch(device, rows)
    return model(inputs["input_ids"]).logits


class _CallByCall(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        got = function(*args, **(kwargs or {}))
        if not function.name().startswith(("kernelzoo::fp8", "kernelzoo::fused")):
            return got
        expected = function(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args))
        out, exact = (tree_leaves(own)[0] for own in (got, expected))
        single = function.name().endswith(("linear", "qkv"))
        assert error(out.cpu(), exact) <= (linear_bound(out) if single else MLP_BOUND)
        out.copy_(exact)
        return got


def checked_logits(model, device, rows=2):
    """Hold each FP8 op to its own bound against the CPU's result, and go on from that result.

    FP8 tensor cores keep 14 bits, which flips a few roundings in the next quantiser. Those flip
    more in the one after, until two layers differ by as much as quantising itself changes them.
    """
    with _CallByCall():
        return logits(model, device, rows)


def assert_alike(got, expected):
    """Roundings flip. The models' activations are quantised, which itself changes them by 5%."""
    assert error(got, expected) < 0.025


def ops_of(model, device, rows=2):
    with torch.no_grad():
        found = our_ops(model, {"input_ids": batch(device, rows)["input_ids"]})
    return {name for name in found if name.startswith(("fp8", "fused"))}
