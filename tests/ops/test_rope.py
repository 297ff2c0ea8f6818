import pytest
import torch

import kernelzoo as kz
from benchmarks.references import rotary as reference
from kernelzoo_bench.case import Draw
from kernelzoo_bench.measure.accuracy import Oracle

from . import offline_gpu
from .promises import LAYOUTS, assert_same_bits, laid_out, storage_of


def case(draw, dtype=torch.float16, batch=2, heads=(5, 3), positions=3, width=24, tables=None):
    """Return q, k, cos, sin and the two gradients. The halves of each table differ."""
    q, k, grad_q, grad_k = (
        draw.normal(batch, positions, count, width, dtype=dtype).transpose(1, 2)
        for count in heads * 2
    )
    cos, sin = (draw.normal(tables or batch, positions, width, dtype=dtype) for _ in range(2))
    return [q.requires_grad_(), k.requires_grad_(), cos, sin, grad_q, grad_k]


def both_passes(rope):
    def run(q, k, cos, sin, *grads):
        outputs = rope(q, k, cos, sin)
        return *(o.detach() for o in outputs), *torch.autograd.grad(outputs, (q, k), grads)

    return run


def assert_right(inputs):
    Oracle(both_passes(reference.rope), inputs).judge(both_passes(kz.rope)(*inputs))


@pytest.mark.parametrize(
    "sizes",
    [
        {"heads": (32, 8), "width": 128, "tables": 1},
        {"heads": (9, 3), "width": 64, "batch": 1},
        {"heads": (1, 1), "width": 2, "positions": 1},
        {"heads": (2, 1), "width": 2200},
        {"positions": 0},
        {"heads": (2, 0)},
    ],
    ids=str,
)
def test_error_is_within_twice_eager(backend, dtype, sizes):
    assert_right(case(backend.draw(), dtype, **sizes))


@pytest.mark.parametrize(("width", "rotated"), [(256, 64), (128, 96), (24, 2), (26, 10)])
def test_narrow_tables_rotate_only_the_first_columns(backend, dtype, width, rotated):
    q, k, cos, sin, *grads = case(backend.draw(), dtype, width=width)
    inputs = [q, k, cos[..., :rotated], sin[..., :rotated], *grads]
    assert_right(inputs)
    found = both_passes(kz.rope)(*inputs)
    assert_same_bits(*([t[..., rotated:] for t in each] for each in (found, (q, k, *grads))))


def test_function_transforms(backend):
    q, k, cos, sin, *grads = inputs = case(backend.draw())
    outputs, pull_back = torch.func.vjp(lambda q, k: kz.rope(q, k, cos, sin), q, k)
    assert_same_bits((*outputs, *pull_back(tuple(grads))), both_passes(kz.rope)(*inputs))
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda q: kz.rope(q, k, cos, sin), (q,), (q,))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_and_nothing_overwritten(backend, layout):
    inputs = [laid_out(tensor, layout) for tensor in case(backend.draw())]
    before = [storage_of(tensor).clone() for tensor in inputs]
    for _ in range(2):
        assert_right(inputs)
    assert_same_bits([storage_of(tensor) for tensor in inputs], before)


def test_heads_over_two_billion_elements_apart(backend):
    q, *others = case(backend.draw(), batch=1, heads=(3, 1), positions=1)
    spread = q.new_empty(2**31 + 128).as_strided(q.shape, (0, 2**30 + 16, 0, 1))
    assert_right([spread.copy_(q.detach()).requires_grad_(), *others])


def test_fp32_tables_promote_as_in_transformers(backend):
    q, k, *others = case(backend.draw())
    assert_right([q, k, *(tensor.float() for tensor in others)])


def test_second_derivative(backend):
    def twice(rope):
        q, k, cos, sin, *_ = case(backend.draw(), torch.float32)
        loss = sum(output.pow(3).sum() for output in rope(q, k, cos, sin))
        first = torch.autograd.grad(loss, (q, k), create_graph=True)
        return torch.autograd.grad(sum(g.sum() for g in first), (q, k))

    torch.testing.assert_close(twice(kz.rope), twice(reference.rope), rtol=1e-4, atol=1e-4)


def test_opcheck_and_compile(backend):
    inputs = case(backend.draw(), torch.float32)
    arguments = (*inputs[:4], torch.float32, torch.float32, False)
    assert set(torch.library.opcheck(torch.ops.kernelzoo.rope, arguments).values()) == {"SUCCESS"}
    torch.compiler.reset()
    compiled = torch.compile(kz.rope, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_bits(both_passes(compiled)(*inputs), both_passes(kz.rope)(*inputs))


def test_bad_arguments_are_named(backend):
    good = dict(zip(("q", "k", "cos", "sin"), case(backend.draw()), strict=False))
    bad = [("sin", good["sin"].float()), ("cos", good["cos"].clone().requires_grad_())]
    for name, tensor in good.items():
        wrong = (None, tensor.double(), tensor[0], tensor[..., 1:], tensor.to("meta"))
        bad += [(name, value) for value in wrong]
    for name, value in bad:
        with pytest.raises(
            (ValueError, TypeError), match=f"{name}.*; expected |; expected .*{name}"
        ):
            kz.rope(**(good | {name: value}))


def launch_everything():
    both_passes(kz.rope)(*case(Draw(torch.device("cpu")), torch.bfloat16, heads=(32, 8), width=128))


def test_compiles_for_the_gpu():
    launches = offline_gpu.in_subprocess(90, launch_everything)
    assert len(launches) == 2
    for launch in launches:
        assert not launch.spilled_bytes
        assert "ld.global.v4" in launch.ptx
        assert "griddepcontrol.wait" in launch.ptx


@pytest.mark.gpu
def test_graph_replay(cuda):
    inputs, fresh = case(cuda.draw(), positions=700), case(cuda.draw(1), positions=700)
    both_passes(kz.rope)(*fresh)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = both_passes(kz.rope)(*inputs)
    for tensor, value in zip(inputs, fresh, strict=True):
        tensor.detach().copy_(value.detach())
    graph.replay()
    Oracle(both_passes(reference.rope), fresh).judge(outputs)
