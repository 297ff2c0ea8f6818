import math
from functools import partial

import pytest
import torch

import kernelzoo as kz
from benchmarks.references import norm as reference
from kernelzoo.norm import tiles
from kernelzoo.runtime.device import Device
from kernelzoo.runtime.plans import forget_plans
from kernelzoo_bench.measure.accuracy import Oracle

from . import offline_gpu
from .promises import DifferentiablePromises, OpPromises, assert_same_bits, storage_of

BAD_EPS = [("eps", value) for value in (-1.0, math.nan, math.inf, "1e-6", None, [1e-6])]


class Norm:
    widths = (111, 3584, 8192, 16384, 40003)

    def arguments(self, draw, leading, width, dtype):
        rows = partial(draw.normal, *leading, width, dtype=dtype)
        grad = self.output_grads > 0
        return [
            *[rows(grad=grad) for _ in self.names[:-1]],
            draw.normal(width, dtype=dtype, mean=1, std=0.5, grad=grad),
            *[rows() for _ in range(self.output_grads)],
        ]

    def test_field_report_columns_of_a_fused_projection(self, backend):
        inputs = self.arguments(backend.draw(), (4,), 5120, torch.float16)
        whole = backend.draw(1).normal(4, 15360, dtype=torch.float16)
        before = whole.clone()
        view = whole[:, 5120:10240].copy_(inputs[0].detach()).requires_grad_(self.output_grads > 0)
        others = [t.detach().clone().requires_grad_(t.requires_grad) for t in inputs[1:]]
        assert_same_bits(self.runner()(view, *others), self.runner()(*inputs))
        assert_same_bits((whole[:, :5120], whole[:, 10240:]), (before[:, :5120], before[:, 10240:]))

    @pytest.mark.parametrize("width", [8200, 18432])
    def test_each_program_takes_several_wide_rows(self, backend, width):
        rows = 700 if backend.name == "cuda" else 5
        self.assert_right(self.arguments(backend.draw(), (rows,), width, torch.float16))

    @pytest.mark.gpu
    @pytest.mark.parametrize("width", [1152, 2880, 4099, 5120, 12288])
    def test_inputs_that_outsize_the_cache(self, cuda, width):
        rows = (26 << 20) // width
        assert tiles.streams(rows, 2 * width)
        self.assert_right(self.arguments(cuda.draw(), (rows,), width, torch.bfloat16))

    def test_fp32_weight_with_half_inputs(self, backend):
        for width in (96, 12288, 40003):
            inputs = self.arguments(backend.draw(), (5,), width, torch.float16)
            at = len(self.names) - 1
            inputs[at] = inputs[at].detach().float().requires_grad_(self.output_grads > 0)
            self.assert_right(inputs)

    def test_squares_do_not_overflow_fp16_and_zero_rows_stay_zero(self, backend):
        inputs = self.arguments(backend.draw(), (4,), 96, torch.float16)
        for tensor in inputs[: len(self.names) - 1]:
            tensor.detach()[0] *= 4000
            tensor.detach()[1] = 0
        self.assert_right(inputs)

    def test_nan_stays_in_its_row(self, backend):
        inputs = self.arguments(backend.draw(), (40,), 24, torch.float16)
        inputs[0].detach()[7, 3] = math.nan
        normed = self.runner()(*inputs)[0]
        assert normed.isnan().any(-1).nonzero().flatten().tolist() == [7]

    @pytest.mark.parametrize("eps", [0, 0.5])
    def test_eps(self, backend, eps, monkeypatch):
        monkeypatch.setattr(self, "options", self.options | {"eps": eps})
        self.assert_right(self.small(backend))

    @pytest.mark.parametrize("width", [1, 2, 3])
    def test_tiny_widths(self, backend, width, monkeypatch):
        # With the usual eps the gradient here is a difference of nearly equal terms.
        monkeypatch.setattr(self, "options", self.options | {"eps": 0.5})
        self.assert_right(self.arguments(backend.draw(), (70,), width, torch.float16))


