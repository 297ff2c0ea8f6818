"""Seeded mixtures of experts, as keyword arguments, and how their results are judged."""

from functools import partial

import pytest
import torch

import kernelzoo as kz
from benchmarks.bench_moe import Layer
from benchmarks.references import moe as reference
from kernelzoo_bench.case import Draw
from kernelzoo_bench.measure.accuracy import Oracle

QUANTIZATIONS = ["tensor", "static", "token", "block"]
POSITIONAL = ("hidden_states", "w1", "w2", "topk_weights", "topk_ids")
TRAINED = (*POSITIONAL[:4], "w1_bias", "w2_bias")


def layer(
    draw,
    tokens=5,
    top_k=2,
    experts=4,
    hidden=48,
    width=32,
    quantization="none",
    dtype=torch.float16,
    routing="uniform",
):
    on_gpu = draw.device.type == "cuda"
    if quantization != "none" and on_gpu and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    declared = Layer(tokens, top_k, experts, hidden, width, routing, quantization)
    inputs = [t.to(dtype) if t.dtype == torch.bfloat16 else t for t in declared.inputs(draw)]
    collect = declared.on_inputs(lambda *t, **rest: dict(zip(POSITIONAL, t, strict=True)) | rest)
    return collect(*inputs)


def with_biases(arguments):
    x = arguments["hidden_states"]
    normal = partial(Draw(x.device, 7).normal, dtype=x.dtype, std=0.5)
    return arguments | {f"{w}_bias": normal(*arguments[w].shape[:2]) for w in ("w1", "w2")}


def transposed(arguments):
    return arguments | {name: arguments[name].mT.contiguous().mT for name in ("w1", "w2")}


def gpt_oss(arguments):
    """With a limit that many values reach."""
    return transposed(with_biases(arguments)) | {"activation": "swigluoai", "limit": 1.5}


def gradients(function, arguments, names=TRAINED):
    """Return the result as "out", and the gradients by name. That of the result is x, mirrored."""
    leaves = {
        name: arguments[name].detach().requires_grad_() for name in names if name in arguments
    }
    out = function(**arguments | leaves)
    found = torch.autograd.grad(out, [*leaves.values()], arguments["hidden_states"].flip(-1))
    return {"out": out.detach(), **dict(zip(leaves, found, strict=True))}


def assert_trains_right(arguments, names=TRAINED, found=None, function=kz.fused_moe):
    """The result and the gradients, which it returns, are within twice eager's error."""
    known = [name for name in arguments if name not in ("chunk_size", "global_num_experts")]

    def run(*values):
        own = dict(zip(known, values, strict=True))
        return tuple(gradients(reference.fused_moe, own, names).values())

    oracle = Oracle(run, [arguments[name] for name in known])
    poison_free_memory(arguments["w1"].device)
    found = found or gradients(function, arguments, names)
    oracle.judge(tuple(found.values()))
    return found


def error(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_right(out, arguments):
    """Results are within twice eager's error, and FP8 ones follow the definition."""
    names = [name for name in arguments if name not in ("chunk_size", "global_num_experts")]
    values = [arguments[name] for name in names]

    def run(*values):
        return (reference.fused_moe(**dict(zip(names, values, strict=True))),)

    if "w1_scale" not in arguments:
        Oracle(run, values).judge((out,))
        return
    # Sums in another order flip a few roundings of the hidden values. Quantising them in any other
    # way than the definition's would be off by 4%.
    (expected,) = run(*values)
    assert (out.shape, out.dtype) == (expected.shape, expected.dtype)
    assert error(out, expected) < 0.015
    assert (out - expected).abs().max() < 0.04 * expected.abs().max()


def poison_free_memory(device):
    """Leave NaN in every dtype where the next small and large allocations will fall."""
    sizes = [2**power for power in range(9, 27 if device.type == "cuda" else 18)] * 4
    [torch.full((size,), -1, dtype=torch.int8, device=device) for size in sizes]
