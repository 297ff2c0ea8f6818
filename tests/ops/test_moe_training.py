"""The backward pass of `fused_moe`, its biases and its gating options."""

import itertools
import math
from functools import partial

import pytest
import torch

import kernelzoo as kz
from benchmarks.references import moe as reference
from kernelzoo.moe.formats import Tokens
from kernelzoo.moe.launch import router
from kernelzoo.moe.specs import Streamed
from kernelzoo.runtime.device import describe
from kernelzoo_bench.case import Draw

from .moe_layers import (
    POSITIONAL,
    TRAINED,
    assert_right,
    assert_trains_right,
    gpt_oss,
    gradients,
    layer,
    poison_free_memory,
    transposed,
    with_biases,
)
from .promises import DifferentiablePromises, assert_same_bits


def choices(weights):
    """Uneven, and with none for the last expert of four."""
    slots = torch.arange(math.prod(weights.shape), device=weights.device)
    return (slots * slots % 7 % 3).view(weights.shape)


def routed(function, hidden_states, w1, w2, topk_weights):
    return function(hidden_states, w1, w2, topk_weights, choices(topk_weights))


class TestTraining(DifferentiablePromises):
    op = staticmethod(partial(routed, kz.fused_moe))
    reference = staticmethod(partial(routed, reference.fused_moe))
    custom_op = torch.ops.kernelzoo.fused_experts.default
    names = POSITIONAL[:4]
    output_grads = 1
    widths = (75, 1024)

    def arguments(self, draw, leading, width, dtype):
        if draw.device.type == "cpu" and width > 100:  # The interpreter is slow.
            width = 64 + width % 32
        made = layer(draw, math.prod(leading), 2, 4, width, 16, dtype=dtype)
        tensors = [t.view(*leading, t.shape[1]) if t.dim() == 2 else t for t in made.values()]
        tensors = [t.to(dtype).requires_grad_() for t in tensors[:4]]
        return [*tensors, draw.normal(*leading, width, dtype=dtype)]

    def custom_op_arguments(self, tensors):
        options = "silu", None, None, False, False, None, None, None
        return (*tensors, choices(tensors[3]), *[None] * 7, *options, True)

    def launch_everything(self):
        """The rest is in test_moe_kernels."""
        self.runner()(*self.arguments(Draw(torch.device("cpu")), (40,), 48, torch.float32))

    def test_bad_arguments_are_named_before_anything_is_written(self, backend):
        good = with_biases(layer(backend.draw()))
        good["w1"].requires_grad_()
        bad = [("limit", -1), ("limit", "7"), ("limit", math.nan), ("interleaved", 1)]
        bad += [("chunk_size", 0), ("apply_router_weight_on_input", 1)]
        for name in ("w1_bias", "w2_bias"):
            bias = good[name]
            bad += [
                (name, v) for v in (bias.float(), bias[1:], bias[:, 1:], [1.0], bias.to("meta"))
            ]
        for name, value in bad:
            with pytest.raises((ValueError, TypeError), match=r"; expected ") as raised:
                kz.fused_moe(**good | {name: value})
            assert name in str(raised.value)

    def test_inference_mode(self, backend):
        inputs = self.small(backend)[:4]
        expected = self.op(*inputs)
        with torch.inference_mode():
            assert_same_bits(self.op(*inputs), expected)

    @pytest.mark.gpu
    def test_over_two_billion_elements(self, whole_card):
        """w1 is [512, 2048, 4096], and every token goes to the last expert."""
        last = layer(whole_card.draw(), 9000, 1, 1, 4096, 1024, dtype=torch.bfloat16)
        whole = {name: last[name].new_zeros(512, *last[name].shape[1:]) for name in ("w1", "w2")}
        for name, weight in whole.items():
            weight[-1] = last[name][0]
        found = gradients(kz.fused_moe, last | whole | {"topk_ids": last["topk_ids"] + 511})
        assert not any(found[name][:-1].any() for name in whole)
        assert_trains_right(last, found=found | {name: found[name][-1:] for name in whole})


