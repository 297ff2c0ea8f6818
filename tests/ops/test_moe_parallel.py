"""Expert parallelism in real processes, against one rank. On one GPU, ranks share it over gloo."""

import multiprocessing
import os
import signal
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

import kernelzoo as kz
from kernelzoo import moe
from kernelzoo_bench.case import Draw
from kernelzoo_bench.workers.ranks import RankError, run_ranks

from .moe_layers import TRAINED, error, gpt_oss, gradients, layer

EXPERTS = 7
TOKENS = {1: [13], 2: [13, 4], 4: [3, 0, 13, 1]}
PAIRS = [
    moe.ModularKernel(moe.AllToAll(), moe.TritonExperts()),
    moe.ModularKernel(moe.AllToAll(), moe.GroupedMMExperts()),
    moe.ModularKernel(moe.AllToAllBatched(max_tokens=6), moe.BatchedTritonExperts()),
]


@pytest.fixture(autouse=True)
def portable(monkeypatch):
    """The kernels have their own tests, and are slow in the interpreter."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def whole_layer(quantization="none", top_k=3):
    draw = Draw(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    tokens = sum(TOKENS[dist.get_world_size()])
    whole = layer(draw, tokens, top_k, EXPERTS, 144, 32, quantization, torch.float32)
    whole["topk_ids"][0, 0], whole["topk_ids"][1, 0] = -1, EXPERTS
    return whole


def own_rows():
    counts, rank = TOKENS[dist.get_world_size()], dist.get_rank()
    return slice(sum(counts[:rank]), sum(counts[: rank + 1]))


def share(whole, held=None):
    """This rank's tokens, and the experts `held`: by default a run of them, with no map."""
    own = {}
    if held is None:
        held = torch.arange(EXPERTS).tensor_split(dist.get_world_size())[dist.get_rank()].tolist()
    else:
        places = [held.index(e) if e in held else -1 for e in range(EXPERTS)]
        own["expert_map"] = torch.tensor(places, device=whole["w1"].device)
    own |= {name: whole[name][own_rows()] for name in ("hidden_states", "topk_weights", "topk_ids")}
    for name in whole.keys() & {"w1", "w2", "w1_scale", "w2_scale", "w1_bias", "w2_bias"}:
        own[name] = whole[name].float()[held].to(whole[name].dtype)
    return whole | own


def assert_equals_one_rank(kernel, whole, held=None, within=1e-6, **options):
    out = kernel(**share(whole, held), global_num_experts=EXPERTS, **options)
    expected = kz.fused_moe(**whole, **options)[own_rows()]
    assert (out.shape, out.dtype) == (expected.shape, expected.dtype)
    assert not expected.any() or error(out, expected) < within, (kernel, error(out, expected))
    assert expected.any() or not out.any()


def every_pair():
    rank, size = dist.get_rank(), dist.get_world_size()
    for kernel in PAIRS:
        whole = whole_layer()
        assert_equals_one_rank(kernel, whole)
        assert_equals_one_rank(kernel, whole, chunk_size=2 + rank)
        # Dealt out in turn and backwards, with a copy of expert 3 on every rank.
        dealt = sorted({*range(rank, EXPERTS, size), 3}, reverse=True)
        assert_equals_one_rank(kernel, whole, dealt)
        # Only the first rank receives tokens; and then only it has experts.
        assert_equals_one_rank(kernel, whole | {"topk_ids": whole["topk_ids"] % 2})
        assert_equals_one_rank(kernel, whole, [] if rank else list(range(EXPERTS)))
        assert_equals_one_rank(kernel, whole | {"topk_ids": whole["topk_ids"] * 0 - 1})
        single = whole_layer(top_k=1)
        single["topk_weights"] *= 0.5
        assert_equals_one_rank(kernel, single, apply_router_weight_on_input=True)
        halves = {name: whole[name].bfloat16() for name in ("hidden_states", "w1", "w2")}
        assert_equals_one_rank(kernel, whole | halves, within=2**-7)  # Partial sums are rounded.
    for kernel in PAIRS[::2]:
        for quantization in ("static", "token", "block"):
            assert_equals_one_rank(kernel, whole_layer(quantization))
        # Each rank finds its own scales, so all of FP8's roundings differ.
        assert_equals_one_rank(kernel, whole_layer("tensor"), within=0.1)
    if size > 1:
        mistakes_reach_every_rank()


