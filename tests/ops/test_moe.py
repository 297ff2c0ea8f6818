import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kernelzoo as kz
from benchmarks.references import moe as reference
from kernelzoo.moe import routes
from kernelzoo_bench.case import Draw

from .moe_layers import (
    POSITIONAL,
    QUANTIZATIONS,
    assert_right,
    error,
    layer,
    poison_free_memory,
    transposed,
)
from .promises import OpPromises, assert_same_bits, laid_out

FP8 = torch.float8_e4m3fn


def check(arguments):
    poison_free_memory(arguments["w1"].device)
    out = kz.fused_moe(**arguments)
    assert_right(out, arguments)
    return out


class TestFusedMoE(OpPromises):
    op = staticmethod(kz.fused_moe)
    reference = staticmethod(reference.fused_moe)
    custom_op = torch.ops.kernelzoo.fused_experts.default
    names = POSITIONAL
    widths = (75, 1024)

    def arguments(self, draw, leading, width, dtype):
        if draw.device.type == "cpu" and width > 160:  # The interpreter is slow.
            width = 128 + width % 32
        made = layer(draw, math.prod(leading), 2, 3, width, 16, dtype=dtype)
        return [t.view(*leading, t.shape[1]) if t.dim() == 2 else t for t in made.values()]

    def custom_op_arguments(self, tensors):
        return (*tensors, *[None] * 7, "silu", None, None, False, False, None, None, None, False)

    def launch_everything(self):
        """The rest is in test_moe_kernels."""
        self.runner()(*layer(Draw(torch.device("cpu")), 40, dtype=torch.float32).values())

    def test_inference_mode(self, backend):
        with torch.inference_mode():
            self.assert_right(self.small(backend))

    def test_bad_arguments_are_named_before_anything_is_written(self, backend):
        good = layer(backend.draw())
        bad = [("activation", "relu"), ("chunk_size", 0), ("chunk_size", 2.0)]
        bad += [("global_num_experts", 5), ("global_num_experts", "4"), ("block_shape", [128, 128])]
        bad += [("apply_router_weight_on_input", True), ("apply_router_weight_on_input", 1)]
        bad += [("per_act_token_quant", True), ("w1_scale", good["topk_weights"])]
        bad += [("expert_map", m) for m in (good["topk_ids"], good["topk_weights"][0], [0, 1])]
        bad += [("w1", good["w1"].float()), ("w1", good["w1"][:, 1:]), ("w2", good["w2"].float())]
        bad += [("topk_ids", good["topk_ids"][1:])]
        for name, tensor in good.items():
            bad += [(name, v) for v in (tensor.double(), [1.0], None, tensor[..., 1:])]
            bad += [(name, tensor.sum()), (name, tensor.to("meta"))]
        for name, value in bad:
            with pytest.raises((ValueError, TypeError), match=r"; expected ") as raised:
                kz.fused_moe(**good | {name: value})
            assert name in str(raised.value)

    @pytest.mark.gpu
    @pytest.mark.parametrize("tokens", [3, 9000])
    def test_over_two_billion_elements(self, whole_card, tokens):
        """w1 is [512, 2048, 4096], and every token goes to the last expert."""
        last = layer(whole_card.draw(), tokens, 1, 1, 4096, 1024, dtype=torch.bfloat16)
        whole = {name: last[name].new_zeros(512, *last[name].shape[1:]) for name in ("w1", "w2")}
        for name, weight in whole.items():
            weight[-1] = last[name][0]
        assert_right(kz.fused_moe(**last | whole | {"topk_ids": last["topk_ids"] + 511}), last)


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["none", "token"])
def test_workspace_of_over_two_billion_elements(whole_card, quantization):
    few = layer(whole_card.draw(), 64, 4, 4, 4096, 128, quantization, torch.bfloat16)
    repeats = 2**31 // (64 * 4 * 4096) + 1
    many = few | {name: few[name].repeat(repeats, 1) for name in POSITIONAL if few[name].dim() == 2}
    out = kz.fused_moe(**many, chunk_size=64 * repeats)
    assert_right(out[:64], few)
    assert torch.equal(out.view(repeats, 64, -1), out[:64].expand(repeats, -1, -1))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_activations(backend, activation):
    check(layer(backend.draw(), dtype=torch.float32) | {"activation": activation})


