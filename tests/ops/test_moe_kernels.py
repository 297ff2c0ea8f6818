"""Which kernels the mixture of experts picks, how they compile, and what only a GPU can run."""

import itertools
import math
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

import kernelzoo as kz
from benchmarks.references import moe as reference
from kernelzoo.moe import launch as bound
from kernelzoo.moe import tiles
from kernelzoo.moe.formats import Tokens
from kernelzoo.moe.formulas import TILE_COUNT, locate
from kernelzoo.moe.hopper import launch as hopper_launch
from kernelzoo.moe.hopper import tiles as hopper_tiles
from kernelzoo.moe.hopper.tiles import Persistent
from kernelzoo.moe.specs import Gemm, Streamed
from kernelzoo.runtime.device import Device, describe
from kernelzoo.runtime.plans import forget_plans
from kernelzoo_bench.case import Draw

from . import offline_gpu
from .moe_layers import (
    QUANTIZATIONS,
    assert_right,
    assert_trains_right,
    gpt_oss,
    gradients,
    layer,
    poison_free_memory,
    transposed,
    with_biases,
)
from .promises import assert_same_bits, laid_out, without_hopper

BF16 = torch.bfloat16
# Rows of an expert, round the ends of a tile, of a band, and of their spare rows.
COUNTS = [0, 1, 32, 33, 128, 129, 160, 161, 288, 289, 2049, 2080, 2081]
BATCHED = kz.moe.ModularKernel(kz.moe.LocalBatched(700), kz.moe.BatchedTritonExperts())


def launch(cases):
    for tokens, quantization in cases:
        kz.fused_moe(
            **layer(Draw(torch.device("cpu")), tokens, 2, 8, 1024, 512, quantization, BF16)
        )


def shared_offsets(ptx, instruction):
    """Where in shared memory such instructions point, leaving out what depends on the thread."""
    offsets = {"global_smem": 0}
    for target, operands in re.findall(r"(?:mov\.b32|add\.s32)\s+(%r\d+), (.*);", ptx):
        terms = operands.split(", ")
        if any(term in offsets for term in terms):
            offsets[target] = sum(int(t) if t.isdigit() else offsets.get(t, 0) for t in terms)
    uses = re.findall(rf"(?:{instruction})[^\[\n]*\[\s*([%\w]+)(?:\s*\+\s*(\d+))?", ptx)
    return {offsets[base] + int(step or 0) for base, step in uses if base in offsets}


@pytest.mark.parametrize(
    ("capability", "cases", "persistent"),
    [
        pytest.param(80, [(1, "none"), (2000, "none")], False, marks=pytest.mark.thorough),
        pytest.param(89, [(1, "tensor"), (2000, "block")], False, marks=pytest.mark.thorough),
        (90, [(1, "none"), (16, "block"), (100, "token")], False),
        (90, [(5000, "none")], True),
        pytest.param(90, [(2000, "token"), (2000, "block")], True, marks=pytest.mark.thorough),
    ],
)
def test_all_compile_well(capability, cases, persistent):
    launches = offline_gpu.in_subprocess(capability, launch, cases)
    gemms = [launch for launch in launches if launch.name.startswith(("moe_up", "moe_down"))]
    assert [gemm.name.endswith("persistent") for gemm in gemms] == [persistent] * len(cases) * 2
    for gemm in gemms:
        assert ("wgmma" if capability == 90 else "mma.sync") in gemm.ptx
        assert "cp.async.cg" in gemm.ptx
        if persistent:
            barriers = shared_offsets(gemm.ptx, r"mbarrier\.init")
            assert len(barriers) >= 10
            assert not barriers & shared_offsets(gemm.ptx, r"st\.shared|stmatrix")
    for each in launches:
        assert (each.spilled_bytes, each.serialised) == (0, False), each.name
        assert ("griddepcontrol.wait" in each.ptx) == each.pdl == (capability == 90)


def train(tokens, kind):
    arguments = layer(Draw(torch.device("cpu")), tokens, 2, 8, 1024, 768, dtype=BF16)
    gradients(kz.fused_moe, KINDS[kind](arguments))


