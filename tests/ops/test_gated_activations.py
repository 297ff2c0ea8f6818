import math
from functools import partial

import pytest
import torch

import kernelzoo as kz
from benchmarks.references import mlp as reference

from .promises import DifferentiablePromises, assert_same_bits


class GatedActivation(DifferentiablePromises):
    custom_op = torch.ops.kernelzoo.gated_activation.default
    names = ("gate", "up")
    output_grads = 1
    widths = (111, 3072)

    def arguments(self, draw, leading, width, dtype):
        rows = partial(draw.normal, *leading, width, dtype=dtype)
        return [rows(std=2, grad=True), rows(grad=True), rows()]

    def custom_op_arguments(self, tensors):
        return (*tensors, self.activation)

    def test_halves_of_one_projection(self, backend):
        both = backend.draw().normal(64, 2 * 1000, dtype=torch.float16, std=2, grad=True)
        grad = backend.draw(1).normal(64, 1000, dtype=torch.float16)
        copies = [half.detach().clone().requires_grad_() for half in both.chunk(2, -1)]
        assert_same_bits(self.runner()(*both.chunk(2, -1), grad), self.runner()(*copies, grad))

    @pytest.mark.parametrize("mean", [-4, -2, 0, 6, 40])
    def test_gates_in_one_region(self, backend, dtype, mean):
        """Large results elsewhere would hide an error in the small ones of negative gates."""
        inputs = self.arguments(backend.draw(), (16,), 96, dtype)
        inputs[0].detach().mul_(0.1).add_(mean)
        self.assert_right(inputs)

    def test_every_fp16_gate_is_within_one_rounding(self, backend):
        bits = torch.arange(-(2**15), 2**15, device=backend.device).to(torch.int16)
        gate = bits.view(torch.float16)
        gate = gate[gate.isfinite()].view(-1, 1024).requires_grad_()
        ones = torch.ones_like(gate)
        exact = self.runner(partial(self.reference, **self.options))(
            gate.double(), ones.double(), ones.double()
        )
        got = [result.double() for result in self.runner()(gate, ones, ones)]
        # The absolute part is for subnormal results, and for where the derivative crosses zero.
        torch.testing.assert_close(got, list(exact), rtol=2**-11 * 1.1, atol=3e-6)

    def test_nan_stays_in_its_element(self, backend):
        inputs = self.small(backend)
        inputs[0].detach()[1, 2, 3] = math.nan
        for result in self.runner()(*inputs):
            assert result.isnan().nonzero().tolist() == [[1, 2, 3]]

    def test_dtypes_must_agree(self, backend):
        gate, up, _ = self.small(backend)
        with pytest.raises(TypeError, match="up has dtype torch.float32; expected torch.float16"):
            self.op(gate, up.float(), **self.options)


class TestGeglu(GatedActivation):
    op = staticmethod(kz.geglu)
    reference = staticmethod(reference.geglu)
    activation = "gelu_tanh"
    bad_options = [("approximate", value) for value in ("exact", None, True, ["tanh"])]

    @pytest.mark.gpu
    def test_field_report_80000_by_36864(self, whole_card):
        gate, up, _ = (
            t.detach() for t in self.arguments(whole_card.draw(), (8,), 36864, torch.bfloat16)
        )
        result = kz.geglu(gate.repeat(10000, 1), up.repeat(10000, 1))
        assert_same_bits(result[-8:], kz.geglu(gate, up))


class TestExactGeglu(GatedActivation):
    op = staticmethod(kz.geglu)
    reference = staticmethod(reference.geglu)
    activation = "gelu"
    options = {"approximate": "none"}


class TestSwiglu(GatedActivation):
    op = staticmethod(kz.swiglu)
    reference = staticmethod(reference.swiglu)
    activation = "silu"
