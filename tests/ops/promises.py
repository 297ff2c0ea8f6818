"""What every op promises. An op joins by subclassing, and saying how to call it."""

import itertools
import math
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from kernelzoo.runtime.plans import forget_plans
from kernelzoo_bench.case import Case, Draw
from kernelzoo_bench.measure.accuracy import Oracle

from . import offline_gpu

SENTINEL = 77.0


def _sliced(tensor, before, after):
    width = tensor.shape[-1]
    whole = tensor.new_full((*tensor.shape[:-1], before + width + after), SENTINEL)
    return whole[..., before : before + width].copy_(tensor)


def _swapped(tensor, first, second):
    if tensor.dim() < 2:
        return tensor.clone()
    return tensor.transpose(first, second).contiguous().transpose(first, second)


LAYOUTS = {
    "dense": lambda t: t.clone(),
    "column slice": lambda t: _sliced(t, t.shape[-1], t.shape[-1]),
    "odd slice": lambda t: _sliced(t, 1, 2),
    "unaligned": lambda t: _sliced(t.flatten(), 1, 0).view(t.shape),
    "every other column": lambda t: t.new_full((*t.shape, 2), SENTINEL)[..., 0].copy_(t),
    "leading axes swapped": lambda t: _swapped(t, 0, 1),
    "column major": lambda t: _swapped(t, -1, -2),
}


def laid_out(tensor, layout):
    return LAYOUTS[layout](tensor.detach()).requires_grad_(tensor.requires_grad)


