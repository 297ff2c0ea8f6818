import itertools

import pytest
import torch

import kernelzoo as kz
from kernelzoo import moe

from .moe_layers import (
    QUANTIZATIONS,
    assert_right,
    assert_trains_right,
    gpt_oss,
    layer,
    poison_free_memory,
)
from .promises import assert_same_bits

PREPARE = [moe.Local(), moe.LocalBatched(8), moe.AllToAll(), moe.AllToAllBatched(max_tokens=8)]
EXPERTS = [moe.TritonExperts(), moe.BatchedTritonExperts(), moe.GroupedMMExperts()]
LOCAL = [moe.ModularKernel(p, e) for p in PREPARE[:2] for e in EXPERTS if p.format == e.format]
FUSED, GROUPED, BATCHED = LOCAL


@pytest.fixture(params=LOCAL, ids=lambda kernel: type(kernel.experts).__name__)
def kernel(request):
    return request.param


def test_a_pair_that_does_not_fit_is_refused_by_name():
    unfit = [(p, e) for p, e in itertools.product(PREPARE, EXPERTS) if p.format != e.format]
    assert len(unfit) == 6
    for prepare, experts in unfit:
        names = f"{type(prepare).__name__} gives .* {type(experts).__name__} takes .*; expected "
        with pytest.raises(ValueError, match=names + r"\w*TritonExperts"):
            moe.ModularKernel(prepare, experts)


def test_parts_are_checked():
    with pytest.raises(TypeError, match=r"prepare_finalize is .*; expected .* Local\(\)"):
        moe.ModularKernel(moe.Local, moe.TritonExperts())
    with pytest.raises(TypeError, match=r"experts is 'triton'; expected .* TritonExperts\(\)"):
        moe.ModularKernel(moe.Local(), "triton")
    for part, value in itertools.product((moe.LocalBatched, moe.AllToAllBatched), (0, 1.5)):
        with pytest.raises((ValueError, TypeError), match="max_tokens"):
            part(max_tokens=value)


def test_every_local_pair_is_right(backend, kernel, dtype):
    """With more tokens than a batch holds, an expert named twice, and ids out of range."""
    arguments = layer(backend.draw(), 11, dtype=dtype, routing="skewed")
    ids = arguments["topk_ids"]
    ids[:8], ids[8, 0], ids[9, 1] = 1, -1, 4
    poison_free_memory(backend.device)
    assert_right(kernel(**arguments), arguments)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_options(backend, kernel, activation):
    arguments = layer(backend.draw(), 6, top_k=1, dtype=torch.float32)
    arguments |= {name: t.view(2, 3, -1) for name, t in arguments.items() if t.dim() == 2}
    arguments |= {
        "topk_weights": backend.draw(1).normal(2, 3, 1, dtype=torch.float32),
        "w1": arguments["w1"][:2],
        "w2": arguments["w2"][:2],
        "expert_map": torch.tensor([1, -1, 0, -1], device=backend.device),
        "global_num_experts": 4,
        "activation": activation,
        "apply_router_weight_on_input": activation == "gelu",
        "chunk_size": 4,
    }
    assert_right(kernel(**arguments), arguments)
    assert_trains_right(arguments, function=kernel)
    with pytest.raises(ValueError, match="global_num_experts is 5; expected 4"):
        kernel(**arguments | {"global_num_experts": 5})
    with pytest.raises(ValueError, match="a keyword is 'inplace'; expected one of 'activation'"):
        kernel(**arguments, inplace=True)


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_fp8_gives_the_bits_of_fused_moe(backend, quantization):
    arguments = layer(backend.draw(), 8, 2, 3, 136, 32, quantization)
    expected = kz.fused_moe(**arguments)
    for kernel in (FUSED, BATCHED):
        poison_free_memory(backend.device)
        assert_same_bits(kernel(**arguments), expected)


