"""What `fp8_linear` and `fp8_gated_mlp` compute, and how they treat their arguments."""

import math
import sys
from types import SimpleNamespace

import pytest
import torch

import kernelzoo as kz
from benchmarks import scaled_mm_peers
from benchmarks.references import scaled_mm as reference
from benchmarks.references.fp8 import FP8, spread
from kernelzoo.scaled_mm.arguments import Layer
from kernelzoo.scaled_mm.ops import fp8_qkv
from kernelzoo_bench.case import Draw

from .fp8_layers import (
    GRANULARITIES,
    MLP_BOUND,
    UE8M0,
    assert_close,
    assert_linear_right,
    assert_mlp_right,
    linear_bound,
    linear_inputs,
    mlp_inputs,
    tokens,
    weight,
)
from .moe_layers import poison_free_memory
from .promises import OpPromises, assert_same_bits

each_granularity = pytest.mark.parametrize("granularity", GRANULARITIES)


def as_bytes(tensor):
    return tensor.view({FP8: torch.uint8, UE8M0: torch.int8}.get(tensor.dtype, tensor.dtype))


class FP8Promises(OpPromises):
    """An FP8 op is held to its definition, and its weights are compared as bytes."""

    architectures = (90,)  # test_scaled_mm_kernels compiles for sm_89.
    widths = (75, 272)

    def oracle(self, inputs):
        expected = self.reference(*inputs)
        return SimpleNamespace(
            judge=lambda outputs: assert_close(outputs[0], expected, self.bound(expected))
        )

    def narrowed(self, draw, width):
        """The interpreter is slow."""
        return 256 + width % 32 if draw.device.type == "cpu" and width > 288 else width

    def test_inference_mode(self, backend):
        with torch.inference_mode():
            self.assert_right(self.small(backend))

    def test_bad_arguments_are_named_before_anything_is_written(self, backend):
        good = dict(
            zip(self.names, self.arguments(backend.draw(), (3,), 272, torch.float16), strict=True)
        )
        bad = list(self.bad_options)
        for name, tensor in good.items():
            bad += [(name, v) for v in (tensor.double(), tensor.int(), [1.0], tensor.to("meta"))]
            bad += [(name, tensor.new_empty(7, 5))] + [(name, None)] * (name != "bias")
            bad += [(name, tensor.half())] * (tensor.dtype == FP8)
        for name, value in bad:
            with pytest.raises((ValueError, TypeError), match=r"; expected ") as raised:
                self.op(**good | {name: value})
            assert name in str(raised.value)

    @pytest.mark.parametrize("compiled", [False, True])
    def test_a_gradient_is_refused_by_backward(self, backend, compiled):
        op = torch.compile(self.op, fullgraph=True, backend="aot_eager") if compiled else self.op
        for place in range(1 if compiled else len(self.names)):
            inputs = self.small(backend)
            expected = self.op(*inputs)
            inputs[place].requires_grad_()
            assert_same_bits(out := op(*inputs), expected)
            with pytest.raises(NotImplementedError, match="forward only with FP8"):
                out.sum().backward()

    def test_forward_mode_is_refused(self, backend):
        x, *others = self.small(backend)
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            torch.func.jvp(lambda x: self.op(x, *others), (x,), (x,))

    @pytest.mark.gpu
    @pytest.mark.parametrize("width", [4096, 4104])
    def test_over_two_billion_elements(self, whole_card, width):
        inputs = self.arguments(whole_card.draw(), (8,), width, torch.bfloat16)
        out = self.op(inputs[0].repeat(2**16 + 1, 1), *inputs[1:])
        for rows in (out[:8], out[-8:]):
            self.oracle(inputs).judge((rows,))


class TestLinear(FP8Promises):
    op = staticmethod(kz.fp8_linear)
    reference = staticmethod(reference.fp8_linear)
    custom_op = torch.ops.kernelzoo.fp8_linear.default
    names = ("x", "weight", "weight_scale", "bias")
    bound = staticmethod(linear_bound)

    def arguments(self, draw, leading, width, dtype):
        width, granularity = self.narrowed(draw, width), "row" if width % 2 else "block"
        return linear_inputs(draw, leading, width, width + 16, granularity, dtype=dtype)

    def custom_op_arguments(self, tensors):
        return tuple(map(as_bytes, tensors))


