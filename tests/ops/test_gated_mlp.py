import math
import os
import subprocess
import sys
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import kernelzoo as kz
from benchmarks.references import mlp as reference
from kernelzoo.mlp import tiles
from kernelzoo.runtime import device
from kernelzoo.runtime.plans import forget_plans
from kernelzoo_bench.case import Draw
from kernelzoo_bench.measure.accuracy import Oracle

from . import offline_gpu
from .promises import LAYOUTS, DifferentiablePromises, assert_same_bits, laid_out

ACTIVATIONS = ("gelu_tanh", "gelu", "silu")
# Tokens, hidden and intermediate size. Between them: every decode tile, and ragged edges in each.
DECODE_SHAPES = [
    (1, 264, 72),
    (16, 1096, 136),
    (9, 136, 1096),
    (17, 8, 1160),
    (33, 136, 8),
    (64, 72, 328),
    (40, 72, 4232),
    (3, 2056, 40),
    (20, 40, 2120),
]
# Programs here take a number of columns that is no power of two.
WIDE_DECODE_SHAPES = [(rows, 136, width) for rows in (5, 50) for width in (264, 456, 616, 1000)]
# Both tiles of each pipelined kernel; one step and many; one wave and several; ragged edges.
LARGE_SHAPES = [
    (65, 8, 8),
    (515, 72, 200),
    (3000, 56, 2120),
    (129, 136, 2120),
    (6529, 1096, 1000),
    (2900, 1608, 4040),
    # Pairs of CTAs in all but the backward projection, the last of them with no rows of its own.
    (8300, 760, 2296),
]


def mlp_arguments(draw, leading, hidden, intermediate, dtype, grad=True):
    leaf = partial(draw.normal, dtype=dtype, grad=grad)
    return [
        leaf(*leading, hidden),
        *[leaf(intermediate, hidden, std=max(hidden, 1) ** -0.5) for _ in range(2)],
        leaf(hidden, intermediate, std=max(intermediate, 1) ** -0.5),
        draw.normal(*leading, hidden, dtype=dtype),
    ]


def _unfilled_gemm(left, right, out):
    return left.new_empty(len(left), right.shape[1]) if out is None else out


def launch_shapes(shapes, dtype, activation):
    for rows, hidden, intermediate in shapes:
        # The results are never read, so cuBLAS's share of the work need not be done on this CPU.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "mm", _unfilled_gemm)
            patch.setattr(torch.Tensor, "addmm_", lambda *arguments: None)
            *tensors, grad = mlp_arguments(
                Draw(torch.device("cpu")), (rows,), hidden, intermediate, dtype
            )
            kz.gated_mlp(*tensors, activation=activation).backward(grad)
            with torch.no_grad():
                kz.gated_mlp(*tensors, activation=activation)