def test_grouped_mm_names_what_it_cannot_run(backend):
    with pytest.raises(TypeError, match="w1 is FP8, which GroupedMMExperts cannot run"):
        GROUPED(**layer(backend.draw(), quantization="token"))
    with pytest.raises(ValueError, match="expected K and N to be multiples of 8"):
        GROUPED(**layer(backend.draw(), width=12))


@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(0, 2, 4), (3, 0, 4), (3, 0, 0)])
def test_empty(backend, kernel, tokens, top_k, experts):
    out = kernel(**layer(backend.draw(), tokens, top_k, experts))
    assert out.shape == (tokens, 48)
    assert not out.any()


def test_every_local_pair_trains(backend, kernel, dtype):
    """With more tokens than a batch holds, an expert named twice, and ids out of range."""
    arguments = layer(backend.draw(), 11, dtype=dtype, routing="skewed")
    ids = arguments["topk_ids"]
    ids[:8], ids[8, 0], ids[9, 1] = 1, -1, 4
    arguments["topk_weights"][8, 0] = torch.nan
    assert_trains_right(arguments, function=kernel)


def test_gating_options_are_run_or_refused(backend):
    arguments = gpt_oss(layer(backend.draw(), 9))
    for kernel in (FUSED, BATCHED):
        assert_right(kernel(**arguments), arguments)
        assert_trains_right(arguments, function=kernel)
    for name in ("activation", "w1_bias", "w2_bias", "limit", "interleaved"):
        with pytest.raises(ValueError, match=f"{name} .*is given, which GroupedMMExperts cannot"):
            GROUPED(**layer(backend.draw()), **{name: arguments.get(name, True)})


def test_asking_for_a_gradient_that_a_part_cannot_give_raises(backend):
    class Mine(moe.Experts):
        format = "standard"

        def apply(self, activations, weights):
            return activations.x * 2

    for kernel, quantization, message in [
        (moe.ModularKernel(moe.Local(), Mine()), "none", "Mine is forward only"),
        (FUSED, "token", "forward only with FP8"),
    ]:
        arguments = layer(backend.draw(), 2, quantization=quantization)
        arguments["hidden_states"].requires_grad_()
        with pytest.raises(NotImplementedError, match=message):
            kernel(**arguments).sum().backward()


def test_runs_inside_a_compiled_function(backend):
    torch.compiler.reset()
    arguments = layer(backend.draw())
    compiled = torch.compile(lambda: BATCHED(**arguments) + 1, backend="eager")
    assert_same_bits(compiled(), BATCHED(**arguments) + 1)


def test_a_part_of_your_own_sees_the_batched_format(backend):
    seen = []

    class Identity(moe.Experts):
        format = "batched"

        def apply(self, activations, weights):
            seen.append(activations)
            return activations.x

    arguments = layer(backend.draw(), dtype=torch.float32)
    out = moe.ModularKernel(moe.LocalBatched(8), Identity())(**arguments)
    torch.testing.assert_close(out, arguments["hidden_states"])  # The weights add up to one.
    (batches,) = seen
    assert batches.x.shape == (4, 8, 48)
    for expert, (rows, count) in enumerate(zip(batches.x, batches.counts, strict=True)):
        chosen = (arguments["topk_ids"] == expert).any(1)
        assert_same_bits(rows[:count], arguments["hidden_states"][chosen])


def test_all_to_all_needs_a_group(backend):
    with pytest.raises(RuntimeError, match="init_process_group"):
        moe.ModularKernel(moe.AllToAll(), moe.TritonExperts())(**layer(backend.draw()))


@pytest.mark.gpu
def test_local_pairs_can_be_captured(cuda, kernel):
    arguments = layer(cuda.draw(), 11, dtype=torch.bfloat16)
    kernel(**arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = kernel(**arguments)
    arguments["topk_ids"].add_(1).remainder_(4)
    graph.replay()
    assert_right(out, arguments)