@pytest.mark.parametrize(
    ("capability", "kind"),
    [
        pytest.param(80, "gpt-oss", marks=pytest.mark.thorough),
        (90, "plain"),
        pytest.param(90, "gpt-oss", marks=pytest.mark.thorough),
    ],
)
def test_training_compiles_well(capability, kind):
    launches = offline_gpu.in_subprocess(capability, train, 5000, kind)
    gemms = [launch for launch in launches if "mma" in launch.ptx]
    names = ["up", "down", "hidden_gradient", "down", "weight_gradient", "weight_gradient"]
    suffix = "_persistent" * (capability == 90)
    assert [gemm.name for gemm in gemms] == [f"moe_{name}{suffix}" for name in names]
    assert all("cp.async.cg" in gemm.ptx for gemm in gemms)
    for each in launches:
        # docs/kernels.md lists the few words that the longest epilogues spill.
        long = "hidden_gradient" in each.name or (suffix and kind == "gpt-oss")
        assert each.spilled_bytes <= (256 if long else 0), each.name
        assert not each.serialised, each.name
        assert ("griddepcontrol.wait" in each.ptx) == each.pdl == (capability == 90)


def refuse_fp8():
    with pytest.raises(RuntimeError, match="FP8 experts need compute capability 8.9"):
        launch([(1, "token")])


def test_a_gpu_without_fp8_says_so():
    assert offline_gpu.in_subprocess(80, refuse_fp8) == []


@pytest.mark.parametrize("capability", [80, 90])
def test_every_tile_fits(capability):
    device = Device(0, capability, 132, offline_gpu.SHARED_BYTES[capability])
    sizes = itertools.product((1, 3, 9, 40, 200, 5000), (1, 8, 256), (1, 2, 4), (8, 768, 14336))
    for rows, experts, item_bytes, width in sizes:
        up = Gemm(4096, width, "silu", experts, 0, 0, 0, 1)
        down = Gemm(width, 4096, "", experts, 0, 0, 0, 1)
        load = tiles.Load(rows, experts, item_bytes)
        pair = tiles.projections(device, load, up, down)
        if capability == 90 and item_bytes < 4:
            pair = hopper_tiles.projections(device, load, up, down) or pair
        assert pair[0].rows == pair[1].rows >= tiles.SELF_ROUTED_SLOTS
        for tile in pair:
            step_bytes = tile.block_k * item_bytes if isinstance(tile, Streamed) else 128
            assert tile.stages >= 2
            stage_rows = tile.rows + tile.spare + tile.weight_rows
            assert tile.stages * stage_rows * step_bytes < device.shared_bytes


@pytest.mark.parametrize(
    ("tokens", "experts", "width", "alone"),
    [(4, 8, 14336, True), (5, 8, 14336, False), (8, 8, 256, True), (9, 128, 256, False)],
)
def test_only_few_slots_are_self_routed(tokens, experts, width, alone):
    device = Device(0, 90, 132, offline_gpu.SHARED_BYTES[90])
    up, slots = Gemm(4096, width, "silu", experts, 0, 0, 0, 1), 2 * tokens
    load = tiles.Load(-(-slots // experts), min(slots, experts), 2)
    tile = tiles.projections(device, load, up, up)[0]
    assert tiles.self_routed(load, slots, tile, up) == alone


def ids_with(counts, device):
    """Top-1 choices, in no order, that give each expert its count."""
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))
    return ids[order, None].to(device)


@triton.jit
def _list_work(table_ptr, out_ptr, TILE: tl.constexpr):
    work = locate(table_ptr, tl.program_id(0), tl.load(table_ptr + TILE_COUNT), 2, TILE)
    for i in tl.static_range(4):
        tl.store(out_ptr + 4 * tl.program_id(0) + i, work[i])


@pytest.mark.parametrize("spare", [0, 32])
def test_the_fewest_tiles_cover_each_row_once(backend, spare):
    if (device := describe(backend.device)) is None:
        pytest.skip("the portable path has no tiles")
    ids, tile = ids_with(COUNTS, backend.device), Persistent(False, spare=spare)
    tokens = Tokens(ids, None, None, ids, None, BF16)
    router = bound.router(device, tokens, len(COUNTS), tile, alone=False)
    work = ids.new_empty((2 * router.most_tiles, 4))
    _list_work[(len(work),)](router.run(tokens).table, work, tile)
    for expert, column in itertools.product(range(len(COUNTS)), range(2)):
        start, count = sum(COUNTS[:expert]), COUNTS[expert]
        own = [(a, n) for e, a, n, c in work.tolist() if (e, c) == (expert, column) and n > 0]
        assert [row for a, n in own for row in range(a, a + n)] == [*range(start, start + count)]
        assert all(n <= 128 + spare for _, n in own)
        assert len(own) == max(count > 0, math.ceil((count - spare) / 128))


