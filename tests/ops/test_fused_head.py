"""`linear_cross_entropy` with the softmax in its GEMM. Without a GPU, torch stands in for Gluon."""

import math
from types import SimpleNamespace

import pytest
import torch
import triton.language as tl

import kernelzoo as kz
from benchmarks.references import loss as reference
from kernelzoo.loss import fused_head, fused_kernels, head, tiles
from kernelzoo.runtime.plans import forget_plans
from kernelzoo_bench.case import Draw
from kernelzoo_bench.measure.accuracy import Oracle

from . import offline_gpu
from .losses import gradients
from .promises import LAYOUTS, assert_same_bits, laid_out
from .test_linear_cross_entropy import assert_right, case

COLUMNS = 32


def powers_in_torch(device, x, weight, stride, again):
    def run(x, weight, powers, labels, stats, summaries):
        if again and not stats[0, fused_kernels.AGAIN.value]:
            return
        logits = (x.float() @ weight.float().T).to(x.dtype).float()
        is_label = torch.arange(len(weight)) == labels[:, None]
        stats[:, fused_kernels.PICKED.value] = (logits * is_label).sum(1)
        found = (logits - stats[:, fused_kernels.SHIFT.value, None]).exp().masked_fill(is_label, 0)
        for tile in range(summaries.shape[1]):
            own = slice(tile * COLUMNS, (tile + 1) * COLUMNS)
            summaries[:, tile] = torch.stack((found[:, own].sum(1), logits[:, own].amax(1)), 1)
        if powers is not None:
            powers.zero_()[:, : len(weight)] = found

    return run


@pytest.fixture
def draw_case(monkeypatch):
    """Return a function that makes a batch of several chunks, which no other route may take."""
    monkeypatch.delattr(head, "plan")
    device, dtype, sizes = "cuda", torch.bfloat16, (2049, 264, 1031)
    monkeypatch.setattr(tiles, "_SMALL_CHUNK_BYTES", 0)
    if not torch.cuda.is_available():
        # The interpreter rounds to bf16 wrongly, so this runs in fp16, with as little reach.
        device, dtype, sizes = "cpu", torch.float16, (11, 8, 77)
        gemms = SimpleNamespace(
            COLUMNS=COLUMNS, powers=powers_in_torch, weight_gradient=lambda *a, add: None
        )
        monkeypatch.setattr(fused_head, "specialized", lambda *arguments: gemms)
        monkeypatch.setattr(fused_kernels, "_REACH", tl.constexpr(2.0))
        small = {"_LEAST_CHUNK_ROWS": 4, "_CHUNK_UNIT": 2, "_LEAST_FUSED_ROWS": 1}
        small |= {
            "_LEAST_SPLIT_CLASSES": 8,
            "SHORT_ROWS": 0,
            "FUSED_DTYPE": dtype,
            "_FREQUENT_LABELS": 7,
        }
        for name, value in small.items():
            monkeypatch.setattr(tiles, name, value)
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only sm_90 has this route")
    forget_plans()
    yield lambda: case(Draw(torch.device(device)), dtype, sizes[:1], *sizes[1:])
    forget_plans()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_each_reduction_with_and_without_gradients(draw_case, reduction):
    inputs = draw_case()
    for frozen in (None, *inputs[:2]):
        assert_right([t.detach() if t is frozen else t for t in inputs], reduction=reduction)
    loss = kz.linear_cross_entropy(*inputs, reduction=reduction)
    with torch.no_grad():
        assert_same_bits(kz.linear_cross_entropy(*inputs, reduction=reduction), loss.detach())


@pytest.mark.parametrize("scale", [30, 1000])
def test_a_label_far_below_the_largest_logit(draw_case, scale):
    """Its power would overflow. Only the last chunk has such rows."""
    x, weight, target = draw_case()
    x.detach()[-2:] *= scale
    assert_right([x, weight, target], reduction="sum")


def test_logits_that_are_all_far_from_zero(draw_case):
    x, weight, target = draw_case()
    x.detach()[:, 0], weight.detach()[:, 0] = -10, 12
    assert_right([x, weight, target], reduction="sum")


