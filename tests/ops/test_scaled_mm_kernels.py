"""Each kind of tile of the FP8 linear layers, the rules that pick them, and their machine code."""

import re
from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

import kernelzoo as kz
from benchmarks.references.fp8 import FP8
from kernelzoo.moe.specs import Gemm
from kernelzoo.runtime.device import Device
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


def hopper_tile(monkeypatch, weight_rows, splits):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    from kernelzoo.scaled_mm.hopper import tiles as own

    def pick(device, gemm, rows, may_quantize, in_groups):
        quantizes = may_quantize and gemm.blocks and rows <= 16
        count = 1 if gemm.activation else splits
        return own.shaped(gemm, rows, weight_rows, count, quantizes, in_groups)

    monkeypatch.setattr(own, "pick", pick)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("scales", "k", "width", "splits"),
    [
        (("block", torch.float32), 1152, 1280, 1),
        (("block", UE8M0), 656, 336, 2),
        (("row", torch.bfloat16), 656, 336, 1),
        (("tensor",), 1152, 1280, 2),
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", [3, 16, 21, 50, 99, 2501])
@pytest.mark.parametrize("weight_rows", [128, 256])
def test_right_with_each_persistent_tile(
    cuda, monkeypatch, weight_rows, rows, scales, k, width, splits
):
    hopper_tile(monkeypatch, weight_rows, splits)
    poison_free_memory(cuda.device)
    inputs = linear_inputs(cuda.draw(), (rows,), k, width, *scales)
    assert_linear_right(kz.fp8_linear(*inputs), inputs)
    inputs = mlp_inputs(cuda.draw(), (rows,), k, width, *scales, dtype=torch.bfloat16)
    assert_mlp_right(out := kz.fp8_gated_mlp(*inputs), inputs)
    assert_same_bits(kz.fp8_gated_mlp(*inputs), out)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 13])
def test_quantising_warps_keep_their_turns_from_tile_to_tile(cuda, monkeypatch, rows):
    hopper_tile(monkeypatch, 128, 1)
    x, *layer = linear_inputs(cuda.draw(), (rows,), 5 * 128, 400 * 128)
    assert_linear_right(out := kz.fp8_linear(x, *layer), [x, *layer])
    unaligned = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    assert_same_bits(kz.fp8_linear(unaligned, *layer), out)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [5, 200])
def test_infinities_and_nans_stay_in_their_tokens(cuda, rows):
    x, *weights = mlp_inputs(cuda.draw(), (rows,), 2048, 8192, dtype=torch.bfloat16)
    expected = kz.fp8_gated_mlp(x, *weights)
    x[0, 7], x[1, 300], x[2] = torch.nan, torch.inf, 0
    out = kz.fp8_gated_mlp(x, *weights)
    assert out[0].isnan().all()
    assert_mlp_right(out[1:3], [x[1:3], *weights])
    assert_same_bits(out[3:], expected[3:])


@pytest.mark.gpu
@pytest.mark.parametrize("granularity", ["block", "row"])
@pytest.mark.parametrize(("k", "width"), [(4096, 14336), (576, 1536), (2880, 2880)])
@pytest.mark.parametrize("rows", [1, 16, 50, 128, 300, 1100])
def test_real_sizes(cuda, granularity, k, width, rows):
    inputs = mlp_inputs(cuda.draw(), (rows,), k, width, granularity, dtype=torch.bfloat16)
    assert_mlp_right(kz.fp8_gated_mlp(*inputs), inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 40, 2000])
def test_each_argument_may_still_be_on_its_way(cuda, rows):
    from .late_writer import copy_late

    inputs = mlp_inputs(cuda.draw(), (rows,), 2048, 8192)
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
        ("block", 1, "gated_persistent linear_persistent linear_sum"),
        ("block", 128, "quantize_blocks gated_persistent linear_persistent linear_sum"),
        ("block", 4096, "quantize_blocks gated_persistent linear_persistent"),
        ("row", 1, "quantize_blocks gated_persistent quantize_blocks linear_persistent linear_sum"),
        ("row", 1024, "quantize_blocks gated_persistent quantize_blocks linear_persistent"),
    ],
)
@pytest.mark.thorough("row")
def test_llamas_mlp_on_sm_90(granularity, rows, expected):
    dtype = torch.float32 if granularity == "block" else torch.bfloat16
    launches = offline_gpu.in_subprocess(90, llama_mlp, granularity, dtype, [rows])
    assert names(launches) == expected
    assert_sound(launches, 90)


@pytest.mark.parametrize("blocks", [False, True])
def test_the_sm_90_rule_gives_only_tiles_that_can_run(blocks):
    from kernelzoo.scaled_mm.hopper import tiles as own

    device = Device(0, 90, 132, offline_gpu.SHARED_BYTES[90])
    sizes = [16, 272, 1152, 4096, 18944]
    for k, width, rows, gated in product(
        sizes, sizes, [1, 9, 17, 40, 128, 129, 5000], ["", "silu"]
    ):
        gemm = Gemm(k, width, gated, 1, k, 0, k, 1, blocks=blocks)
        if tile := own.pick(device, gemm, rows, True, blocks and bool(gated)):
            steps = -(-k // 128)
            assert (tile.splits - 1) * -(-steps // tile.splits) < steps
            assert tile.splits == 1 or tile.count(gemm, rows) <= device.sm_count
            assert tile.stages >= 4 and tile.stages % tile.promote_every == 0
            assert not tile.quantizes or (blocks and tile.all_tokens)


def test_a_decoded_tokens_projections_on_sm_90():
    launches = offline_gpu.in_subprocess(90, llama_attention)
    assert names(launches) == "quantize_blocks linear_streamed linear_persistent linear_sum"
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