class TestRmsNorm(Norm, DifferentiablePromises):
    op = staticmethod(kz.rms_norm)
    reference = staticmethod(reference.rms_norm)
    custom_op = torch.ops.kernelzoo.rms_norm.default
    names = ("x", "weight")
    output_grads = 1
    bad_options = [*BAD_EPS, ("weight_offset", math.nan), ("weight_offset", "gemma")]

    def custom_op_arguments(self, tensors):
        return (*tensors, 1e-6, self.options.get("weight_offset", 0.0))


class TestRmsNormWithOffset(TestRmsNorm):
    options = {"weight_offset": 1.0}
    widths = (2304, 40003)


class TestAddRmsNorm(TestRmsNorm):
    op = staticmethod(kz.add_rms_norm)
    reference = staticmethod(reference.add_rms_norm)
    custom_op = torch.ops.kernelzoo.add_rms_norm.default
    names = ("x", "residual", "weight")
    output_grads = 2

    @pytest.mark.parametrize("offset", [0.0, 1.0])
    def test_equals_add_then_norm(self, backend, dtype, offset):
        for width in (96, 40003):
            x, residual, weight, *_ = self.arguments(backend.draw(), (3,), width, dtype)
            normed, summed = kz.add_rms_norm(x, residual, weight, weight_offset=offset)
            assert_same_bits(summed, x + residual)
            torch.testing.assert_close(normed, kz.rms_norm(summed, weight, weight_offset=offset))

    @pytest.mark.parametrize("used", [0, 1])
    def test_one_output_unused(self, backend, used):
        def only(function):
            def run(x, residual, weight, grad, _):
                return torch.autograd.grad(function(x, residual, weight)[used], (x, residual), grad)

            return run

        inputs = self.small(backend)
        Oracle(only(self.reference), inputs).judge(only(self.op)(*inputs))

    def test_fp32_residual_stream_needs_autocast(self, backend):
        inputs = self.small(backend, torch.float32)
        inputs[0] = inputs[0].detach().half().requires_grad_()
        with pytest.raises(TypeError, match="residual has dtype torch.float32; expected"):
            self.runner()(*inputs)
        with torch.autocast(backend.device.type, torch.float16):
            self.assert_right(inputs)