class TestGatedMlp(DifferentiablePromises):
    op = staticmethod(kz.gated_mlp)
    reference = staticmethod(reference.gated_mlp)
    custom_op = torch.ops.kernelzoo.gated_mlp.default
    names = ("x", "gate_weight", "up_weight", "down_weight")
    bad_options = [("activation", value) for value in ("relu", None, ["gelu"], torch.nn.GELU())]
    output_grads = 1
    widths = (111, 264)

    def arguments(self, draw, leading, width, dtype):
        return mlp_arguments(draw, leading, width, 136, dtype)

    def custom_op_arguments(self, tensors):
        return (*tensors, "gelu_tanh", True, True)

    def assert_right_with_and_without_grad(self, inputs):
        """Inference has kernels of its own, which must give training's bits."""
        oracle = self.oracle(inputs)
        outputs = self.runner()(*inputs)
        oracle.judge(outputs)
        with torch.no_grad():
            assert_same_bits(self.op(*inputs[:4], **self.options), outputs[0])

    def assert_right_without_grad(self, tensors):
        with torch.inference_mode():
            Oracle(lambda *t: (self.reference(*t),), tensors).judge((self.op(*tensors),))

    def test_inference_mode(self, backend):
        self.assert_right_without_grad(self.small(backend)[:4])

    @pytest.mark.parametrize("activation", ACTIVATIONS)
    @pytest.mark.thorough("gelu", "silu")
    def test_decode_shapes(self, backend, dtype, activation, monkeypatch):
        monkeypatch.setattr(self, "options", {"activation": activation})
        if (backend.name, dtype) == ("interpreter", torch.float32):
            pytest.skip("fp32 has no decode tiles, and the interpreter is slow")
        # So that the interpreter gets the tiles that a real card does.
        monkeypatch.setattr(device, "_INTERPRETER", replace(device._INTERPRETER, sm_count=132))
        for rows, *sizes in DECODE_SHAPES:
            self.assert_right_with_and_without_grad(
                mlp_arguments(backend.draw(), (rows,), *sizes, dtype)
            )

    def test_wide_decode_shapes(self, backend, monkeypatch):
        facts = device.describe(backend.device)
        small_card = facts and replace(facts, sm_count=4)
        monkeypatch.setattr("kernelzoo.mlp.ops.describe", lambda device: small_card)
        for rows, *sizes in WIDE_DECODE_SHAPES:
            self.assert_right_with_and_without_grad(
                mlp_arguments(backend.draw(), (rows,), *sizes, torch.float16)
            )

    @pytest.mark.parametrize("shape", [(65, 8, 8), (300, 136, 200), (1100, 72, 72)], ids=str)
    def test_many_tokens_without_gluon(self, backend, shape, monkeypatch):
        monkeypatch.setattr("kernelzoo.mlp.launch.specialized", lambda *arguments: None)
        monkeypatch.setattr(tiles, "large_projection", lambda *sizes: tiles.LARGE)
        rows, *sizes = shape
        inputs = mlp_arguments(backend.draw(), (rows,), *sizes, torch.float16)
        inputs[2] = torch.cat((inputs[2], inputs[2]), 1).detach()[:, : sizes[0]].requires_grad_()
        self.assert_right_with_and_without_grad(inputs)

    @pytest.mark.parametrize("layout", LAYOUTS)
    @pytest.mark.parametrize("width", [111, 96], ids=["unfused", "fused"])
    def test_inference_in_chunks(self, backend, layout, width, monkeypatch):
        monkeypatch.setattr(tiles, "chunks", lambda *sizes: [70, 70, 3, 17])
        x, *weights, _ = self.arguments(backend.draw(), (4, 40), width, torch.float16)
        self.assert_right_without_grad([laid_out(x, layout), *weights])

    @pytest.mark.gpu
    @pytest.mark.parametrize(
        "shape", [(16384, 768, 3072), (20001, 264, 2568), (30000, 72, 16392)], ids=str
    )
    @pytest.mark.parametrize("element", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
    def test_long_inputs_without_grad(self, whole_card, shape, element):
        rows, *sizes = shape
        assert len(tiles.chunks(device.describe(whole_card.device), rows, sizes[1])) > 1
        self.assert_right_without_grad(
            mlp_arguments(whole_card.draw(), (rows,), *sizes, element)[:4]
        )

    @pytest.mark.gpu
    @pytest.mark.parametrize("activation", ACTIVATIONS)
    @pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
    @pytest.mark.parametrize("shape", LARGE_SHAPES, ids=str)
    def test_large_shapes(self, cuda, shape, half, activation, monkeypatch):
        monkeypatch.setattr(self, "options", {"activation": activation})
        rows, *sizes = shape
        self.assert_right_with_and_without_grad(mlp_arguments(cuda.draw(), (rows,), *sizes, half))

    @pytest.mark.gpu
    @pytest.mark.parametrize("rows", [1, 16, 24, 64])
    @pytest.mark.parametrize("sizes", [(768, 3072), (2304, 9216), (4096, 14336)], ids=str)
    def test_decoding_real_models(self, cuda, rows, sizes):
        self.assert_right(mlp_arguments(cuda.draw(), (rows,), *sizes, torch.bfloat16))

    @pytest.mark.gpu
    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_large_shapes_in_any_layout(self, cuda, layout):
        for position in range(5):
            inputs = mlp_arguments(cuda.draw(), (5, 600), 56, 2120, torch.float16)
            inputs[position] = laid_out(inputs[position], layout)
            self.assert_right(inputs)

    @pytest.mark.gpu
    @pytest.mark.parametrize(
        "shape", [(16, 768, 3072), (8192, 768, 3072), (2900, 1608, 4040)], ids=str
    )
    def test_chained_calls_always_give_the_same_bits(self, cuda, shape):
        """Each call reads what the one before has just written. A race would show as a change."""
        rows, *sizes = shape
        x, *weights, grad = mlp_arguments(cuda.draw(), (rows,), *sizes, torch.bfloat16)

        def chain(between):
            values = x
            for _ in range(3):
                values = kz.gated_mlp(values, *weights)
                between()
            return (values.detach(), *torch.autograd.grad(values, [x, *weights], grad))

        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda.synchronize()
            expected = chain(torch.cuda.synchronize)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                results = chain(lambda: None)
            for _ in range(100):
                graph.replay()
                assert all(map(torch.equal, results, expected))

    @pytest.mark.gpu
    def test_chunks_never_overtake_each_other(self, cuda):
        """Each chunk overwrites the hidden values that the GEMM before it reads."""
        *tensors, _ = mlp_arguments(cuda.draw(), (16384,), 768, 3072, torch.bfloat16, grad=False)
        sizes = tiles.chunks(device.describe(cuda.device), 16384, 3072)
        expected = torch.cat([kz.gated_mlp(x, *tensors[1:]) for x in tensors[0].split(sizes)])
        kz.gated_mlp(*tensors)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = [kz.gated_mlp(*tensors) for _ in range(3)]
        for _ in range(100):
            graph.replay()
            assert all(result.equal(expected) for result in results)

    @pytest.mark.gpu
    def test_both_launch_routes_give_the_same_bits_with_descriptors(self, cuda, monkeypatch):
        results = []
        for route in ("public", "direct"):
            monkeypatch.setenv("KERNELZOO_LAUNCHER", route)
            forget_plans()
            draws = [
                mlp_arguments(cuda.draw(s), (3000,), 56, 2120, torch.float16) for s in range(3)
            ]
            results.append([self.runner()(*inputs) for inputs in draws])
        assert_same_bits(*results)

    @pytest.mark.gpu
    def test_a_descriptor_may_be_a_threads_first_use_of_cuda(self):
        script = """if True:
            import torch, kernelzoo as kz
            from concurrent.futures import ThreadPoolExecutor
            x = torch.randn(3000, 56, device="cuda").half().requires_grad_()
            shapes = [(2120, 56), (2120, 56), (56, 2120)]
            weights = [torch.randn(shape, device="cuda").half() / 9 for shape in shapes]
            first = kz.gated_mlp(x, *weights)
            first.backward(x.detach())
            assert ThreadPoolExecutor().submit(kz.gated_mlp, x, *weights).result().equal(first)
        """
        assert subprocess.run([sys.executable, "-c", script]).returncode == 0

    @pytest.mark.gpu
    def test_over_two_billion_elements(self, whole_card):
        few, repeats = 128, 2**31 // (128 * 4096) + 1
        x, *weights, grad = mlp_arguments(whole_card.draw(), (few,), 64, 4096, torch.bfloat16)
        oracle = self.oracle([x, *weights, grad])
        tiled = x.detach().repeat(repeats, 1).requires_grad_()
        y, grad_x, *sums = self.runner()(tiled, *weights, grad.repeat(repeats, 1))
        for rows in (slice(0, few), slice(-few, None)):
            oracle.judge((y[rows], grad_x[rows], *[total * 2**-12 for total in sums]))

    @pytest.mark.parametrize("rows", [3, 100])
    def test_weight_rows_gigabytes_apart(self, backend, rows):
        for position in (1, 2, 3):
            inputs = mlp_arguments(backend.draw(), (rows,), 16, 16, torch.float16)
            spread = (
                inputs[0].new_empty(2**31 + 512).as_strided((16, 16), (2**31 // 120 * 8 + 8, 1))
            )
            inputs[position] = spread.copy_(inputs[position].detach()).requires_grad_()
            self.assert_right(inputs)

    def test_down_weight_may_have_any_number_of_rows(self, backend):
        x, gate, up, down, grad = self.small(backend)
        self.assert_right([x, gate, up, down[:40].detach().requires_grad_(), grad[..., :40]])

    def test_no_intermediate_size(self, backend):
        self.assert_right(mlp_arguments(backend.draw(), (4,), 8, 0, torch.float16))

    @pytest.mark.parametrize("compiled", [False, True])
    def test_any_one_argument_may_be_all_that_trains(self, backend, compiled):
        torch.compiler.reset()
        function = torch.compile(kz.gated_mlp, backend="aot_eager") if compiled else None
        for trained in range(4):
            inputs = [
                t.detach().requires_grad_(i == trained) for i, t in enumerate(self.small(backend))
            ]
            self.assert_right(inputs, function)

    def test_nan_stays_in_its_token(self, backend):
        for rows in (15, 600):
            inputs = self.arguments(backend.draw(), (rows,), 96, torch.float16)
            inputs[0].detach()[7, 3] = math.nan
            for result in self.runner()(*inputs)[:2]:
                assert result.isnan().any(-1).nonzero().flatten().tolist() == [7]

    def test_autocast_casts_as_it_does_for_linear_layers(self, backend):
        *tensors, grad = self.small(backend, torch.float32)
        with pytest.raises(TypeError, match="gate_weight has dtype torch.float32; expected"):
            kz.gated_mlp(tensors[0].half(), *tensors[1:])
        with torch.autocast(backend.device.type, torch.float16):
            result = kz.gated_mlp(*tensors)
        halves = [tensor.detach().half().requires_grad_() for tensor in tensors]
        expected, *grads = self.runner()(*halves, grad.half())
        assert_same_bits(result, expected)
        assert_same_bits(
            torch.autograd.grad(result, tensors, grad.half()), [g.float() for g in grads]
        )

    def test_backward_under_autocast_keeps_the_forward_dtype(self, backend):
        *tensors, grad = inputs = self.small(backend, torch.float32)
        result = kz.gated_mlp(*tensors)
        with torch.autocast(backend.device.type, torch.float16):
            grads = torch.autograd.grad(result, tensors, grad)
        assert_same_bits(grads, self.runner()(*inputs)[1:])

    def test_nothing_is_kept_without_grad(self, backend):
        saved = []
        tensors = self.small(backend)[:4]
        with torch.no_grad(), saved_tensors_hooks(saved.append, id):
            result = kz.gated_mlp(*tensors)
        assert (saved, result.grad_fn, result._base) == ([], None, None)

    def test_the_hidden_values_are_kept_only_for_the_down_weight(self, backend):
        for trained in (True, False):
            tensors, shapes = self.small(backend)[:4], []
            tensors[3].requires_grad_(trained)
            with saved_tensors_hooks(lambda t, seen=shapes: seen.append(t.shape), id):
                kz.gated_mlp(*tensors)
            assert ((15, 136) in shapes) == trained

    def test_a_retained_graph_then_a_last_backward(self, backend):
        """The last pass overwrites the saved projections, and no earlier one may."""
        for rows in (15, 600):
            *tensors, grad = self.arguments(backend.draw(), (rows,), 96, torch.float16)
            result = kz.gated_mlp(*tensors)
            kept = weakref.ref(result.grad_fn.saved_tensors[-1])
            first = torch.autograd.grad(result, tensors, grad, retain_graph=True)
            assert_same_bits(torch.autograd.grad(result, tensors, grad), first)
            assert kept() is None
            with pytest.raises(RuntimeError, match="a second time"):
                torch.autograd.grad(result, tensors, grad)

    def test_saved_tensors_may_come_back_in_another_layout(self, backend):
        inputs = self.small(backend)
        with saved_tensors_hooks(
            lambda t: t.cpu(), lambda t: laid_out(t.to(backend.device), "odd slice")
        ):
            outputs = self.runner()(*inputs)
        self.oracle(inputs).judge(outputs)

    @pytest.mark.parametrize("keep", [(False, False), (False, True), (True, False)], ids=str)
    def test_a_forward_pass_that_kept_too_little_can_still_be_differentiated(self, backend, keep):
        """As when a program exported under no_grad, or with frozen weights, is trained."""
        inputs = self.small(backend)
        traced = self.runner(lambda *tensors: self.custom_op(*tensors, "gelu_tanh", *keep)[0])
        assert_same_bits(traced(*inputs), self.runner()(*inputs))

    def test_second_derivative_of_the_down_gradient_raises(self, backend):
        *tensors, grad = self.small(backend, torch.float32)
        (down,) = torch.autograd.grad(kz.gated_mlp(*tensors), tensors[3], grad, create_graph=True)
        with pytest.raises(RuntimeError, match="kernelzoo"):
            down.sum().backward()


@pytest.mark.parametrize(
    ("capability", "shapes", "dtype", "activation", "expected"),
    [
        (80, [(16, 768, 3072), (64, 768, 9216)], torch.bfloat16, "silu", "projection_fwd"),
        (90, [(16, 768, 3072), (16, 2304, 9216)], torch.bfloat16, "gelu_tanh", "down_projection"),
        (90, [(24, 512, 2048), (64, 2304, 14336)], torch.bfloat16, "silu", "down_projection"),
        (
            90,
            [(2048, 768, 3072), (256, 768, 3072)],
            torch.bfloat16,
            "gelu_tanh",
            "projection_fwd_tma",
        ),
        (90, [(8192, 768, 3072)], torch.bfloat16, "gelu_tanh", "input_gradient_tma"),
        (90, [(2900, 1608, 4040)], torch.float16, "gelu", "projection_bwd_tma"),
    ],
)
@pytest.mark.thorough("80", "silu", "gelu")
def test_real_sizes_compile_well(capability, shapes, dtype, activation, expected):
    launches = offline_gpu.in_subprocess(capability, launch_shapes, shapes, dtype, activation)
    assert any(expected in launch.name for launch in launches)
    for launch in launches:
        assert (launch.spilled_bytes, launch.serialised) == (0, False), launch.name
        if launch.name.endswith("_tma"):
            assert "wgmma.mma_async.sync.aligned.m64n" in launch.ptx
            assert "cp.async.bulk.tensor" in launch.ptx
        elif "projection" in launch.name:
            assert "cp.async.cg" in launch.ptx, "16-byte loads"


def test_without_hopper_many_tokens_go_to_cublas():
    launches = offline_gpu.in_subprocess(80, launch_shapes, [(600, 96, 136)], torch.float16, "silu")
    assert [launch.name for launch in launches] == ["gated_fwd", "gated_bwd", "gated_fwd"]


@pytest.mark.parametrize("sm_count", [2, 108, 132])
def test_chunks_cover_the_rows_and_bound_the_buffer(sm_count):
    card = device.Device(0, 90, sm_count, 227 << 10)
    for rows in [0, 1, *range(100, 300_000, 977)]:
        for width in (0, 8, 3072, 28672):
            sizes = tiles.chunks(card, rows, width)
            assert sum(sizes) == rows
            assert len(set(sizes)) <= 2
            if len(sizes) > 1:
                assert max(sizes) <= min(0.72 * rows, 3 * min(sizes))
            assert max(sizes) * width < 256 << 20


def _described_calls(route):
    os.environ["KERNELZOO_LAUNCHER"] = route
    draw = Draw(torch.device("cpu"))
    weights = mlp_arguments(draw, (0,), 64, 128, torch.float16, grad=False)[1:4]
    xs = draw.normal(2, 600, 64, dtype=torch.float16)
    for x in (xs[0], xs[0], xs[1], xs[0]):
        kz.gated_mlp(x, *weights)


@pytest.mark.parametrize("route", ["direct", "public"])
def test_descriptors_follow_their_tensors_on_both_routes(route):
    launches = offline_gpu.in_subprocess(90, _described_calls, route)
    calls = [launch.arguments for launch in launches if launch.name.endswith("_tma")]
    # A descriptor is five arguments. Those of x and the weights come first, then the buffer's.
    first, again, moved, back = [(*call[:21], call[21][1:], *call[22:]) for call in calls]
    assert first == again == back
    assert moved[6] == (first[6][0] + 600 * 64 * 2, *first[6][1:])
    assert moved[7:] == first[7:]