@pytest.mark.gpu
def test_rows_of_over_two_billion_elements(whole_card):
    few = layer(whole_card.draw(), 64, 4, 4, 64, 2048, dtype=torch.bfloat16)
    repeats = 2**31 // (64 * 4 * 4096) + 1
    many = few | {name: few[name].repeat(repeats, 1) for name in POSITIONAL if few[name].dim() == 2}
    x = many["hidden_states"].requires_grad_()
    w1 = many["w1"] = many["w1"].clone().requires_grad_()
    grad = torch.zeros_like(x)
    grad[-64:] = few["hidden_states"].flip(-1)  # As `gradients` has it.
    out = kz.fused_moe(**many)
    out.backward(grad)
    found = {"out": out[-64:].detach(), "hidden_states": x.grad[-64:], "w1": w1.grad}
    assert_trains_right(few, ("hidden_states", "w1"), found)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "swigluoai"])
def test_activations(backend, activation):
    assert_trains_right(layer(backend.draw(), dtype=torch.float32) | {"activation": activation})


@pytest.mark.parametrize("tokens", [3, 40])
def test_gpt_oss(backend, dtype, tokens):
    assert_trains_right(gpt_oss(layer(backend.draw(), tokens, width=24, dtype=dtype)))


@pytest.mark.parametrize(
    "options",
    [
        {"limit": 0.5},
        {"interleaved": True},
        {"activation": "swigluoai", "interleaved": False, "limit": 1},
    ],
    ids=["limit", "interleaved", "stacked"],
)
def test_each_option_alone(backend, options):
    arguments = layer(backend.draw(), 9, dtype=torch.float32) | options
    assert_trains_right(arguments)
    assert_right(kz.fused_moe(**arguments), arguments)


def test_the_defaults_of_swigluoai_are_those_of_gpt_oss(backend):
    one = partial(torch.tensor, device=backend.device)
    w1 = one([[[9.0], [-8.0], [1.0], [2.0]]])  # Two pairs of a gate and an up row.
    out = kz.fused_moe(
        one([[1.0]]), w1, one([[[1.0, 1.0]]]), one([[1.0]]), one([[0]]), activation="swigluoai"
    )
    expected = sum(g * (u + 1) / (1 + math.exp(-1.702 * g)) for g, u in [(7, -7), (1, 2)])
    assert out.item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("quantization", ["token", "block"])
def test_fp8_takes_biases_and_the_clamp(backend, quantization):
    arguments = with_biases(layer(backend.draw(), 9, quantization=quantization))
    arguments |= {"activation": "swigluoai", "limit": 1.0}
    assert_right(kz.fused_moe(**arguments), arguments)


@pytest.mark.parametrize("name", TRAINED)
def test_one_argument_alone_may_train(backend, name):
    arguments = with_biases(layer(backend.draw(), 9))
    assert_same_bits(
        gradients(kz.fused_moe, arguments, [name])[name], gradients(kz.fused_moe, arguments)[name]
    )


def test_a_gradient_is_laid_out_as_its_weight(backend):
    for arguments in (layer(backend.draw()), transposed(layer(backend.draw()))):
        found = assert_trains_right(arguments)
        assert all(found[name].stride() == arguments[name].stride() for name in ("w1", "w2"))


@pytest.mark.parametrize("tokens", [7, 40])
def test_slots_without_an_expert_and_experts_without_slots_get_zeros(backend, tokens):
    arguments = with_biases(layer(backend.draw(), tokens, experts=5))
    ids = arguments["topk_ids"].remainder_(4)
    ids[ids == 1] = -1
    ids[0], ids[1, 0] = -1, 5
    dropped = (ids < 0) | (ids > 4)
    arguments["topk_weights"][dropped] = arguments["hidden_states"][0] = math.nan
    found = assert_trains_right(arguments)
    assert not found["hidden_states"][0].any()
    assert not found["topk_weights"][dropped].any()
    assert not any(found[name][[1, 4]].any() for name in ("w1", "w2", "w1_bias", "w2_bias"))
    poison_free_memory(backend.device)
    nobody = gradients(kz.fused_moe, arguments | {"topk_ids": torch.full_like(ids, -1)})
    assert not any(tensor.any() for tensor in nobody.values())


