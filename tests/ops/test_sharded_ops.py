"""Each op on DTensors, against the same op on whole tensors."""

import itertools
from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import kernelzoo as kz
from kernelzoo_bench.case import Draw

from . import fp8_blocks, fp8_layers
from .moe_layers import layer, with_biases
from .ranks import COUNTS, DEVICE, check_on_ranks

WHOLE = Replicate()


def normal(*shape, seed=0):
    return Draw(torch.device(DEVICE), seed + sum(shape)).normal(*shape, dtype=torch.float32)


def labels(*shape, below):
    target = Draw(torch.device(DEVICE)).integers(*shape, below=below)
    return target.where(target % 4 > 0, -100)


def spread(tensor, mesh, *placements):
    return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def results(op, tensors, differentiable):
    leaves = [t.detach().requires_grad_(i < differentiable) for i, t in enumerate(tensors)]
    outputs = op(*leaves)
    outputs = [whole(o.float()) for o in (outputs if isinstance(outputs, tuple) else [outputs])]
    if differentiable:
        sum((o * normal(*o.shape, seed=5)).sum() for o in outputs).backward()
    return [o.detach() for o in outputs] + [whole(t.grad) for t in leaves[:differentiable]]


def assert_alike(op, tensors, placements, mesh, differentiable=None):
    """A placement of None leaves a tensor plain. Several dimensions of a mesh take a tuple."""
    count = len(tensors) if differentiable is None else differentiable
    sharded = [
        t if p is None else spread(t, mesh, *(p if isinstance(p, tuple) else [p]))
        for t, p in zip(tensors, placements, strict=True)
    ]
    found, expected = results(op, sharded, count), results(op, tensors, count)
    for ours, theirs in zip(found, expected, strict=True):
        size = float(theirs.nan_to_num().abs().max())  # Ranks add in another order.
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 * size, equal_nan=True)


def norms(mesh):
    x, residual, weight = normal(3, 7, 16), normal(3, 7, 16, seed=1), normal(16)
    for of_x, of_weight in itertools.product(
        (Shard(0), Shard(1), Shard(2)), (WHOLE, Shard(0), None)
    ):
        assert_alike(kz.rms_norm, [x, weight], [of_x, of_weight], mesh)
        assert_alike(kz.add_rms_norm, [x, residual, weight], [of_x, Shard(1), of_weight], mesh)
    share = DTensor.from_local(x / mesh.size(), mesh, [Partial()])
    torch.testing.assert_close(whole(kz.rms_norm(share, weight)), kz.rms_norm(x, weight))
    rows = [spread(tensor, mesh, Shard(1)) for tensor in (x.clone(), residual.clone())]
    with CommDebugMode() as exchanges:
        kz.fused_add_rmsnorm(*rows, weight)
    kz.fused_add_rmsnorm(x, residual, weight)
    torch.testing.assert_close([*map(whole, rows)], [x, residual])
    assert exchanges.get_total_counts() == 0
    with pytest.raises(ValueError, match="residual is no DTensor; expected"):
        kz.fused_add_rmsnorm(rows[0], residual, weight)


def mlps(mesh):
    for placement in (Shard(0), Shard(1)):
        assert_alike(kz.swiglu, [normal(5, 18), normal(5, 18, seed=1)], [placement, WHOLE], mesh)
    tensors = [normal(2, 5, 16), normal(22, 16) / 4, normal(22, 16, seed=1) / 4, normal(16, 22)]
    by_width = [Shard(0), Shard(0), Shard(1)]
    for placements in ([WHOLE, *by_width], [Shard(1), *by_width], [Shard(1), WHOLE, WHOLE, None]):
        assert_alike(kz.gated_mlp, tensors, placements, mesh)


def rotary(mesh):
    tensors = [normal(2, 4, 6, 8), normal(2, 2, 6, 8), normal(1, 6, 8), normal(1, 6, 8, seed=1)]
    for axis in range(4):
        assert_alike(kz.rope, tensors, [Shard(axis), Shard(axis), None, WHOLE], mesh, 2)


OPTIONS = [
    {},
    {"reduction": "sum", "softcap": 2.0, "z_loss": 0.1},
    {"reduction": "none", "label_smoothing": 0.2},
]


def losses(mesh):
    # With three classes, one of four ranks has none.
    for classes, options in itertools.product((37, 3), OPTIONS):
        logits, target = normal(2, 5, classes) * 3, labels(2, 5, below=classes)
        op = partial(kz.cross_entropy, weight=normal(classes).abs(), **options)
        for placement in (Shard(2), Shard(1)):
            assert_alike(op, [logits, target], [placement, None], mesh, 1)
    assert_alike(kz.cross_entropy, [logits, target * 0 - 100], [Shard(2), None], mesh, 1)


def head(x, weight, bias, target, **options):
    return kz.linear_cross_entropy(x, weight, target, bias=bias, **options)


def heads(mesh):
    for rows, options in itertools.product((5, 2100), OPTIONS):  # One chunk, and several.
        tensors = [normal(2, rows, 8), normal(37, 8), normal(37), labels(2, rows, below=37)]
        op = partial(head, **options)
        for placements in ([None, Shard(0), Shard(0), None], [Shard(1), WHOLE, None, Shard(1)]):
            assert_alike(op, tensors, placements, mesh, 3)
    tensors[3] = tensors[3] * 0 - 100
    for placements in ([None, Shard(0), Shard(0), None], [Shard(1), WHOLE, None, Shard(1)]):
        assert_alike(head, tensors, placements, mesh, 3)