@pytest.mark.parametrize("tokens", [1, 8, 9, 70, 600])
def test_skewed_routing_and_empty_experts(backend, tokens):
    arguments = layer(backend.draw(), tokens, experts=6, hidden=32, width=16, routing="skewed")
    check(arguments)
    check(arguments | {"topk_ids": torch.full_like(arguments["topk_ids"], 4)})


@pytest.mark.parametrize("tokens", [20, 520])
def test_hundreds_of_experts(backend, tokens):
    arguments = layer(backend.draw(), tokens, 2, 300, hidden=16, width=16)
    if backend.name == "interpreter":  # It is slow, so most slots have no expert.
        arguments["topk_ids"][8:-8] = -1
    check(arguments)


def test_more_choices_than_are_added_at_once(backend):
    check(layer(backend.draw(), 3, top_k=11, experts=12, hidden=16, width=16))


@pytest.mark.parametrize("quantization", ["none", "tensor", "block"])
@pytest.mark.parametrize("tokens", [7, 40])
def test_a_slot_without_an_expert_adds_zero(backend, tokens, quantization):
    arguments = layer(backend.draw(), tokens, quantization=quantization)
    ids = arguments["topk_ids"] = arguments["topk_ids"].long()
    ids[0], ids[1, 0], ids[2, 1], ids[3, 0], ids[4, 1] = -1, -1, 4, 2**32 + 1, -7
    arguments["topk_weights"][(ids < 0) | (ids > 3)] = math.nan
    arguments["hidden_states"][0] = math.nan
    assert not check(arguments)[0].any()
    poison_free_memory(backend.device)
    assert not kz.fused_moe(**arguments | {"topk_ids": torch.full_like(ids, -1)}).any()


