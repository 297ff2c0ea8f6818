"""Arguments for the FP8 blocks, and a judge that follows their definition stage by stage."""

import math

import torch
from torch.nn.functional import gelu

import kernelzoo as kz
from benchmarks.references import fp8 as reference
from benchmarks.references.fp8 import FP8

REGIONS = ("gated", "residual")
TARGETS = [
    *[("gated", rows, 1024, 4096) for rows in (1, 8, 21, 32)],
    *[("residual", rows, 512, 2048) for rows in (1, 51, 144, 188)],
]


def op(region):
    return getattr(kz, f"fp8_ffn_{region}")


def arguments(draw, region, leading=(3, 5), k=48, width=80, dtype=torch.float16, out_width=None):
    """No scale is 1, and the residual is too small to hide an error."""
    out_width = k if out_width is None else out_width
    shape = (*leading, out_width)
    own = {"x": draw.normal(*leading, k, dtype=FP8 if region == "gated" else dtype, std=20)}
    if region == "gated":
        own["gate"] = draw.normal(*shape, dtype=dtype)
    else:
        own |= {"up_inverse_scale": draw.normal(k, dtype=dtype), "input_scale": 1.3}
    return own | {
        "up_weight": draw.normal(width, k, dtype=FP8, std=30),
        "up_bias": draw.normal(width, dtype=dtype, std=0.3),
        "down_inverse_scale": draw.normal(width, dtype=dtype, mean=1, std=0.5),
        "down_weight": draw.normal(out_width, width, dtype=FP8, std=30),
        "down_bias": draw.normal(out_width, dtype=dtype, std=0.3),
        "residual": draw.normal(*shape, dtype=dtype, std=0.1),
        "up_alpha": 1 / (500 * math.sqrt(k + 1)),
        "down_alpha": -1 / (1000 * math.sqrt(width + 1)),
        "hidden_scale": 0.017,
    }


def tensors_of(named):
    return {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}


def nans(*shape, dtype, device):
    return torch.full(shape, math.nan, device=device).to(dtype)


def assert_right(named, sum_error=None):
    """Run the op on `named`, and judge the hidden values and then the output made from them.

    One flipped FP8 rounding moves a hidden value by up to 12%, so a plain comparison of outputs
    would have to be loose. `sum_error` bounds a GEMM's error, relative to its terms' magnitudes.
    """
    x, device = named["x"], named["x"].device
    if sum_error is None:  # FP8 tensor cores keep about 14 bits of each partial sum.
        sum_error = 2**-10 if device.type == "cuda" else 2**-20
    wide = {n: v.double() if isinstance(v, torch.Tensor) else v for n, v in named.items()}
    scratch = nans(*x.shape[:-1], len(named["up_weight"]), dtype=FP8, device=device)
    out = op("gated" if "gate" in named else "residual")(**named, hidden_scratch=scratch)
    if "gate" not in named:
        x = reference.requantized(x, named["up_inverse_scale"], named["input_scale"])

    def projected(x, step):
        weight, alpha, bias = (wide[f"{step}_{part}"] for part in ("weight", "alpha", "bias"))
        warning = sum_error * abs(alpha) * (x.double().abs() @ weight.abs().T) + 2**-20 * bias.abs()
        return reference.projected(x, weight, alpha, bias), warning

    exact, warning = projected(x, "up")
    factor = wide["down_inverse_scale"] / wide["hidden_scale"]
    exact = gelu(exact, approximate="tanh") * factor
    warning = (
        1.13 * warning + 2**-20
    ) * factor.abs() + 2**-20 * exact.abs()  # GELU's steepest slope.
    _assert_between(scratch, *(reference.quantized(exact + d) for d in (-warning, warning)))

    exact, warning = projected(scratch, "down")
    gate = wide.get("gate", torch.ones((), device=device))
    exact, warning = exact * gate + wide["residual"], warning * gate.abs()
    warning = warning + 2**-22 * exact.abs()
    assert (out.shape, out.dtype) == (exact.shape, named["residual"].dtype)
    _assert_between(out, *((exact + d).to(out.dtype) for d in (-warning, warning)))
    return out


def _assert_between(values, low, high):
    values, low, high = values.double(), low.double(), high.double()
    torch.testing.assert_close(values, values.clamp(low, high), rtol=0, atol=0)