def mistakes_reach_every_rank():
    kernel, last = PAIRS[0], dist.get_world_size() - 1
    own, mistaken = share(whole_layer()), dist.get_rank() == last
    with pytest.raises(
        ValueError if mistaken else RuntimeError,
        match="activation is 'relu'" if mistaken else f"rank {last} refused its arguments",
    ):
        kernel(**own, activation="relu" if mistaken else "silu")
    with pytest.raises(
        ValueError if mistaken else RuntimeError,
        match="global_num_experts is -2" if mistaken else f"rank {last} refused its arguments",
    ):
        kernel(**own, global_num_experts=-2 if mistaken else EXPERTS)
    with pytest.raises(ValueError, match=f"ranks 0 and {last} differ in top-k"):
        kernel(**share(whole_layer(top_k=2 if mistaken else 3)))
    assert_equals_one_rank(kernel, whole_layer())


@pytest.mark.parametrize("size", TOKENS)
@pytest.mark.thorough("1", "4")
def test_ranks_equal_one_rank(size):
    """One rank with a GPU uses NCCL."""
    run_ranks(size, every_pair)


def assert_trains_as_one_rank(kernel, whole, held=None, names=TRAINED, **options):
    found = gradients(partial(kernel, **options), share(whole, held), names)
    expected = share(whole | gradients(partial(kz.fused_moe, **options), whole), held)
    expected["out"] = expected["out"][own_rows()]
    for name, tensor in found.items():
        torch.testing.assert_close(tensor, expected[name], rtol=1e-5, atol=1e-5)
    return found


def train_every_pair():
    rank, size = dist.get_rank(), dist.get_world_size()
    for kernel in PAIRS:
        whole = whole_layer()
        assert_trains_as_one_rank(kernel, whole)
        assert_trains_as_one_rank(kernel, whole, chunk_size=2 + rank)
        assert_trains_as_one_rank(kernel, whole, sorted(range(rank, EXPERTS, size), reverse=True))
        # Only the first rank receives tokens; and then only it has experts.
        found = assert_trains_as_one_rank(kernel, whole | {"topk_ids": whole["topk_ids"] % 2})
        assert found["w1"].any() == (rank == 0)
        assert_trains_as_one_rank(kernel, whole, [] if rank else list(range(EXPERTS)))
        for name in TRAINED[:4]:
            assert_trains_as_one_rank(kernel, whole, names=[name])
        single = whole_layer(top_k=1)
        single["topk_weights"] *= 0.5
        assert_trains_as_one_rank(kernel, single, apply_router_weight_on_input=True)
    for kernel in PAIRS[::2]:
        assert_trains_as_one_rank(kernel, gpt_oss(whole_layer()))
    if size > 1:
        ranks_differ_in_what_they_train()


def ranks_differ_in_what_they_train():
    kernel, whole, first = PAIRS[0], whole_layer(), dist.get_rank() == 0
    own = share(whole)
    x = own["hidden_states"].requires_grad_(first)
    kernel(**own).backward(x.detach().flip(-1))
    if first:
        torch.testing.assert_close(
            x.grad, gradients(kz.fused_moe, whole)["hidden_states"][own_rows()]
        )
    with torch.set_grad_enabled(first):
        out = kernel(**own)
    if first:
        with pytest.raises(RuntimeError, match="rank 1 made this call under no_grad"):
            out.sum().backward()


@pytest.mark.parametrize("size", TOKENS)
@pytest.mark.thorough("1", "4")
def test_ranks_train_as_one_rank(size):
    run_ranks(size, train_every_pair)


class Dying(moe.TritonExperts):
    def apply(self, activations, weights):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().apply(activations, weights)


def die_in_a_call():
    moe.ModularKernel(moe.AllToAll(), Dying())(**share(whole_layer()))


def test_a_rank_that_dies_ends_the_run():
    with pytest.raises(RankError, match="rank 1 of 2 failed: .*SIGKILL"):
        run_ranks(2, die_in_a_call)


def survive(rank, store, report):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=10), 2, rank)
    try:
        die_in_a_call()
    except RuntimeError as raised:
        report.write_text(str(raised))


@pytest.mark.thorough
def test_the_rank_that_is_left_gets_an_error_without_a_worker_process(tmp_path):
    context, report = multiprocessing.get_context("spawn"), tmp_path / "report"
    ranks = [context.Process(target=survive, args=(r, tmp_path / "store", report)) for r in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(150)
        rank.kill()
    assert report.read_text().startswith("rank 0 of 2 could not exchange results; another rank")