def storage_of(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def without_hopper(monkeypatch):
    """Run as an older GPU would: on the plain Triton kernels, and without PDL."""
    monkeypatch.setattr("kernelzoo.runtime.device.Device.pdl", False)
    monkeypatch.setattr("kernelzoo.runtime.architectures._FOLDERS", {})


class Passing(TorchDispatchMode):
    """A mode that changes nothing, as a profiler's or a FLOP counter's."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


class OpPromises:
    op = None
    reference = None
    custom_op = None
    names = ()
    """The tensor arguments, in order."""
    options = {}
    """Keyword arguments for both `op` and `reference`."""
    bad_options = ()
    """(name, value) pairs that must be refused."""
    overwrites = ()
    output_grads = 0
    architectures = (80, 90)
    widths = ()
    """Widths that between them reach every kernel and every kind of tile."""

    def arguments(self, draw, leading, width, dtype):
        """Return the tensor arguments, then one gradient for each differentiable output."""
        raise NotImplementedError

    def custom_op_arguments(self, tensors):
        raise NotImplementedError

    def runner(self, function=None):
        """All outputs, then all gradients, as a function of `arguments`."""
        case = Case(
            inputs=None,
            ours=None,
            reference=None,
            bytes_moved=0,
            overwrites=self.overwrites,
            output_grads=self.output_grads,
        )
        return case.runner(function or partial(self.op, **self.options))

    def oracle(self, inputs):
        return Oracle(self.runner(partial(self.reference, **self.options)), inputs)

    def assert_right(self, inputs, function=None):
        oracle = self.oracle(inputs)
        oracle.judge(self.runner(function)(*inputs))

    def small(self, backend, dtype=torch.float16, seed=0):
        return self.arguments(backend.draw(seed), (3, 5), 96, dtype)

    def test_error_is_within_twice_eager(self, backend, dtype):
        for width in self.widths:
            self.assert_right(self.arguments(backend.draw(), (5,), width, dtype))

    @pytest.mark.thorough("interpreter")
    def test_many_rows(self, backend, dtype):
        for rows, width in [(20011, 24), (989, 111), (20011, 1000), (989, 5120)]:
            rows //= 1 if backend.name == "cuda" else 66
            self.assert_right(self.arguments(backend.draw(), (rows,), width, dtype))

    @pytest.mark.parametrize("seed", range(20))
    def test_any_shapes_and_strides(self, backend, seed):
        pick = random.Random(seed)
        leading = [pick.randint(1, 6) for _ in range(pick.randint(0, 3))]
        width = pick.choice([pick.randint(8, 64), pick.randint(8, 700), 64, 512, 2048])
        inputs = self.arguments(backend.draw(seed), leading, width, pick.choice(backend.dtypes))
        self.assert_right([laid_out(tensor, pick.choice(list(LAYOUTS))) for tensor in inputs])

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_writes_only_what_it_says(self, backend, layout):
        inputs = [laid_out(tensor, layout) for tensor in self.small(backend)]
        before = [storage_of(tensor).clone() for tensor in inputs]
        self.assert_right(inputs)
        for position, (tensor, old) in enumerate(zip(inputs, before, strict=True)):
            if position in self.overwrites:
                old.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(tensor)
            assert_same_bits(storage_of(tensor), old)

    def test_alignment_may_change_between_calls(self, backend):
        for layout in ("dense", "dense", "unaligned", "dense"):
            self.assert_right([laid_out(tensor, layout) for tensor in self.small(backend)])

    @pytest.mark.parametrize(("leading", "width"), [((3, 0), 2520), ((0,), 8), ((4,), 0)])
    def test_empty(self, backend, leading, width):
        self.assert_right(self.arguments(backend.draw(), leading, width, torch.float16))
        self.assert_right(self.small(backend))

    def test_rows_over_two_billion_elements_apart(self, backend):
        inputs = self.arguments(backend.draw(), (3,), 64, torch.float16)
        spread = inputs[0].new_empty(2**31 + 128).as_strided((3, 64), (2**30 + 16, 1))
        inputs[0] = spread.copy_(inputs[0].detach()).requires_grad_(inputs[0].requires_grad)
        self.assert_right(inputs)

    def test_same_inputs_give_same_bits(self, backend):
        rows = 3001 if backend.name == "cuda" else 40
        make = partial(self.arguments, leading=(rows,), width=1000, dtype=torch.float16)
        first = self.runner()(*make(backend.draw()))
        for _ in range(3):
            assert_same_bits(self.runner()(*make(backend.draw())), first)

    def test_inference_mode(self, backend):
        with torch.inference_mode():
            tensors = [t.detach() for t in self.small(backend)[: len(self.names)]]
            expected = self.reference(*tensors, **self.options)
            result = self.op(*tensors, **self.options)
        got = tuple(tensors[i] for i in self.overwrites) if result is None else result
        torch.testing.assert_close(got, expected, rtol=2e-3, atol=1e-5)

    def test_opcheck(self, backend):
        arguments = self.custom_op_arguments(self.small(backend, torch.float32)[: len(self.names)])
        assert set(torch.library.opcheck(self.custom_op, arguments).values()) == {"SUCCESS"}

    @pytest.mark.parametrize("dynamic", [False, True])
    @pytest.mark.thorough("interpreter")
    def test_compiles_whole_and_equals_eager(self, backend, dynamic):
        torch.compiler.reset()
        compiled = torch.compile(
            lambda *tensors: self.op(*tensors, **self.options), fullgraph=True, dynamic=dynamic
        )
        for rows in (4, 7):
            make = partial(self.arguments, leading=(2, rows), width=96, dtype=torch.float16)
            assert_same_bits(
                self.runner(compiled)(*make(backend.draw())), self.runner()(*make(backend.draw()))
            )

    def test_dispatch_modes_see_the_custom_op(self, backend):
        seen = []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                seen.append(function)
                return function(*args, **(kwargs or {}))

        tensors = self.small(backend)[: len(self.names)]
        with Watch():
            self.op(*tensors, **self.options)
        assert self.custom_op in seen

    def test_bad_arguments_are_named_before_anything_is_written(self, backend):
        good = dict(zip(self.names, self.small(backend), strict=False))
        before = {name: tensor.detach().clone() for name, tensor in good.items()}
        bad = list(self.bad_options)
        for name, tensor in good.items():
            bad += [(name, tensor.detach().to(d)) for d in (torch.int32, torch.float64)]
            bad += [(name, [1.0]), (name, None), (name, tensor[..., 1:]), (name, tensor.sum())]
            bad += [(name, tensor.to("meta"))]
        for name, value in bad:
            with pytest.raises((ValueError, TypeError), match=r"; expected ") as raised:
                self.op(**(good | self.options | {name: value}))
            assert name in str(raised.value)
        assert_same_bits(good, before)

    def launch_everything(self):
        for dtype, width in [(torch.float32, self.widths[0])] + [
            (torch.bfloat16, width) for width in self.widths
        ]:
            for rows in (40, 600) if width <= 8192 else (40,):
                self.runner()(*self.arguments(Draw(torch.device("cpu")), (rows,), width, dtype))

    @pytest.mark.parametrize("capability", [80, 90])
    @pytest.mark.thorough("80")
    def test_compiles_for_the_gpu(self, capability):
        if capability not in self.architectures:
            pytest.skip("the op does not support this architecture")
        launches = offline_gpu.in_subprocess(capability, self.launch_everything)
        assert launches
        for launch in launches:
            assert f".target sm_{capability}" in launch.ptx
            assert (launch.spilled_bytes, launch.serialised) == (0, False), launch.name
            # A kernel that starts early and does not wait would read stale data.
            assert ("griddepcontrol.wait" in launch.ptx) == launch.pdl
            assert capability >= 90 or not launch.pdl

    @pytest.mark.gpu
    def test_over_two_billion_elements(self, whole_card):
        few, repeats = 8, 2**31 // (8 * 4096) + 1
        inputs = self.arguments(whole_card.draw(), (few,), 4096, torch.bfloat16)
        tiled = [
            t.detach().repeat(repeats, 1).requires_grad_(t.requires_grad) if t.dim() == 2 else t
            for t in inputs
        ]
        oracle = self.oracle(inputs)
        outputs = self.runner()(*tiled)
        # What is summed over rows grows by the number of repeats, about 2**16.
        for rows in (slice(0, few), slice(-few, None)):
            oracle.judge(tuple(o[rows] if o.dim() == 2 else o * 2**-16 for o in outputs))

    @pytest.mark.gpu
    def test_never_waits_for_the_gpu(self, cuda):
        inputs = self.small(cuda)
        oracle = self.oracle(inputs)
        torch.cuda.set_sync_debug_mode("error")
        try:
            outputs = self.runner()(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        oracle.judge(outputs)

    @pytest.mark.gpu
    def test_graph_replay_on_the_current_stream(self, cuda):
        """A launch on any other stream would be missing from the graph."""
        for rows, width in itertools.product((5, 600), self.widths):
            make = partial(self.arguments, leading=(rows,), width=width, dtype=torch.float16)
            self.runner()(*make(cuda.draw()))
            inputs, fresh = make(cuda.draw()), make(cuda.draw(1))
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                outputs = self.runner()(*inputs)
            for output in outputs:
                output.fill_(math.nan)
            for tensor, value in zip(inputs, fresh, strict=True):
                tensor.detach().copy_(value.detach())
            graph.replay()
            self.oracle(fresh).judge(outputs)

    @pytest.mark.gpu
    def test_public_triton_route_gives_the_same_bits(self, cuda, monkeypatch):
        results = []
        for route in ("public", "direct"):
            monkeypatch.setenv("KERNELZOO_LAUNCHER", route)
            forget_plans()
            results.append([self.runner()(*self.small(cuda, seed=seed)) for seed in range(3)])
        assert_same_bits(*results)

    @pytest.mark.gpu
    def test_without_hopper_features(self, cuda, monkeypatch):
        without_hopper(monkeypatch)
        forget_plans()
        for rows, width in itertools.product((5, 600), self.widths):
            self.assert_right(self.arguments(cuda.draw(), (rows,), width, torch.bfloat16))
        forget_plans()

    @pytest.mark.gpu
    def test_runs_on_the_tensors_device(self):
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
        with torch.cuda.device(0):
            for _ in range(2):
                self.assert_right(
                    self.arguments(Draw(torch.device("cuda:1")), (5,), 96, torch.float16)
                )
            assert torch.cuda.current_device() == 0


class DifferentiablePromises(OpPromises):
    def outputs(self, inputs):
        result = self.op(*inputs[: len(self.names)], **self.options)
        return result if isinstance(result, tuple) else (result,)

    def test_under_autocast(self, backend):
        inputs = self.small(backend)
        expected = self.runner()(*inputs)
        with torch.autocast(backend.device.type, torch.float16):
            assert_same_bits(self.runner()(*inputs), expected)

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_under_checkpointing(self, backend, reentrant):
        inputs, count = self.small(backend), len(self.names)
        expected = self.runner()(*inputs)[self.output_grads :]
        outputs = checkpoint(lambda *t: self.outputs(t), *inputs[:count], use_reentrant=reentrant)
        torch.autograd.backward(outputs, inputs[count:])
        assert_same_bits([tensor.grad for tensor in inputs[:count]], expected)

    def test_recomputes_alike_when_a_mode_comes_or_goes(self, backend):
        for modes in ((nullcontext, Passing), (Passing, nullcontext)):
            inputs, count = self.small(backend), len(self.names)
            expected = self.runner()(*inputs)[self.output_grads :]
            with modes[0]():
                outputs = checkpoint(
                    lambda *t: self.outputs(t), *inputs[:count], use_reentrant=False
                )
            with modes[1]():
                torch.autograd.backward(outputs, inputs[count:])
            assert_same_bits([tensor.grad for tensor in inputs[:count]], expected)

    def test_function_transforms(self, backend):
        inputs, count = self.small(backend, torch.float32), len(self.names)
        primals, grads = [t.detach() for t in inputs[:count]], tuple(inputs[count:])
        expected = self.runner()(*inputs)

        def weighted(*tensors):
            return sum((o * g).sum() for o, g in zip(self.outputs(tensors), grads, strict=True))

        outputs, pull_back = torch.func.vjp(lambda *t: self.outputs(t), *primals)
        torch.testing.assert_close((*outputs, *pull_back(grads)), tuple(expected))
        pair = [torch.stack([tensor, tensor]) for tensor in primals]
        found = torch.func.vmap(torch.func.grad(weighted, tuple(range(count))))(*pair)
        torch.testing.assert_close([each[1] for each in found], [*expected[len(grads) :]])

    def test_forward_mode_raises_rather_than_giving_zeros(self, backend):
        x, *others = [t.detach() for t in self.small(backend)[: len(self.names)]]
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            torch.func.jvp(lambda x: self.outputs([x, *others]), (x,), (x,))
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
            self.outputs([forward_ad.make_dual(x, x), *others])

    def test_second_backward_accumulates(self, backend):
        inputs, count = self.small(backend), len(self.names)
        once = self.runner()(*inputs)[self.output_grads :]
        outputs = self.outputs(inputs)
        for _ in range(2):
            torch.autograd.backward(outputs, inputs[count:], retain_graph=True)
        assert_same_bits([tensor.grad for tensor in inputs[:count]], [2 * grad for grad in once])

    def test_any_argument_may_be_frozen(self, backend):
        for frozen in range(len(self.names)):
            inputs = self.small(backend)
            inputs[frozen].requires_grad_(False)
            self.assert_right(inputs)

    def test_broadcast_gradients(self, backend):
        inputs, count = self.small(backend), len(self.names)
        for pick in (lambda g: g[0, 0].expand_as(g), lambda g: g[0, 0, 0].expand_as(g)):
            self.assert_right([*inputs[:count], *map(pick, inputs[count:])])

    def test_second_derivative_raises_rather_than_being_zero(self, backend):
        inputs, count = self.small(backend, torch.float32), len(self.names)
        grads = torch.autograd.grad(
            self.outputs(inputs), inputs[0], inputs[count:], create_graph=True
        )
        with pytest.raises(RuntimeError, match="kernelzoo"):
            grads[0].sum().backward()
