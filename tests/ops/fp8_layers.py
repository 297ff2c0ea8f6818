"""Seeded FP8 linear layers, and how their results are judged."""

import pytest
import torch

from benchmarks.bench_scaled_mm import fp8_weight
from benchmarks.references import scaled_mm as reference

from .moe_layers import error

GRANULARITIES = ["tensor", "row", "block"]
UE8M0 = torch.float8_e8m0fnu


def weight(draw, rows, columns, granularity="block", scale_dtype=torch.float32):
    if draw.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    values, scale = fp8_weight(draw, rows, columns, granularity)
    # Scales far apart, so that a wrong one shows.
    scale = scale * draw.normal(*scale.shape).clamp(-1, 1).exp()
    return [values, scale.to(scale_dtype)]


def tokens(draw, leading, width, dtype=torch.float16):
    """Each token has a size of its own, and so has each of its groups."""
    sizes = draw.normal(*leading, -(-width // 128), std=0.5).exp().repeat_interleave(128, -1)
    return (draw.normal(*leading, width) * sizes[..., :width]).to(dtype)


def linear_inputs(draw, leading, k, width, *scales, dtype=torch.float16):
    x = tokens(draw, leading, k, dtype)
    return [x, *weight(draw, width, k, *scales), draw.normal(width, dtype=dtype)]


def mlp_inputs(draw, leading, k, width, *scales, dtype=torch.float16, out=None):
    shapes = [(width, k), (width, k), (k if out is None else out, width)]
    weights = [tensor for shape in shapes for tensor in weight(draw, *shape, *scales)]
    return [tokens(draw, leading, k, dtype), *weights]


def assert_close(out, expected, bound):
    assert (out.shape, out.dtype) == (expected.shape, expected.dtype)
    if out.numel() and expected.any():
        assert error(out, expected) <= bound
        assert (out - expected).abs().max() <= 3 * bound * expected.abs().max()
    else:
        assert not out.any()


def linear_bound(out):
    """One rounding, and on a GPU the 14 bits that FP8 tensor cores keep over 512 terms.

    Quantising x in any other way than the definition's would be off by 3%.
    """
    return max(torch.finfo(out.dtype).eps, 2e-3 if out.is_cuda else 2e-6)


MLP_BOUND = 0.015
"""As for the experts: sums in another order flip a few roundings of the hidden values.

It holds over some thousands of those. Among a few hundred, one flip alone can pass it.
"""


def assert_linear_right(out, inputs):
    assert_close(out, reference.fp8_linear(*inputs), linear_bound(out))


def assert_mlp_right(out, inputs, activation="silu"):
    assert_close(out, reference.fp8_gated_mlp(*inputs, activation=activation), MLP_BOUND)
