"""The FP8 blocks' kernels: what they compile to, and how they behave on a GPU."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks.references.fp8 import FP8
from kernelzoo.fp8 import launch as bound
from kernelzoo.fp8 import tiles
from kernelzoo.fp8.hopper import tiles as hopper_tiles
from kernelzoo.runtime.device import Device, describe
from kernelzoo.runtime.plans import forget_plans
from kernelzoo_bench.case import Draw

from . import offline_gpu
from .fp8_blocks import REGIONS, TARGETS, arguments, assert_right, nans, op, tensors_of
from .promises import assert_same_bits, without_hopper

CPU = Draw(torch.device("cpu"))
BEYOND = [
    ("residual", 600, 528, 4112),
    ("gated", 3, 8208, 8448),
    ("gated", 2500, 1024, 2048),
    ("gated", 1930, 2064, 4080),
]
"""Between them: a kernel of its own for x, ragged tiles, folds, and persistent tiles."""


def _call_each(cases):
    for region, rows, k, width in cases:
        named = arguments(CPU, region, (rows,), 16, 16, torch.bfloat16)
        sizes = {"up_weight": (width, k), "down_weight": (k, width)}
        sizes |= {"up_bias": (width,), "down_inverse_scale": (width,)}
        for name, tensor in tensors_of(named).items():
            named[name] = tensor.new_empty(sizes.get(name, (*tensor.shape[:-1], k)))
        op(region)(**named)


@pytest.mark.parametrize("capability", [89, 90])
@pytest.mark.thorough("89")
def test_targets_take_two_launches_and_all_compile_to_fp8_gemms(capability):
    launches = offline_gpu.in_subprocess(capability, _call_each, TARGETS + BEYOND)
    steps = [launch.name.split("_")[1] for launch in launches]
    assert steps == ["up", "down"] * len(TARGETS) + ["input"] + ["up", "down"] * len(BEYOND)
    mma = "wgmma.mma_async" if capability == 90 else "mma.sync"
    for launch, step in zip(launches, steps, strict=True):
        mmas = [line for line in launch.ptx.splitlines() if mma in line]
        assert step == "input" or (mmas and all(".e4m3.e4m3" in line for line in mmas))
        assert (launch.spilled_bytes, launch.serialised) == (0, False), launch.name
        assert ("griddepcontrol.wait" in launch.ptx) == launch.pdl
        # A program that expected a cluster and had none would wait for ever.
        _, cluster, _ = launch.arguments[5]
        assert ("barrier.cluster" in launch.ptx) == (cluster > 1)
    if capability == 90:  # Triton would drop spare memory that it saw no use for.
        crowded_up = launches[2 * TARGETS.index(("residual", 51, 512, 2048))]
        assert crowded_up.arguments[5][2] > offline_gpu.SHARED_BYTES[90] // 2


def _call_without_fp8():
    with pytest.raises(RuntimeError, match="compute capability 8.9 or later; .* has 8.0"):
        _call_each(TARGETS[:1])


def test_a_gpu_without_fp8_says_so():
    assert offline_gpu.in_subprocess(80, _call_without_fp8) == []


@pytest.mark.parametrize("sm_count", [16, 78, 114, 132])
def test_resident_tiles_cover_k_and_fit(sm_count):
    device, pick = Device(0, 90, sm_count, 227 << 10), random.Random(0)
    resident = 0
    for _ in range(300):
        rows, k, width = (int(2 ** pick.uniform(0, 9)) * unit for unit in (1, 16, 16))
        sizes = tiles.GemmShape(rows, k, width), tiles.GemmShape(rows, width, k)
        for tile, size in zip(
            hopper_tiles.block(device, *sizes, pick.choice([1, 2])), sizes, strict=False
        ):
            if isinstance(tile, hopper_tiles.Resident):
                resident += 1
                assert tile.k * tile.cluster >= size.k
                assert tile.shared_bytes + 1024 * tile.spare_kib <= device.shared_bytes
                assert tile.tokens * tile.fold >= 8 * tile.warps * 16 // (tile.channels * tile.fold)
    assert resident > 100


def test_the_larger_cases_reach_persistent_tiles_alone_in_pairs_and_with_short_parts():
    device, chosen = Device(0, 90, 132, 227 << 10), set()
    for _, rows, k, width in BEYOND:
        sizes = tiles.GemmShape(rows, k, width), tiles.GemmShape(rows, width, k)
        chosen.update(hopper_tiles.block(device, *sizes, 1))
    persistent = [tile for tile in chosen if isinstance(tile, hopper_tiles.Persistent)]
    assert {tile.cluster for tile in persistent} == {1, 2}
    assert {tile.tokens % 32 for tile in persistent} >= {0, 8}


def _persistent_tiles(device, tokens, cluster):
    up, down = (hopper_tiles.fitted(device, tokens, cluster, up) for up in (True, False))
    return lambda *given: tiles.Tiles(up, down, given[-1] > 1)


def _call_in_persistent_tiles(tokens):
    device = Device(0, 90, 132, offline_gpu.SHARED_BYTES[90])
    with mock.patch.object(
        bound, "pick_tiles", _persistent_tiles(device, tokens, 1 + (tokens >= 128))
    ):
        _call_each([("gated", 1000, 2048, 2880)])


@pytest.mark.thorough
@pytest.mark.parametrize("tokens", hopper_tiles._PERSISTENT_TOKENS)
def test_persistent_tiles_fit_their_memory_and_registers(tokens):
    up, down = offline_gpu.in_subprocess(90, _call_in_persistent_tiles, tokens)
    for launch in up, down:
        assert f".m64n{tokens}k32." in launch.ptx
        assert (launch.spilled_bytes, launch.serialised) == (0, False), launch.name
        assert launch.arguments[5][2] <= offline_gpu.SHARED_BYTES[90]


@pytest.mark.parametrize("fold", [2, 4])
def test_folded_streams(backend, monkeypatch, fold):
    tile = tiles.Streamed(64 // fold, 16 // fold, fold, promote_every=2)
    monkeypatch.setattr(
        bound,
        "pick_tiles",
        lambda *_, **__: tiles.Tiles(tile, replace(tile, promote_every=0), False),
    )
    assert_right(arguments(backend.draw(), "residual", (9,), 1168, 48, out_width=16))


def _buffers(named):
    rows, device = len(named["x"]), named["x"].device
    width, k = named["up_weight"].shape
    buffers = {"out": torch.full_like(named["residual"], torch.nan)}
    buffers["hidden_scratch"] = nans(rows, width, dtype=FP8, device=device)
    if "gate" not in named:
        buffers["input_scratch"] = nans(rows, k, dtype=FP8, device=device)
    return buffers


def _case(cuda, region, rows, k, width, seed=0):
    return arguments(cuda.draw(seed), region, (rows,), k, width, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("case", TARGETS + BEYOND, ids=str)
class TestOnAGPU:
    def test_right_with_and_without_hopper_features(self, cuda, case, monkeypatch):
        assert_right(_case(cuda, *case))
        without_hopper(monkeypatch)
        forget_plans()
        assert_right(_case(cuda, *case))

    def test_given_buffers_it_neither_allocates_nor_waits(self, cuda, case):
        named = _case(cuda, *case)
        expected, buffers = op(case[0])(**named), _buffers(named)
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        torch.cuda.set_sync_debug_mode("error")
        try:
            op(case[0])(**named, **buffers)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
        assert_same_bits(buffers["out"], expected)

    def test_graphs_replayed_on_two_streams_at_once_give_the_same_bits(self, cuda, case):
        def chain(named, buffers):
            """Each call reads what the one before wrote, and reuses its scratch."""
            for _ in range(20):
                named = named | {"residual": op(case[0])(**named, **buffers)}
                torch.cuda.is_current_stream_capturing() or torch.cuda.synchronize()

        runs = []
        for seed in range(2):
            named = _case(cuda, *case, seed)
            chain(named, buffers := _buffers(named))
            expected = buffers["out"].clone()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                chain(named, buffers)
            runs.append((torch.cuda.Stream(), graph, buffers, expected, named))
        for _ in range(10):
            for stream, graph, buffers, *_ in runs:
                with torch.cuda.stream(stream):
                    buffers["out"].fill_(torch.nan)
                    graph.replay()
        torch.cuda.synchronize()
        for _, _, buffers, expected, _ in runs:
            assert_same_bits(buffers["out"], expected)

    def test_any_input_may_come_from_the_kernel_just_before(self, cuda, case):
        """That kernel lets the next one start at once, and writes only much later."""
        from .late_writer import copy_late

        named = _case(cuda, *case)
        expected = op(case[0])(**named)
        for name, tensor in tensors_of(named).items():
            stale = torch.zeros_like(tensor)
            copy_late(tensor, stale)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                stale.zero_()
                op(case[0])(**named | {name: stale})
                copy_late(tensor, stale)
                out = op(case[0])(**named | {name: stale})
            graph.replay()
            assert_same_bits(out, expected)

    def test_public_triton_route_gives_the_same_bits(self, cuda, case, monkeypatch):
        named, results = _case(cuda, *case), []
        for route in ("public", "direct"):
            monkeypatch.setenv("KERNELZOO_LAUNCHER", route)
            forget_plans()
            results.append([op(case[0])(**named) for _ in range(2)])
        assert_same_bits(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", [True, False])
@pytest.mark.parametrize("rows", [4, 8, 71])
@pytest.mark.parametrize("k", [16, 64, 128, 272])
def test_padding_of_x_is_quantised_to_zeros(cuda, monkeypatch, hopper, rows, k):
    if not hopper:
        monkeypatch.setattr("kernelzoo.runtime.architectures._FOLDERS", {})
    assert_right(_case(cuda, "residual", rows, k, 448))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(120))
def test_any_sizes_on_a_gpu(cuda, seed):
    pick = random.Random(seed)
    rows = int(2 ** pick.uniform(0, 9))
    k, width, out_width = (16 * int(2 ** pick.uniform(low, 9)) for low in (1, 4, 2))
    dtype = pick.choice(cuda.dtypes)
    named = arguments(cuda.draw(seed), REGIONS[seed % 2], (rows,), k, width, dtype, out_width)
    assert_right(named)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2 * len(hopper_tiles._PERSISTENT_TOKENS)))
def test_any_sizes_in_persistent_tiles(cuda, monkeypatch, seed):
    if (device := describe(torch.device("cuda", 0))).capability != 90:
        pytest.skip("needs sm_90")
    pick, tokens = random.Random(seed), hopper_tiles._PERSISTENT_TOKENS[seed // 2]
    monkeypatch.setattr(bound, "pick_tiles", _persistent_tiles(device, tokens, pick.choice([1, 2])))
    rows = int(2 ** pick.uniform(6, 12))
    k, width, out_width = (16 * int(2 ** pick.uniform(low, 8.3)) for low in (4, 5, 2))
    dtype = cuda.dtypes[seed % 3]
    named = arguments(cuda.draw(seed), REGIONS[seed % 2], (rows,), k, width, dtype, out_width)
    assert_right(named)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [64, 1040])
@pytest.mark.parametrize("region", REGIONS)
def test_over_two_billion_hidden_values(whole_card, region, k):
    named = _case(whole_card, region, 8, k, 4096)
    repeats = 2**31 // (8 * 4096) + 1
    tiled = {name: named[name].repeat(repeats, 1) for name in {"x", "gate", "residual"} & {*named}}
    out, expected = op(region)(**named | tiled), assert_right(named).float()
    assert_same_bits(out[-8:], out[:8])
    assert (out[-8:] - expected).norm() <= 0.01 * expected.norm()


@pytest.mark.gpu
def test_runs_on_the_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        for _ in range(2):
            assert_right(arguments(Draw(torch.device("cuda:1")), "gated", (8,), 1024, 4096))
