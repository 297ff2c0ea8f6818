import math
import random

import pytest
import torch

import kernelzoo as kz
from benchmarks.references import fp8 as reference
from benchmarks.references.fp8 import FP8
from kernelzoo.fp8.quantize_launch import Rows
from kernelzoo.moe.launch import quantizer
from kernelzoo.runtime.device import describe

from . import offline_gpu
from .promises import LAYOUTS, assert_same_bits, laid_out

GRANULARITIES = ["tensor", "row", (1, 128), (128, 128), (5, 24)]
each_granularity = pytest.mark.parametrize("granularity", GRANULARITIES, ids=str)


def assert_equal(got, expected):
    assert got[0].dtype == FP8 and got[0].is_contiguous()
    assert_same_bits((got[0].float(), got[1]), (expected[0].float(), expected[1]))


def assert_right(x, granularity):
    result = kz.quantize_fp8(x, granularity=granularity)
    assert_equal(result, reference.quantize_fp8(x.detach(), granularity=granularity))
    return result


@each_granularity
def test_equals_the_definition(backend, dtype, granularity):
    draw = backend.draw()
    x = draw.normal(2, 131, 140, dtype=dtype) * draw.normal(131, 1, dtype=dtype, std=2).exp()
    assert_right(x, granularity)


@pytest.mark.parametrize(
    ("shape", "granularity", "scale_shape"),
    [
        ((), "tensor", ()),
        ((7,), "row", (1,)),
        ((3, 20001), "row", (3, 1)),
        ((5, 20001), "tensor", ()),
        ((300, 200), [256, 256], (2, 1)),
        ((70, 3), (1000, 1), (1, 3)),
    ],
)
def test_shapes(backend, shape, granularity, scale_shape):
    _, scale = assert_right(backend.draw().normal(*shape, dtype=torch.float16), granularity)
    assert (scale.shape, scale.dtype) == (scale_shape, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_any_blocks_on_a_gpu(cuda, seed):
    pick = random.Random(seed)
    rows, columns, height, width = (int(2 ** pick.uniform(0, most)) for most in (11, 11, 5, 6))
    unit, draw = pick.choice([1, 4, 16]), cuda.draw(seed)
    x = draw.normal(rows, unit * columns, dtype=pick.choice(cuda.dtypes))
    assert_right(x, (height, unit * width))


def test_every_rounding_boundary(backend):
    codes = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (codes[1:] + codes[:-1]) / 2
    x = torch.cat([codes, ties, ties.nextafter(codes[1:]), ties.nextafter(codes[:-1])])
    x = torch.cat([x, -x]).to(backend.device)
    values, scale = kz.quantize_fp8(x)
    assert scale == 1
    assert_same_bits(values.view(torch.uint8), x.to(FP8).view(torch.uint8))


def test_rounding_boundaries_under_any_scale(backend):
    rows, draw = 20_000 if backend.name == "cuda" else 40, backend.draw()
    codes = torch.arange(127, dtype=torch.uint8, device=backend.device).view(FP8).float()
    sizes = torch.linspace(-126, 118, rows, device=backend.device).exp2()[:, None]
    largest = 448 * sizes * draw.normal(rows, 1, dtype=torch.float32, mean=1, std=0.1)
    ties = reference.quantize_fp8(largest, granularity="row")[1] * ((codes[1:] + codes[:-1]) / 2)
    x = torch.cat(
        [largest, 0 * largest, ties, ties.nextafter(largest), ties.nextafter(0 * ties)], 1
    )
    x = torch.cat([x, -x], 1)
    got, expected = (
        op(x, granularity="row")[0] for op in (kz.quantize_fp8, reference.quantize_fp8)
    )
    assert_same_bits(got.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("granularity", ["tensor", "row", (1, 4)], ids=str)
@pytest.mark.parametrize(
    ("row", "values", "scale"),
    [
        ([0, 0, 0, 0], [0, 0, 0, 0], 1),
        ([math.nan, 0, -896, 2], [math.nan, 0, -448, 1], 2),
        ([math.inf, -math.inf, 448, 1], [448, -448, 448, 1], 1),
        ([math.nan, math.inf, 0, 0], [math.nan, 448, 0, 0], 1),
        ([2.0**-124, 0, 0, 0], [4, 0, 0, 0], 2.0**-126),
        ([1.75 * 2.0**127, 0, 0, 1], [448, 0, 0, 0], 2.0**119),
    ],
)
def test_zeros_nans_and_extremes(backend, granularity, row, values, scale):
    row, values = (torch.tensor([v], device=backend.device).float() for v in (row, values))
    got = kz.quantize_fp8(row, granularity=granularity)
    assert_same_bits(got[0].float(), values)
    assert got[1].item() == scale


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_and_no_gradient(backend, layout):
    x = laid_out(backend.draw().normal(3, 5, 48, dtype=torch.float16, grad=True), layout)
    for granularity in ("tensor", "row", (2, 16)):
        assert not any(result.requires_grad for result in assert_right(x, granularity))


@pytest.mark.parametrize(
    ("granularity", "scale_shape"), [("tensor", ()), ("row", (3, 1)), ((2, 2), (2, 0))]
)
def test_empty(backend, granularity, scale_shape):
    values, scale = kz.quantize_fp8(
        torch.ones(3, 0, device=backend.device), granularity=granularity
    )
    assert (values.shape, values.dtype) == ((3, 0), FP8)
    assert_same_bits(scale, torch.ones(scale_shape, device=backend.device))


@pytest.mark.parametrize("scaling", ["tensor", "static", "token", "group"])
@pytest.mark.parametrize(("capacity", "width"), [(5, 300), (40, 520)], ids=["one pass", "two"])
def test_the_experts_quantiser_takes_strided_rows_and_skips_unused_ones(
    backend, scaling, capacity, width
):
    if not (device := describe(backend.device)):
        pytest.skip("the portable path gathers the rows in use")
    x = laid_out(backend.draw().normal(3 * capacity, width, dtype=torch.float16), "column slice")
    counts = torch.tensor([capacity, 0, 2], dtype=torch.int32, device=x.device)
    used = (torch.arange(capacity, device=x.device) < counts[:, None]).flatten()
    x[~used] = 60000
    granularity = {"token": "row", "group": (1, 128)}.get(scaling, "tensor")
    expected = reference.quantize_fp8(x[used], granularity=granularity)
    quantize = quantizer(device, Rows(x.device, tuple(x.shape), x.stride(0), capacity), scaling)
    values, scale = quantize(x, expected[1].clone() if scaling == "static" else None, counts)
    values = values.view(torch.uint8)[used].view(FP8)
    assert_equal((values, scale[used] if scale.dim() else scale), expected)


def test_bad_arguments_are_named(backend):
    x = torch.ones(4, 4, device=backend.device)
    for granularity in ("block", None, 128, (128,), (0, 1), (1, 2.0), (True, 1), (1, 1, 1)):
        with pytest.raises(ValueError, match=r"granularity is .*; expected 'tensor', 'row' or"):
            kz.quantize_fp8(x, granularity=granularity)
    for bad, granularity in [([1.0], "row"), (x.to(FP8), "row"), (x[0, 0], "row"), (x[0], (1, 1))]:
        with pytest.raises((ValueError, TypeError), match=r"x (is|has) .*; expected "):
            kz.quantize_fp8(bad, granularity=granularity)


def test_opcheck(backend):
    x = backend.draw().normal(6, 40, dtype=torch.float32)
    results = torch.library.opcheck(torch.ops.kernelzoo.quantize_fp8.default, (x, "block", [4, 16]))
    assert set(results.values()) == {"SUCCESS"}


def test_compiles_whole_and_equals_eager(backend):
    def each(x):
        return [kz.quantize_fp8(x, granularity=g) for g in ("tensor", "row", (2, 16))]

    torch.compiler.reset()
    compiled = torch.compile(each, fullgraph=True, dynamic=True)
    for rows in (4, 7):
        x = backend.draw().normal(rows, 40, dtype=torch.float16, grad=True)
        for got, expected in zip(compiled(x), each(x), strict=True):
            assert_equal(got, expected)


def _quantize_everything():
    for granularity in GRANULARITIES:
        kz.quantize_fp8(torch.empty(256, 4096, dtype=torch.bfloat16), granularity=granularity)


@pytest.mark.parametrize("capability", [80, 90])
def test_compiles_for_the_gpu(capability):
    launches = offline_gpu.in_subprocess(capability, _quantize_everything)
    assert len(launches) == len(GRANULARITIES) + 1
    for launch in launches:
        assert launch.spilled_bytes == 0, launch.name
        assert ("griddepcontrol.wait" in launch.ptx) == launch.pdl


@pytest.mark.gpu
@each_granularity
def test_graph_replay_with_and_without_the_conversion_instruction(cuda, granularity, monkeypatch):
    for rows, native in [(1000, True), (1001, False)]:
        monkeypatch.setattr("kernelzoo.runtime.device.Device.fp8", native)
        x, fresh = cuda.draw().normal(2, rows, 4100, dtype=torch.bfloat16)
        assert_right(x, granularity)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = kz.quantize_fp8(x, granularity=granularity)
        x.copy_(fresh)
        graph.replay()
        assert_equal(result, reference.quantize_fp8(fresh, granularity=granularity))


@pytest.mark.gpu
@pytest.mark.parametrize("granularity", GRANULARITIES[:4], ids=str)
def test_over_two_billion_elements(whole_card, granularity):
    last = whole_card.draw().normal(128, 4096, dtype=torch.bfloat16)
    x = last.new_zeros(2**31 // 4096 + 128, 4096)
    x[-128:] = last
    values, scale = kz.quantize_fp8(x, granularity=granularity)
    expected = reference.quantize_fp8(last, granularity=granularity)
    assert_equal((values[-128:], scale[-len(expected[1]) :] if scale.dim() else scale), expected)