def test_nan_stays_in_its_own_token(backend):
    # The interpreter reads FP8's NaN as a number.
    for quantization in ["none"] if backend.name == "interpreter" else ["none", "tensor"]:
        arguments = layer(backend.draw(), 20, quantization=quantization)
        arguments["hidden_states"][3, 5] = math.nan
        assert kz.fused_moe(**arguments).isnan().any(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("tokens", [4, 30])
def test_expert_map_splits_the_sum(backend, tokens):
    whole = layer(backend.draw(), tokens, 3, 6, dtype=torch.float32)
    whole["topk_ids"][0, :2] = torch.tensor([-1, 6])
    total = 0
    for held in ([4, 0], [1, 5, 2, 3]):
        expert_map = torch.full((6,), -1, dtype=torch.int32, device=backend.device)
        expert_map[held] = torch.arange(len(held), dtype=torch.int32, device=backend.device)
        own = {"w1": whole["w1"][held], "w2": whole["w2"][held], "expert_map": expert_map}
        total += check(whole | own | {"global_num_experts": 6})
    assert error(total, reference.fused_moe(**whole)) < 1e-6


@pytest.mark.parametrize("quantization", ["none", "token"])
def test_router_weight_on_input(backend, quantization):
    arguments = layer(backend.draw(), 9, top_k=1, quantization=quantization)
    arguments["topk_weights"] = backend.draw(1).normal(9, 1, dtype=torch.float32)
    out = check(arguments | {"apply_router_weight_on_input": True})
    assert error(out, kz.fused_moe(**arguments)) > 0.1


@pytest.mark.parametrize("quantization", ["none", "static", "token", "block"])
def test_chunks_equal_the_whole(backend, quantization):
    arguments = layer(backend.draw(), 21, quantization=quantization)
    arguments["hidden_states"] *= torch.logspace(-1, 0, 21, device=backend.device)[:, None]
    assert_same_bits(check(arguments | {"chunk_size": 9}), kz.fused_moe(**arguments))


def test_no_chunk_is_larger_than_asked(backend, monkeypatch):
    planned, stock = [], routes.standard
    monkeypatch.setattr(routes, "standard", lambda t, *r: planned.append(len(t.x)) or stock(t, *r))
    check(layer(backend.draw(), 10) | {"chunk_size": 4})
    assert planned == [4, 2]


@pytest.mark.parametrize(("top_k", "experts", "width"), [(0, 4, 16), (0, 0, 16), (2, 4, 0)])
def test_nothing_to_add(backend, top_k, experts, width):
    for quantization in ("none", "token"):
        out = kz.fused_moe(**layer(backend.draw(), 3, top_k, experts, 16, width, quantization))
        assert out.shape == (3, 16)
        assert not out.any()


def test_meta_tensors(backend):
    arguments = {name: tensor.to("meta") for name, tensor in layer(backend.draw()).items()}
    assert kz.fused_moe(**arguments).shape == (5, 48)


@pytest.mark.parametrize("compiled", [False, True])
def test_asking_fp8_weights_for_a_gradient_raises(backend, compiled):
    torch.compiler.reset()
    run = (
        torch.compile(kz.fused_moe, fullgraph=True, backend="aot_eager")
        if compiled
        else kz.fused_moe
    )
    for name in ("hidden_states", "topk_weights", "w1_scale"):
        arguments = layer(backend.draw(), 2, quantization="token")
        expected = kz.fused_moe(**arguments)
        arguments[name].requires_grad_()
        out = run(**arguments)
        assert_same_bits(out.detach(), expected)
        with pytest.raises(NotImplementedError, match="forward only with FP8"):
            out.sum().backward()


def test_the_released_custom_op_still_runs(backend):
    arguments = layer(backend.draw())
    values = *arguments.values(), *[None] * 5, "gelu", None, None, False, False, None
    released = torch.ops.kernelzoo.fused_moe.default
    assert_same_bits(released(*values), kz.fused_moe(**arguments, activation="gelu"))
    assert set(torch.library.opcheck(released, values).values()) == {"SUCCESS"}


class TestFP8:
    @pytest.mark.parametrize("quantization", QUANTIZATIONS)
    @pytest.mark.parametrize(("tokens", "hidden", "width"), [(2, 256, 128), (40, 136, 200)])
    def test_follows_the_definition(self, backend, quantization, tokens, hidden, width):
        check(layer(backend.draw(), tokens, 2, 3, hidden, width, quantization))

    @pytest.mark.parametrize("kind", ["stacked", "interleaved", "transposed"])
    @pytest.mark.parametrize("width", [160, 200, 256])
    def test_each_row_takes_its_own_blocks_scale(self, backend, width, kind):
        """Stacked up rows start inside a block at 160 and 200. At 200 a tile's straddle two."""
        arguments = layer(backend.draw(), 2, 1, 2, 264, width, "block")
        if kind == "transposed":
            arguments = transposed(arguments)
        check(arguments | {"interleaved": kind == "interleaved"})

    def test_results_have_the_dtype_of_x(self, backend, dtype):
        check(layer(backend.draw(), quantization="token", dtype=dtype))

    @pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, torch.float8_e8m0fnu])
    @pytest.mark.parametrize("quantization", QUANTIZATIONS)
    def test_scales_may_have_a_checkpoints_dtype(self, backend, quantization, kind):
        arguments = layer(backend.draw(), quantization=quantization)
        narrow = {name: own.to(kind) for name, own in arguments.items() if name.endswith("scale")}
        expected = check(arguments | {name: own.float() for name, own in narrow.items()})
        assert_same_bits(kz.fused_moe(**arguments | narrow), expected)

    def test_weight_and_activation_scales_mix(self, backend):
        rows, whole = (layer(backend.draw(), quantization=q) for q in ("token", "static"))
        check(whole | {"w1_scale": rows["w1_scale"], "a1_scale": None})
        check(rows | {"w2_scale": whole["w2_scale"].flatten()})
        check(whole | {"a1_scale": whole["a1_scale"].view(1), "a2_scale": None})

    @pytest.mark.parametrize("layout", ["odd slice", "unaligned", "column major"])
    def test_any_layout(self, backend, layout):
        arguments = layer(backend.draw(), 3, 2, 2, 136, 72, "block")
        moved = {
            name: laid_out(t.view(torch.uint8), layout).view(FP8)
            if t.dtype == FP8
            else laid_out(t, layout)
            for name, t in arguments.items()
            if isinstance(t, torch.Tensor)
        }
        assert_right(kz.fused_moe(**arguments | moved), arguments)

    @pytest.mark.parametrize("quantization", ["tensor", "token", "block"])
    def test_zeros_give_zeros(self, backend, quantization):
        arguments = layer(backend.draw(), quantization=quantization)
        arguments["hidden_states"].zero_()
        assert not kz.fused_moe(**arguments).any()

    def test_a_static_scale_saturates(self, backend):
        arguments = layer(backend.draw(), quantization="static", dtype=torch.float32)
        x, one = arguments["hidden_states"], torch.ones((), device=backend.device)
        outs = [
            kz.fused_moe(**arguments | {"hidden_states": x.sign() * size, "a1_scale": one})
            for size in (448, 1000, math.inf)
        ]
        assert outs[0].isfinite().all()
        assert_same_bits(outs[1:], outs[:1] * 2)

    def test_compiles_whole(self, backend):
        torch.compiler.reset()
        arguments = layer(backend.draw(), quantization="block")
        compiled = torch.compile(kz.fused_moe, fullgraph=True)
        assert_same_bits(compiled(**arguments), kz.fused_moe(**arguments))

    @pytest.mark.parametrize(
        ("quantization", "change", "message"),
        [
            ("tensor", {"w1_scale": None}, r"w1_scale is None; expected \[4, 1, 1\]"),
            ("tensor", {"w2_scale": torch.ones(4, 2, 1)}, "w2_scale has shape"),
            ("tensor", {"w2_scale": torch.ones(4, 1, 1).double()}, "w2_scale has dtype"),
            ("tensor", {"w2": torch.ones(4, 48, 32).half()}, "w2 has dtype"),
            ("tensor", {"a1_scale": torch.ones(5, 1)}, "a1_scale has shape"),
            ("token", {"a2_scale": torch.ones(1)}, "a2_scale is given with"),
            ("token", {"block_shape": [128, 128]}, "w1_scale has shape"),
            ("block", {"block_shape": [64, 64]}, r"block_shape is .*; expected \[128, 128\]"),
            ("block", {"per_act_token_quant": True}, "per_act_token_quant is True with"),
        ],
    )
    def test_bad_arguments_are_named(self, backend, quantization, change, message):
        change = {n: v.to(backend.device) if torch.is_tensor(v) else v for n, v in change.items()}
        with pytest.raises((ValueError, TypeError), match=message):
            kz.fused_moe(**layer(backend.draw(), quantization=quantization) | change)


def test_the_eager_baseline_spends_nothing_on_experts_that_no_token_chose():
    """It is timed from the host, so idle work there would count as our speedup."""

    def tensors_made(experts):
        counts = []

        class Count(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                result = function(*args, **kwargs or {})
                counts.append(len(result) if isinstance(result, list | tuple) else 1)
                return result

        arguments = layer(Draw(torch.device("cpu")), tokens=1, experts=experts)
        arguments["topk_ids"] = torch.tensor([[0, 1]])
        with Count():
            reference.fused_moe(**arguments)
        return sum(counts)

    assert tensors_made(64) == tensors_made(2) > 0