class TestGatedMLP(FP8Promises):
    op = staticmethod(kz.fp8_gated_mlp)
    reference = staticmethod(reference.fp8_gated_mlp)
    custom_op = torch.ops.kernelzoo.fp8_gated_mlp.default
    names = ("x", *[f"{n}_{kind}" for n in ("gate", "up", "down") for kind in ("weight", "scale")])
    bad_options = (("activation", "relu"), ("activation", None))
    bound = staticmethod(lambda out: MLP_BOUND)

    def arguments(self, draw, leading, width, dtype):
        width, granularity = self.narrowed(draw, width), "row" if width % 2 else "block"
        return mlp_inputs(draw, leading, width, 144, granularity, dtype=dtype)

    def custom_op_arguments(self, tensors):
        return (*map(as_bytes, tensors), "silu")


@each_granularity
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, torch.float16, UE8M0])
@pytest.mark.parametrize("rows", [1, 20])
def test_every_kind_of_scale(backend, granularity, scale_dtype, rows):
    inputs = linear_inputs(backend.draw(), (rows,), 300, 140, granularity, scale_dtype)
    assert_linear_right(kz.fp8_linear(*inputs), inputs)
    inputs = mlp_inputs(backend.draw(), (rows,), 140, 200, granularity, scale_dtype)
    assert_mlp_right(kz.fp8_gated_mlp(*inputs), inputs)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_the_mlp_is_its_layers_and_the_activation(backend, activation):
    """In fp32 few hidden values round another way, so this tells the two GELUs apart."""
    inputs = mlp_inputs(backend.draw(), (9,), 64, 160, dtype=torch.float32, out=40)
    gate, up = (kz.fp8_linear(inputs[0], *inputs[start : start + 2]) for start in (1, 3))
    expected = kz.fp8_linear(reference.ACTIVATIONS[activation](gate) * up, *inputs[5:])
    out = kz.fp8_gated_mlp(*inputs, activation=activation)
    assert_close(out, expected, MLP_BOUND if out.is_cuda else 1e-5)


@pytest.mark.parametrize(("first", "second"), [("block", "row"), ("tensor", "block")])
def test_the_down_layer_may_have_other_scales(backend, first, second):
    inputs = mlp_inputs(backend.draw(), (16,), 144, 272, first)
    inputs[5:] = weight(backend.draw(), 144, 272, second, torch.bfloat16)
    assert_mlp_right(kz.fp8_gated_mlp(*inputs), inputs)