class TestFusedAddRmsnorm(Norm, OpPromises):
    op = staticmethod(kz.fused_add_rmsnorm)
    reference = staticmethod(reference.fused_add_rmsnorm)
    custom_op = torch.ops.kernelzoo.fused_add_rmsnorm.default
    names = ("input", "residual", "weight")
    widths = (*Norm.widths, 32768)
    overwrites = (0, 1)
    bad_options = BAD_EPS

    def custom_op_arguments(self, tensors):
        return (*tensors, 1e-6)

    @pytest.mark.parametrize("width", [1024, 40003])
    def test_norms_the_unrounded_sum(self, backend, width):
        inputs = self.arguments(backend.draw(), (4,), width, torch.float16)
        unrounded = self.reference(*inputs)
        rounded = self.reference(inputs[0] + inputs[1], torch.zeros_like(inputs[1]), inputs[2])
        self.op(*inputs)
        assert_same_bits(inputs[1], unrounded[1])
        assert (inputs[0] != unrounded[0]).float().mean() < 0.01
        assert (inputs[0] != rounded[0]).float().mean() > 0.1

    def test_overlapping_arguments_are_refused(self, backend):
        x, residual, weight = self.arguments(backend.draw(), (6,), 96, torch.float16)
        before = x.clone()
        for arguments in [
            (x, x, weight),
            (x[1:], x[:-1], weight),
            (x, residual, x[2]),
            (x[0].expand(6, 96), residual, weight),
        ]:
            with pytest.raises(ValueError, match="shares memory|overlap"):
                self.op(*arguments)
        assert_same_bits(storage_of(x), before.flatten())

    def test_two_halves_of_one_buffer(self, backend):
        both, _, weight = self.arguments(backend.draw(), (6, 2), 96, torch.float16)
        self.assert_right([both[:, 0], both[:, 1], weight])

    def test_refuses_to_overwrite_what_autograd_records(self, backend):
        x, residual, weight = self.small(backend)
        with pytest.raises(ValueError, match="residual requires grad.*add_rms_norm"):
            self.op(x, residual.requires_grad_(), weight)

    def test_autograd_notices_the_overwrite(self, backend):
        x, residual, weight = self.small(backend)
        weight = torch.nn.Parameter(weight)
        loss = (x * weight).sum()
        self.op(x, residual, weight)
        assert not x.requires_grad
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    @pytest.mark.gpu
    @pytest.mark.parametrize(("rows", "width"), [(1, 4096), (99, 111), (989, 4096)])
    def test_a_chain_of_overlapping_launches_sees_every_write(self, cuda, rows, width):
        """Each call prefetches what the one before it is still writing, the weight included."""

        def chain(x, residual, weight, between):
            for _ in range(100):
                self.op(x, residual, weight)
                between()
                self.op(weight, spare, ones)
                between()
                self.op(residual, x, weight)
                between()
            return x, residual, weight

        make = partial(self.arguments, leading=(rows,), width=width, dtype=torch.bfloat16)
        ones = torch.ones(width, dtype=torch.bfloat16, device="cuda")
        spare = torch.zeros_like(ones)
        expected = chain(*make(cuda.draw()), torch.cuda.synchronize)
        spare.zero_()
        inputs = make(cuda.draw())
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            chain(*inputs, lambda: None)
        graph.replay()
        assert expected[0].isfinite().all()
        assert_same_bits(tuple(inputs), expected)


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_rounds_where_llama_and_gemma_do(backend, offset):
    x, weight, _ = TestRmsNorm().arguments(backend.draw(), (8,), 1024, torch.float16)
    differs = kz.rms_norm(x, weight, weight_offset=offset) != reference.rms_norm(
        x, weight, weight_offset=offset
    )
    assert differs.float().mean() < 0.01


@pytest.mark.gpu
def test_field_report_a_million_rows(whole_card):
    x = torch.empty(1, 1_000_000, 4096, dtype=torch.bfloat16, device="cuda").normal_()
    weight = whole_card.draw().normal(4096, dtype=torch.bfloat16)
    oracle = Oracle(lambda *tensors: (reference.rms_norm(*tensors),), [x[:, -16:], weight])
    oracle.judge((kz.rms_norm(x, weight)[:, -16:],))


@pytest.mark.parametrize(
    ("width", "column_bytes", "warps"),
    [(1152, 2, 4), (4096, 2, 8), (4096, 4, 16), (4096, 8, 16), (5120, 2, 8), (16384, 2, 32)],
)
def test_a_streamed_row_has_only_the_warps_that_it_fills(width, column_bytes, warps):
    card = Device(0, 90, 132, offline_gpu.SHARED_BYTES[90])
    assert tiles.forward(card, 1 << 16, width, width * column_bytes, fp64=False).warps == warps


def launch_with_each_enable_pdl():
    for choice in (None, True, False):
        forget_plans()
        kz.fused_add_rmsnorm(torch.ones(4, 64), torch.ones(4, 64), torch.ones(64), 1e-6, choice)


def test_enable_pdl_chooses_the_launch_and_not_the_result(backend):
    launches = offline_gpu.in_subprocess(90, launch_with_each_enable_pdl)
    assert [launch.pdl for launch in launches][-2:] == [True, False]
    results = []
    for choice in (True, False):
        x, residual, weight = (
            backend.draw().normal(*s, dtype=torch.float16) for s in [(5, 96)] * 2 + [(96,)]
        )
        kz.fused_add_rmsnorm(x, residual, weight, enable_pdl=choice)
        results.append((x, residual))
    assert_same_bits(*results)
    with pytest.raises(TypeError, match="enable_pdl is a str"):
        kz.fused_add_rmsnorm(x, residual, weight, enable_pdl="no")