@pytest.fixture
def persistent(cuda, monkeypatch):
    """Take the Gluon kernels wherever they can run, however small the layer."""
    if describe(cuda.device).capability != 90:
        pytest.skip("needs sm_90")
    taken = []

    def pick(device, load, gemms, x, weights, dtype):
        taken.append(possible := hopper_launch._can_take(gemms, x, weights, dtype))
        up, down = gemms
        if not possible:
            return tiles.projections(device, load, up, down)
        deep = load.item_bytes == 1 and up.k > 512
        spare = 32 * (load.item_bytes == 2)
        first = Persistent(not deep, staggered=deep, skipping=up.k < 64 or deep, spare=spare)
        return replace(first, paired=first.paired and not up.transposed), Persistent(
            deep, spare=spare
        )

    monkeypatch.setattr("kernelzoo.moe.projections.pick_tiles", pick)
    stock = hopper_tiles.weight_gradient
    monkeypatch.setattr(
        hopper_tiles, "weight_gradient", lambda device, *r: stock(replace(device, sm_count=0), *r)
    )
    return taken


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["none", *QUANTIZATIONS])
@pytest.mark.parametrize(
    ("hidden", "width", "dtype"),
    [(48, 128, torch.float16), (1168, 400, BF16)],
    ids=["short", "odd"],
)
def test_persistent_kernels_are_right(cuda, persistent, quantization, hidden, width, dtype):
    width -= width % 128 * (quantization == "block")
    for tokens in (1, 130, 2500):  # The last has several bands, and several tiles for a program.
        arguments = layer(cuda.draw(), tokens, 3, 7, hidden, width, quantization, dtype, "skewed")
        arguments["topk_ids"][1::5, 1] = -1
        arguments["hidden_states"] = laid_out(arguments["hidden_states"], "column slice")
        poison_free_memory(cuda.device)
        out = kz.fused_moe(**arguments)
        assert_right(out, arguments)
        for _ in range(5):
            assert_same_bits(kz.fused_moe(**arguments), out)
    nobody = torch.full_like(arguments["topk_ids"], -1)
    assert not kz.fused_moe(**arguments | {"topk_ids": nobody}).any()
    if quantization != "tensor":
        assert_same_bits(kz.fused_moe(**arguments, chunk_size=1001), out)
        assert_same_bits(BATCHED(**arguments), out)
    assert all(persistent)


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden", "width"), [(48, 128), (128, 64), (192, 256), (1168, 400)])
def test_a_row_has_the_same_bits_among_the_spare_ones(cuda, persistent, hidden, width):
    """Loops of a few steps are unrolled, and so each of those depths compiles differently."""
    arguments = layer(cuda.draw(), sum(COUNTS), 1, len(COUNTS), hidden, width, dtype=BF16)
    arguments["topk_ids"] = ids_with(COUNTS, cuda.device)
    poison_free_memory(cuda.device)
    out = kz.fused_moe(**arguments)
    assert_right(out, arguments)
    assert_same_bits(kz.fused_moe(**arguments, chunk_size=128), out)  # No chunk has spare rows.
    assert_same_bits(BATCHED(**arguments), out)


KINDS = {"plain": dict, "biased": with_biases, "transposed": transposed, "gpt-oss": gpt_oss}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("hidden", "width", "dtype"),
    [(64, 64, torch.float16), (192, 256, BF16), (1216, 448, BF16)],
    ids=["short", "even", "odd"],
)
def test_persistent_kernels_train(cuda, persistent, kind, hidden, width, dtype):
    arguments = KINDS[kind](
        layer(cuda.draw(), sum(COUNTS), 1, len(COUNTS), hidden, width, dtype=dtype)
    )
    arguments["topk_weights"] = cuda.draw(1).normal(sum(COUNTS), 1)
    arguments["topk_ids"] = ids_with(COUNTS, cuda.device)
    arguments["hidden_states"] = laid_out(arguments["hidden_states"], "column slice")
    found = assert_trains_right(arguments)
    assert not found["w1"][0].any()
    assert_same_bits(kz.fused_moe(**arguments), found["out"])
    for _ in range(5):
        assert_same_bits(gradients(kz.fused_moe, arguments), found)
    arguments["topk_ids"][::3] = -1
    assert_trains_right(arguments)
    assert all(persistent)