def test_a_confident_prediction_keeps_its_small_loss(draw_case):
    x, weight, target = draw_case()
    chosen = weight.detach()[target.clamp(min=0)]
    x.detach().copy_(12 * chosen / chosen.square().sum(1, keepdim=True))
    assert_right([x, weight, target], reduction="none")


def test_ignored_and_unknown_labels(draw_case):
    x, weight, target = draw_case()
    loss, *found = gradients(kz.linear_cross_entropy)(x, weight, torch.full_like(target, -100))
    assert math.isnan(loss) and not any(gradient.any() for gradient in found)
    assert_right([x, weight, target.clamp(min=0)], ignore_index=0, reduction="sum")
    for label in (len(weight), -1, 2**32 + 1):
        target[1] = label
        losses = kz.linear_cross_entropy(x, weight, target, reduction="none")
        assert losses.isnan().nonzero().flatten().tolist() == [1]


def test_nan_stays_in_its_token(draw_case):
    x, weight, target = draw_case()
    x.detach()[7, 3] = math.nan
    for result in gradients(kz.linear_cross_entropy, reduction="none")(x, weight, target)[:2]:
        assert result.reshape(len(x), -1).isnan().any(1).nonzero().flatten().tolist() == [7]


def test_any_layout_of_x_and_the_labels_gives_the_same_bits(draw_case):
    x, weight, target = draw_case()
    run = gradients(kz.linear_cross_entropy)
    expected = run(x, weight, target)
    shifted = torch.cat((target[:1], target)).int()[1:]
    for layout in LAYOUTS:
        own = laid_out(x[None].detach().requires_grad_(), layout)
        if own.equal(x[None]):
            loss, grad_x, grad_weight = run(own, weight, shifted[None])
            assert_same_bits((loss, grad_x[0], grad_weight), expected)


@pytest.mark.gpu
def test_a_graph_follows_its_inputs_into_and_out_of_the_second_pass(draw_case):
    run = gradients(kz.linear_cross_entropy)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        x, weight, target = draw_case()
        run(x, weight, target)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            results = run(x, weight, target)
        for scale in (1, 64, 1 / 64):
            x.detach().mul_(scale)
            expected = run(x, weight, target)
            for _ in range(20):
                graph.replay()
                assert_same_bits(results, expected)


@pytest.mark.gpu
def test_over_two_billion_powers(whole_card, monkeypatch):
    monkeypatch.setattr(tiles, "_LEAST_CHUNK_ROWS", 1 << 14)
    x, weight, target = case(whole_card.draw(), torch.bfloat16, (8,), 64, 2**17 + 64)
    oracle = Oracle(gradients(reference.linear_cross_entropy), [x, weight, target])
    run = gradients(kz.linear_cross_entropy)
    loss, grad_x, grad_weight = run(x.repeat(4096, 1), weight, target.repeat(4096))
    oracle.judge((loss, grad_x[-8:] * 4096, grad_weight))


@pytest.mark.parametrize("sizes", [(264, 1031), (1024, 151936), (4096, 128256)], ids=str)
def test_every_chunk_has_a_tile_of_rows(sizes):
    for rows in (*range(256, 20_000, 256), *range(257, 20_000, 256)):
        for weight_grad in (False, True):
            chunks = tiles.fused_chunks(rows, *sizes, weight_grad).sizes
            assert (sum(chunks), min(*chunks, 256)) == (rows, 256)


def _launch_a_head(hidden, classes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torch, "mm", lambda left, right, out: left.new_empty(len(left), right.shape[1])
        )
        patch.setattr(torch.Tensor, "addmm_", lambda *arguments: None)
        x, weight = (torch.empty(n, hidden, dtype=torch.bfloat16) for n in (2100, classes))
        target = torch.zeros(2100, dtype=torch.long)
        kz.linear_cross_entropy(x, weight, target)
        kz.linear_cross_entropy(x.requires_grad_(), weight.requires_grad_(), target)


@pytest.mark.parametrize(("hidden", "classes"), [(1024, 32000), (768, 50257)])
@pytest.mark.thorough("768")
def test_real_sizes_compile_well(hidden, classes):
    launches = offline_gpu.in_subprocess(90, _launch_a_head, hidden, classes)
    assert {"head_powers_tma", "head_weight_gradient_tma"} < {launch.name for launch in launches}
    assert [launch.name for launch in launches if launch.spilled_bytes or launch.serialised] == []
