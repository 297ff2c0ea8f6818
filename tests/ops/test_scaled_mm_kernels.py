"""Each kind of tile of the FP8 linear layers, the rules that pick them, and their machine code."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch

import kernelzoo as kz
from benchmarks.references.fp8 import FP8
from kernelzoo.scaled_mm import tiles
from kernelzoo.scaled_mm.arguments import Layer
from kernelzoo.scaled_mm.ops import fp8_qkv
from kernelzoo.scaled_mm.tiles import Streamed

from . import offline_gpu
from .fp8_layers import (
    GRANULARITIES,
    UE8M0,
    assert_linear_right,
    assert_mlp_right,
    linear_inputs,
    mlp_inputs,
)
from .moe_layers import poison_free_memory
from .promises import assert_same_bits, without_hopper

STREAMED = {
    "quantizing": (3, Streamed(128, 16, quantizes=True)),
    "quantizing-fold": (3, Streamed(32, 4, fold=4, warps=8, quantizes=True)),
    "two-groups-a-step": (16, Streamed(64, 16, block_k=256, promote_every=2)),
    "fold": (7, Streamed(32, 8, fold=2, promote_every=4)),
    "fold-of-two-groups": (5, Streamed(16, 8, fold=4, block_k=256, stages=2)),
    "tokens-left": (70, Streamed(64, 64, promote_every=4)),
    "split": (40, Streamed(128, 32, splits=2, promote_every=2)),
    "idle-split": (70, Streamed(128, 128, stages=3, warps=8, splits=4)),
}


def force(monkeypatch, tile, gated=None):
    """An up projection takes `gated`, and never splits K."""
    without_hopper(monkeypatch)
    gated = gated or replace(tile, splits=1)

    def pick(device, gemm, rows, x_bytes, in_groups):
        return gated if gemm.activation else replace(tile, quantizes=tile.quantizes and x_bytes > 0)

    monkeypatch.setattr(tiles, "pick", pick)


@pytest.fixture
def kernels(backend):
    if backend.name == "portable":
        pytest.skip("it has no tiles")
    poison_free_memory(backend.device)
    return backend


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("name", STREAMED)
def test_right_with_each_plain_tile(kernels, monkeypatch, name, granularity):
    rows, tile = STREAMED[name]
    force(monkeypatch, tile)
    for k, width in [(1024, 128), (650, 136)]:
        inputs = linear_inputs(kernels.draw(), (rows,), k, width, granularity)
        assert_linear_right(kz.fp8_linear(*inputs), inputs)
    inputs = mlp_inputs(kernels.draw(), (rows,), 272, 136, granularity, out=24)
    assert_mlp_right(kz.fp8_gated_mlp(*inputs), inputs)


@pytest.mark.parametrize("quantizes", [False, True])
@pytest.mark.parametrize("width", [256, 300])
def test_right_with_requantising_in_the_epilogue(kernels, monkeypatch, width, quantizes):
    gated = Streamed(256, 16, stages=2, warps=8, quantizes=quantizes)
    inputs = mlp_inputs(kernels.draw(), (11,), 272, width, out=24)
    force(monkeypatch, Streamed(64, 16), replace(gated, requantizes=True))
    assert_mlp_right(kz.fp8_gated_mlp(*inputs), inputs)


def hopper_tile(monkeypatch, weight_rows, cluster):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    from kernelzoo.scaled_mm.hopper import tiles as own

    def pick(device, gemm, rows, in_groups):
        requantizes = in_groups and gemm.blocks and gemm.width % 128 == 0 and weight_rows == 256
        return own.Persistent(weight_rows, 4, cluster, requantizes)

    monkeypatch.setattr(own, "pick", pick)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "scales",
    [("block", torch.float32), ("block", UE8M0), ("row", torch.bfloat16), ("tensor",)],
    ids=str,
)
@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.parametrize("weight_rows", [128, 256])
def test_right_with_each_persistent_tile(cuda, monkeypatch, weight_rows, cluster, scales):
    hopper_tile(monkeypatch, weight_rows, cluster)
    for k, width in [(1152, 1280), (400, 336)]:
        for rows in (65, 300, 5000):
            poison_free_memory(cuda.device)
            inputs = linear_inputs(cuda.draw(), (rows,), k, width, *scales, dtype=torch.bfloat16)
            assert_linear_right(kz.fp8_linear(*inputs), inputs)
            inputs = mlp_inputs(cuda.draw(), (rows,), k, width, *scales)
            assert_mlp_right(out := kz.fp8_gated_mlp(*inputs), inputs)
            assert_same_bits(kz.fp8_gated_mlp(*inputs), out)


@pytest.mark.gpu
@pytest.mark.parametrize("granularity", ["block", "row"])
@pytest.mark.parametrize(("k", "width"), [(4096, 14336), (576, 1536), (2880, 2880)])
def test_real_sizes(cuda, granularity, k, width):
    for rows in (1, 3, 16, 50, 128, 300, 1100):
        inputs = mlp_inputs(cuda.draw(), (rows,), k, width, granularity, dtype=torch.bfloat16)
        assert_mlp_right(kz.fp8_gated_mlp(*inputs), inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 40, 2000])
def test_each_argument_may_still_be_on_its_way(cuda, rows):
    from .late_writer import copy_late

    inputs = mlp_inputs(cuda.draw(), (rows,), 2048, 4096)
    expected = kz.fp8_gated_mlp(*inputs)
    for place, tensor in enumerate(inputs):
        late = torch.zeros_like(tensor)
        copy_late(tensor, late)
        assert_same_bits(kz.fp8_gated_mlp(*inputs[:place], late, *inputs[place + 1 :]), expected)


def empty_layer(granularity, scale_dtype, rows, columns):
    shape = (rows, 1) if granularity == "row" else (-(-rows // 128), -(-columns // 128))
    return Layer(torch.empty(rows, columns, dtype=FP8), torch.empty(shape, dtype=scale_dtype))


def llama_mlp(granularity, scale_dtype, token_counts):
    layer = partial(empty_layer, granularity, scale_dtype)
    weights = [*layer(14336, 4096)[:2], *layer(14336, 4096)[:2], *layer(4096, 14336)[:2]]
    for rows in token_counts:
        kz.fp8_gated_mlp(torch.empty(rows, 4096, dtype=torch.bfloat16), *weights)


def llama_attention():
    x = torch.empty(1, 4096, dtype=torch.bfloat16)
    layers = [empty_layer("block", torch.float32, rows, 4096) for rows in (4096, 1024, 1024)]
    fp8_qkv(x, layers)
    kz.fp8_linear(x, *layers[0])


def assert_sound(launches, capability):
    for launch in launches:
        assert (launch.spilled_bytes, launch.serialised) == (0, False), launch.name
        assert ("griddepcontrol.wait" in launch.ptx) == launch.pdl == (capability == 90)
        if launch.name.endswith(("streamed", "persistent")):
            assert launch.ptx.count("ld.global.b8") < 16, "only ue8m0 scales come byte by byte"
            instruction = r"wgmma\.mma_async" if capability == 90 else r" mma\.sync"
            assert re.search(instruction + r"\S*e4m3\.e4m3", launch.ptx.replace("\t", " "))


def names(launches):
    return " ".join(launch.name.removeprefix("fp8_") for launch in launches)


@pytest.mark.parametrize(
    ("granularity", "rows", "expected"),
    [
        ("block", 1, "gated_streamed linear_streamed"),
        ("block", 128, "quantize_blocks gated_persistent linear_streamed linear_sum"),
        ("block", 4096, "quantize_blocks gated_persistent linear_persistent"),
        ("row", 1, "gated_streamed quantize_blocks linear_streamed"),
        ("row", 512, "quantize_blocks gated_persistent quantize_blocks linear_persistent"),
    ],
)
@pytest.mark.thorough("row")
def test_llamas_mlp_on_sm_90(granularity, rows, expected):
    dtype = torch.float32 if granularity == "block" else torch.bfloat16
    launches = offline_gpu.in_subprocess(90, llama_mlp, granularity, dtype, [rows])
    assert names(launches) == expected
    assert_sound(launches, 90)


def test_a_decoded_tokens_projections_quantise_for_themselves():
    launches = offline_gpu.in_subprocess(90, llama_attention)
    assert names(launches) == "linear_streamed linear_streamed"
    assert_sound(launches, 90)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::kernelzoo.FastPathWarning")
@pytest.mark.parametrize(("granularity", "dtype"), [("block", UE8M0), ("row", torch.float32)])
def test_compiles_for_sm_89(granularity, dtype):
    launches = offline_gpu.in_subprocess(89, llama_mlp, granularity, dtype, [1, 32, 1024])
    assert "persistent" not in names(launches)
    assert_sound(launches, 89)


def test_an_older_gpu_is_refused():
    with pytest.raises(RuntimeError, match="FP8 linear layers need compute capability 8.9"):
        offline_gpu.in_subprocess(80, llama_attention)