@pytest.mark.gpu
def test_persistent_kernels_train_many_experts_of_ragged_sizes(cuda, persistent):
    """Each CTA takes many tiles, and no size is a multiple of a box."""
    arguments = layer(cuda.draw(), 1500, 4, 150, 336, 416, dtype=BF16, routing="skewed")
    assert_trains_right(arguments)
    arguments["hidden_states"][3, 5] = math.nan
    found, struck = gradients(kz.fused_moe, arguments), sorted(arguments["topk_ids"][3].tolist())
    for name in ("w1", "w2"):
        assert found[name].flatten(1).isnan().any(1).nonzero().flatten().tolist() == struck


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["token", "block"])
def test_persistent_fp8_kernels_take_biases(cuda, persistent, quantization):
    arguments = with_biases(layer(cuda.draw(), 300, 2, 4, 256, 256, quantization, BF16))
    assert_right(kz.fused_moe(**arguments, limit=1.0), arguments | {"limit": 1.0})
    assert all(persistent)


_RIVAL = """if True:
    import torch
    a = torch.randn(4096, 4096, device="cuda")
    print(flush=True)
    while True:
        (a @ a).sum().item()
"""


@pytest.mark.gpu
def test_the_bits_hold_while_another_process_takes_turns_at_the_gpu(cuda, persistent):
    arguments = layer(cuda.draw(), 4096, 2, 8, 4096, 4096, dtype=BF16)
    expected = gradients(kz.fused_moe, arguments)
    with subprocess.Popen([sys.executable, "-c", _RIVAL], stdout=subprocess.PIPE) as rival:
        try:
            assert rival.stdout.readline()
            for _ in range(20):
                for out in [kz.fused_moe(**arguments) for _ in range(10)]:
                    assert_same_bits(out, expected["out"])
                assert_same_bits(gradients(kz.fused_moe, arguments), expected)
        finally:
            rival.kill()


@pytest.mark.gpu
def test_unaligned_weights_leave_the_persistent_kernels(cuda, persistent):
    for layout in ("dense", "unaligned", "dense"):
        arguments = layer(cuda.draw(), 200, hidden=64, width=64)
        assert_right(
            kz.fused_moe(**arguments | {"w2": laid_out(arguments["w2"], layout)}), arguments
        )
    assert persistent == [True, False]


@pytest.mark.gpu
def test_any_tensor_may_lose_its_alignment_between_training_calls(cuda, persistent):
    arguments = with_biases(layer(cuda.draw(), 200, hidden=64, width=64))
    assert_trains_right(arguments)
    for name in ("w2", "hidden_states", "w1_bias", "w2_bias"):
        moved = arguments | {name: laid_out(arguments[name], "unaligned")}
        assert_trains_right(arguments, found=gradients(kz.fused_moe, moved))


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["none", "tensor", "block"])
@pytest.mark.parametrize("tokens", [2, 12, 100, 1500])
def test_the_rules_own_tiles_in_a_graph_after_a_late_writer(cuda, tokens, quantization):
    from .late_writer import copy_late

    stale, fresh = (
        layer(cuda.draw(seed), tokens, 2, 8, 1024, 512, quantization, BF16) for seed in (0, 1)
    )
    fresh["topk_ids"] = fresh["topk_ids"].flip(0).roll(1, 1).add(1).remainder(8)
    expected = kz.fused_moe(**fresh)
    assert_right(expected, fresh)
    for name in ("hidden_states", "w1", "w2", "topk_weights", "topk_ids"):
        target = stale[name].clone()
        copy_late(fresh[name], target)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            target.copy_(stale[name])
            copy_late(fresh[name], target)
            out = kz.fused_moe(**fresh | {name: target})
        for _ in range(2):
            out.fill_(torch.nan)
            graph.replay()
            assert_same_bits(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["none", "token", "block"])
def test_large_layers_without_hopper_features(cuda, monkeypatch, quantization):
    without_hopper(monkeypatch)
    forget_plans()
    arguments = layer(cuda.draw(), 2000, 2, 8, 1024, 512, quantization, BF16)
    assert_right(kz.fused_moe(**arguments), arguments)


@pytest.mark.gpu
def test_long_fp8_sums_keep_their_precision(cuda, persistent):
    """All terms are positive, so a sum that stayed in the tensor cores would fall short."""
    arguments = layer(cuda.draw(), 40, 1, 1, 256, 14336, "static", torch.float16)
    for name in ("w1", "w2"):
        arguments[name] = arguments[name].float().abs().to(torch.float8_e4m3fn)
    arguments["hidden_states"] = arguments["hidden_states"].abs() / 4
    ratio = kz.fused_moe(**arguments).float() / reference.fused_moe(**arguments).float()
    assert (ratio - 1).abs().max() < 4e-3