def test_nan_stays_in_its_own_token_and_experts(backend):
    arguments = layer(backend.draw(), 20, experts=6)
    arguments["hidden_states"][3, 5] = math.nan
    found = gradients(kz.fused_moe, arguments)
    for name, tensor in found.items():
        struck = sorted(arguments["topk_ids"][3].tolist()) if name in ("w1", "w2") else [3]
        assert tensor.flatten(1).isnan().any(1).nonzero().flatten().tolist() == struck


def test_remote_experts_add_nothing(backend):
    arguments = with_biases(layer(backend.draw(), 12, 3, 3))
    arguments["topk_ids"] = layer(backend.draw(), 12, 3, 6)["topk_ids"]
    expert_map = torch.tensor([2, -1, -1, 0, 1, -1], device=backend.device)
    found = assert_trains_right(arguments | {"expert_map": expert_map})
    assert torch.equal(found["topk_weights"] == 0, expert_map[arguments["topk_ids"]] < 0)


def test_a_router_weight_of_zero_still_has_a_gradient(backend):
    arguments = layer(backend.draw(), 9)
    arguments["topk_weights"][:, 0] = 0
    assert assert_trains_right(arguments)["topk_weights"].all()


@pytest.mark.parametrize(
    "options", [{"chunk_size": 4}, {"apply_router_weight_on_input": True}], ids=["chunks", "input"]
)
def test_options_that_autograd_composes(backend, options):
    arguments = layer(backend.draw(), 10, top_k=1, dtype=torch.float32)
    arguments["topk_weights"] = backend.draw(1).normal(10, 1)
    arguments |= {name: t.view(2, 5, -1) for name, t in arguments.items() if t.dim() == 2}
    assert_trains_right(arguments | options)


@pytest.mark.parametrize(("top_k", "experts", "width"), [(0, 4, 16), (0, 0, 16), (2, 4, 0)])
def test_nothing_to_add(backend, top_k, experts, width):
    arguments = layer(backend.draw(), 3, top_k, experts, 16, width)
    found = gradients(kz.fused_moe, arguments)
    assert all(found[name].shape == arguments[name].shape for name in POSITIONAL[:4])
    assert not any(tensor.any() for tensor in found.values())


def test_meta_tensors(backend):
    arguments = {name: tensor.to("meta") for name, tensor in layer(backend.draw()).items()}
    assert gradients(kz.fused_moe, arguments)["w2"].shape == arguments["w2"].shape


def test_only_the_projections_are_saved_beside_the_inputs(backend):
    arguments, saved = layer(backend.draw(), 9, 2, 4, 48, 32), []
    arguments["w1"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        kz.fused_moe(**arguments)
    own = [t for t in saved if not any(t is given for given in arguments.values())]
    assert [t.shape for t in own] == [(9 * 2, 2 * 32)]


@pytest.mark.parametrize(("slots", "experts"), [(100, 3), (1000, 300), (1500, 5)])
def test_rows_are_in_slot_order(backend, slots, experts):
    """So that the sums over them give the same bits each time."""
    if (device := describe(backend.device)) is None:
        pytest.skip("the portable path sorts")
    ids = backend.draw().integers(slots, 1, below=experts + 1) - 1
    tokens = Tokens(ids, None, backend.draw().normal(slots, 1), ids, None, torch.float16)
    bound = router(device, tokens, experts, Streamed(16, 64, 64, 2), alone=False, backward=True)
    routing, local = bound.run(tokens), tokens.local_ids(experts).flatten()
    order = local.argsort(stable=True)[: (ids >= 0).sum()]
    assert routing.tokens[: len(order)].tolist() == order.tolist()
    assert_same_bits(routing.row_weights[: len(order)], tokens.topk_weights[order, 0])
    ends = itertools.accumulate(local.bincount(minlength=experts)[:experts].tolist())
    assert routing.bounds[: 3 + experts].tolist() == [0, 0, 0, *ends]