def logprobs(mesh):
    def op(x, weight, bias, target):
        return kz.linear_logprobs(x, weight, target, bias=bias, temperature=0.7)

    tensors = [normal(2, 5, 8), normal(37, 8), normal(37), labels(2, 5, below=37)]
    for placements in ([None, Shard(0), Shard(0), None], [Shard(1), WHOLE, None, Shard(1)]):
        for trained in (1, 3):
            assert_alike(op, tensors, placements, mesh, trained)


def no_logits_travel(mesh):
    x, target = spread(normal(10, 8), mesh, WHOLE).requires_grad_(), labels(10, below=999)
    weight, sizes = spread(normal(999, 8), mesh, Shard(0)).requires_grad_(), []

    class Sizes(CommDebugMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "c10d" in function.name():
                sizes.append(args[0].numel())
            return super().__torch_dispatch__(function, types, args, kwargs)

    with Sizes():
        kz.linear_cross_entropy(x, weight, target).backward()
    assert max(sizes, default=0) <= x.numel()
    assert weight.grad.placements == (Shard(0),)


def two_mesh_dimensions(mesh):
    grid = init_device_mesh(DEVICE, (max(1, mesh.size() // 2), min(2, mesh.size())))
    rows, columns = (Shard(0), WHOLE), (WHOLE, Shard(0))
    tensors = [normal(4, 5, 8), normal(37, 8), normal(37), labels(4, 5, below=37)]
    assert_alike(head, tensors, [rows, columns, columns, rows], grid, 3)
    tensors = [normal(4, 5, 8), normal(22, 8), normal(22, 8, seed=1), normal(8, 22)]
    assert_alike(kz.gated_mlp, tensors, [rows, columns, columns, (WHOLE, Shard(1))], grid)
    with pytest.raises(ValueError, match="expected one mesh"):
        kz.rms_norm(spread(normal(4, 8), mesh, Shard(0)), spread(normal(8), grid, WHOLE, WHOLE))


def fp8_and_experts(mesh):
    draw = Draw(torch.device(DEVICE))
    assert_alike(partial(kz.quantize_fp8, granularity="row"), [normal(7, 32)], [Shard(0)], mesh, 0)
    named = fp8_blocks.arguments(draw, "residual", leading=(4, 5))
    rows = {name: spread(named[name], mesh, Shard(0)) for name in ("x", "residual")}
    expected = kz.fp8_ffn_residual(**named).clone()
    torch.testing.assert_close(whole(kz.fp8_ffn_residual(**named | rows)), expected)
    for op, (x, *weights) in [
        (kz.fp8_linear, fp8_layers.linear_inputs(draw, (5, 3), 144, 40)),
        (kz.fp8_gated_mlp, fp8_layers.mlp_inputs(draw, (5, 3), 144, 40)),
    ]:
        for axis in (0, 2):
            out = op(spread(x, mesh, Shard(axis)), *weights)
            torch.testing.assert_close(whole(out), op(x, *weights))
    named = layer(draw, 9, 2, 7, 144, 32, "none", torch.float32)
    for split in (("w1", "w2"), ("hidden_states", "topk_ids")):
        sharded = {name: spread(named[name], mesh, Shard(0)) for name in split}
        torch.testing.assert_close(whole(kz.fused_moe(**named | sharded)), kz.fused_moe(**named))
    named = with_biases(named)
    ids, rows = named.pop("topk_ids"), Shard(0)

    def experts(x, w1, w2, weights, w1_bias, w2_bias):
        return kz.fused_moe(x, w1, w2, weights, ids, w1_bias=w1_bias, w2_bias=w2_bias)

    for placements in ([None, rows, rows, None, rows, None], [rows, WHOLE, None, rows, None, None]):
        assert_alike(experts, [*named.values()], placements, mesh)


def adamw(mesh):
    shapes, placements = [(7, 5), (1, 4), (6,)], [Shard(0), Shard(0), WHOLE]
    plain = [torch.nn.Parameter(normal(*shape)) for shape in shapes]
    sharded = [
        torch.nn.Parameter(spread(param.clone(), mesh, placement))
        for param, placement in zip(plain, placements, strict=True)
    ]
    theirs, ours = torch.optim.AdamW(plain, lr=0.1), kz.optim.AdamW(sharded, lr=0.1, fused=True)
    for step in range(3):
        for param, twin in zip(plain, sharded, strict=True):
            param.grad = normal(*param.shape, seed=step + 1)
            twin.grad = DTensor.from_local(param.grad / mesh.size(), mesh, [Partial()])
        theirs.step()
        ours.step()
        ours.load_state_dict(ours.state_dict())
    torch.testing.assert_close([*map(whole, sharded)], plain)
    assert [ours.state[p]["exp_avg"].placements for p in sharded] == [(p,) for p in placements]


CHECKS = [
    norms,
    mlps,
    rotary,
    losses,
    heads,
    logprobs,
    no_logits_travel,
    two_mesh_dimensions,
    fp8_and_experts,
    adamw,
]


@pytest.mark.parametrize("count", COUNTS)
def test_ranks_agree_with_one(count):
    check_on_ranks(count, CHECKS)