def test_gate_and_up_scales_must_be_alike(backend):
    inputs = mlp_inputs(backend.draw(), (3,), 144, 272)
    for scale, message in [
        (inputs[4].bfloat16(), "up_scale has dtype torch.bfloat16; expected torch.float32"),
        (
            inputs[4].new_ones(272, 1),
            r"up_scale has shape \[272, 1\]; expected \[3, 2\], like gate",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            kz.fp8_gated_mlp(*inputs[:4], scale, *inputs[5:])


def test_other_spellings_of_a_scales_shape(backend):
    x, values, scale, _ = linear_inputs(backend.draw(), (3,), 144, 40, "row")
    for own, shapes in [(scale, [(40,)]), (scale[0, 0], [(1,), (1, 1)])]:
        for shape in shapes:
            assert_same_bits(
                kz.fp8_linear(x, values, own.view(shape)), kz.fp8_linear(x, values, own)
            )


def test_a_row_of_scales_is_refused_since_it_can_mean_blocks(backend):
    x, values, scale, _ = linear_inputs(backend.draw(), (3,), 272, 40, "row")
    with pytest.raises(ValueError, match=r"\[1, 40\]; expected \[\].*\[40, 1\].*\[1, 3\]"):
        kz.fp8_linear(x, values, scale.T)


def test_every_ue8m0_value(backend):
    scale = torch.arange(256, dtype=torch.uint8, device=backend.device).view(UE8M0)
    values = torch.eye(1, 16, device=backend.device).expand(256, 16).to(FP8)
    # With an amax of 448, the token's own scale is 1.
    x = torch.tensor([1.0] + [448.0] * 15, device=backend.device)
    assert_same_bits(kz.fp8_linear(x, values, scale), scale.float())


@pytest.mark.parametrize("dynamic", [False, True])
def test_ue8m0_scales_compile(device, dynamic):
    inputs = linear_inputs(Draw(device), (3,), 144, 40, "block", UE8M0)
    torch.compiler.reset()
    compiled = torch.compile(kz.fp8_linear, fullgraph=True, dynamic=dynamic)
    assert_same_bits(compiled(*inputs), kz.fp8_linear(*inputs))


@each_granularity
@pytest.mark.parametrize("rows", [1, 3, 20])
def test_zeros_and_extremes_stay_with_their_token(backend, granularity, rows):
    inputs = linear_inputs(backend.draw(), (rows,), 272, 40, granularity, dtype=torch.float32)
    for size in (0.0, 1e-30, 1e30):
        x = inputs[0].clone()
        x[0] *= size
        x[-1, 128:256] = 0
        out, expected = kz.fp8_linear(x, *inputs[1:3]), reference.fp8_linear(x, *inputs[1:3])
        for own, wanted in zip(out, expected, strict=True):
            assert_close(own, wanted, linear_bound(out))


@pytest.mark.parametrize("rows", [2, 20, 200])
def test_an_infinity_saturates_and_nan_spoils_only_its_token(backend, rows):
    inputs = mlp_inputs(backend.draw(), (rows,), 144, 2048 if rows == 2 else 128)
    inputs[0][1, 3] = -math.inf
    assert_mlp_right(expected := kz.fp8_gated_mlp(*inputs), inputs)
    if backend.name != "interpreter":  # It reads an FP8 NaN as a number.
        inputs[0][0, 140], expected[0] = math.nan, math.nan
        assert_same_bits(kz.fp8_gated_mlp(*inputs), expected)


def test_empty_layers(backend):
    x, values, scale, bias = linear_inputs(backend.draw(), (3,), 0, 8)
    assert_same_bits(kz.fp8_linear(x, values, scale, bias), bias.expand(3, 8))
    assert kz.fp8_linear(*linear_inputs(backend.draw(), (3,), 8, 0)).shape == (3, 0)
    assert_same_bits(kz.fp8_gated_mlp(*mlp_inputs(backend.draw(), (3,), 8, 0)), x.new_zeros(3, 8))


@each_granularity
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("rows", [1, 7, 40])
def test_three_layers_in_one_launch(backend, granularity, with_bias, rows):
    draw = backend.draw()
    x = tokens(draw, (1, rows), 272)
    layers = [
        Layer(*weight(draw, n, 272, granularity), draw.normal(n) if with_bias else None)
        for n in (200, 24, 136)
    ]
    poison_free_memory(backend.device)
    for out, layer in zip(fp8_qkv(x, layers), layers, strict=True):
        assert out.is_contiguous()
        assert_linear_right(out, (x, *layer))
    arguments = [x, *[t if t is None else as_bytes(t) for layer in layers for t in layer]]
    if rows == 1:
        torch.library.opcheck(torch.ops.kernelzoo.fp8_qkv.default, arguments)
    with pytest.raises(ValueError, match="differ in kind"):
        fp8_qkv(x, [layers[0]._replace(scale=layers[0].scale.half()), *layers[1:]])


@pytest.mark.parametrize("op", ["fp8_linear", "fp8_gated_mlp"])
@pytest.mark.parametrize("peer", ["deepgemm", "deepgemm_compiled"])
def test_deepgemms_set_ups_compute_the_same(device, monkeypatch, op, peer):
    """The library's GEMM has a stand-in here, so this checks only the steps round it."""

    def gemm(x, weight, out):
        rows = x[0].float() * spread(x[1], (1, 128), x[0].shape)
        out.copy_(rows @ (weight[0].float() * spread(weight[1], (128, 128), weight[0].shape)).T)

    monkeypatch.setitem(sys.modules, "deep_gemm", SimpleNamespace(fp8_gemm_nt=gemm))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    inputs = mlp_inputs(Draw(device), (3,), 256, 384, dtype=torch.bfloat16)
    inputs = inputs[:3] if op == "fp8_linear" else inputs
    out = getattr(scaled_mm_peers, peer)(op)(*inputs)
    assert_close(out, getattr(reference, op)(*inputs), MLP_BOUND)
