"""Linear layers with and without adapters, against the same formula in fp64."""

from unittest import mock

import pytest
import torch
from torch.nn.functional import gelu, linear, silu

from kernelzoo.linear.normed import normed_block
from kernelzoo.linear.ops import linear_block
from kernelzoo.linear.records import Layer
from kernelzoo.norm.ops import add_rms_norm
from kernelzoo.runtime.plans import forget_plans

from . import offline_gpu

ACTIVATIONS = {"silu": silu, "gelu": gelu}


def make_layers(
    device, dtype, shapes, ranks, dropout=0.0, bias=False, wide=torch.float32, trained=False
):
    torch.manual_seed(0)

    def draw(*shape, dtype):
        return (torch.randn(shape, device=device) / shape[-1] ** 0.5).to(dtype)

    layers = []
    for place, ((rows, k), rank) in enumerate(zip(shapes, ranks, strict=True)):
        weight = draw(rows, k, dtype=dtype).requires_grad_(trained)
        base = weight, draw(rows, dtype=dtype) if bias else None
        if rank:
            a, b = (draw(*s, dtype=wide).requires_grad_() for s in ((rank, k), (rows, rank)))
            layers.append(Layer(*base, a, b, 0.5 + place, dropout))
        else:
            layers.append(Layer(*base))
    return layers


def masks_of(x, layers):
    """With an identity for an adapter, the op returns its own masks. They depend on the seed."""
    if not any(layer.dropout for layer in layers):
        return [1] * len(layers)
    width = max(layer.weight.shape[1] for layer in layers)
    eye, ones = torch.eye(width, device=x.device), x.new_ones((*x.shape[:-1], width)).float()
    torch.manual_seed(1)
    masks = linear_block(ones, [Layer(eye * 0, None, eye, eye, 1, own.dropout) for own in layers])
    return [mask[..., : own.weight.shape[1]] for mask, own in zip(masks, layers, strict=True)]


def formula(x, layers, activation, masks, dtype):
    def apply(x, layer, mask):
        y = linear(x, layer.weight.to(dtype), None if layer.bias is None else layer.bias.to(dtype))
        if layer.a is None:
            return y
        low = linear((x * mask).to(dtype), layer.a.to(dtype))
        return y + linear(low, layer.b.to(dtype)) * layer.scale

    first = [
        apply(x.to(dtype), *pair)
        for pair in zip(layers[: 2 if activation else 3], masks, strict=False)
    ]
    if not activation:
        return first
    return [apply(ACTIVATIONS[activation](first[0]) * first[1], layers[2], masks[2])]


def trains(tensor):
    return tensor is not None and tensor.requires_grad


def with_gradients(outputs, x, layers):
    torch.manual_seed(2)
    leaves = [t for t in (x, *(t for own in layers for t in own[:4])) if trains(t)]
    grads = [torch.randn(y.shape, device=y.device).to(x.dtype).to(y.dtype) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, grads)]


def check(x, layers, activation=None, block=linear_block):
    masks = masks_of(x, layers)
    torch.manual_seed(1)
    ours = with_gradients(block(x, layers, activation), x, layers)
    eager, exact = (
        with_gradients(formula(x, layers, activation, masks, dtype), x, layers)
        for dtype in (x.dtype, torch.float64)
    )
    for found, stock, truth in zip(ours, eager, exact, strict=True):
        assert (found.shape, found.dtype) == (stock.shape, stock.dtype)
        error, allowed = ((t.double() - truth).norm() for t in (found, stock))
        assert error <= max(2 * allowed, torch.finfo(x.dtype).eps * truth.norm())
    return ours


def inputs(device, dtype, *shape):
    return torch.randn(shape, device=device).to(dtype).requires_grad_()


def mlp_shapes(hidden, width):
    return [(width, hidden), (width, hidden), (hidden, width)]


RANKS = [(8, 8, 8), (3, 0, 70), (0, 16, 0), (0, 0, 4), (0, 0, 0)]


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("ranks", RANKS, ids=str)
@pytest.mark.parametrize("activation", [None, "silu"])
def test_any_ranks_on_any_layers(backend, dtype, activation, ranks, dropout):
    shapes = mlp_shapes(40, 72) if activation else [(72, 40), (21, 40), (24, 40)]
    layers = make_layers(backend.device, dtype, shapes, ranks, dropout, bias=not activation)
    check(inputs(backend.device, dtype, 2, 9, 40), layers, activation)


@pytest.mark.parametrize("activation", [None, "gelu"])
def test_strided_operands_and_split_k(backend, activation):
    shapes = mlp_shapes(300, 33) if activation else [(33, 300)]
    layers = make_layers(backend.device, torch.float16, shapes, [5] * len(shapes), wide=torch.half)
    layers = [Layer(*(t if t is None else t.mT.contiguous().mT for t in own[:4])) for own in layers]
    check(inputs(backend.device, torch.float16, 300, 131).T, layers, activation)


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("trained", ["x", "weight", "bias", "a", "b"])
def test_any_one_kind_of_tensor_may_train(backend, activation, trained):
    if activation and trained == "bias":
        pytest.skip("the MLP takes no biases")
    shapes = mlp_shapes(16, 24) if activation else [(24, 16)] * 3
    layers = make_layers(backend.device, torch.float16, shapes, (2, 2, 2), bias=not activation)
    for layer in layers:
        for name, tensor in zip(layer._fields, layer[:4], strict=False):
            if tensor is not None:
                tensor.requires_grad_(name == trained)
    x = inputs(backend.device, torch.float16, 7, 16).requires_grad_(trained == "x")
    check(x, layers, activation)


def test_dropout_masks_are_independent_and_keep_their_share():
    layers = make_layers("cpu", torch.float32, [(1, 256)] * 3, (1, 1, 1), dropout=0.3)
    masks = torch.stack(masks_of(torch.ones(512, 256), layers))
    assert masks.unique().tolist() == pytest.approx([0, 1 / 0.7])
    noise = masks - 1
    # Each of these is a mean of over 130,000 products of variance 0.18: 0.006 is five sigmas.
    squares = noise[:, ::2, ::2] * noise[:, 1::2, ::2] * noise[:, ::2, 1::2] * noise[:, 1::2, 1::2]
    products = noise[0] * noise[1], noise[:, 1:] * noise[:, :-1], noise[..., 1:] * noise[..., :-1]
    assert max(t.mean().abs() for t in (noise, squares, *products)) < 0.006
    assert noise.mean(1).abs().max() < 0.16 and noise.mean(2).abs().max() < 0.23


def kept_bytes(function):
    sizes = {}

    def pack(tensor):
        sizes[tensor.data_ptr()] = tensor.nbytes if len(tensor) == 100 else 0
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function()
    return sum(sizes.values())


@pytest.mark.parametrize(
    ("ranks", "columns"), [((4, 4, 4), 16 + 48 + 48), ((0, 0, 4), 48 + 16), ((0, 0, 0), 48)]
)
def test_keeps_no_hidden_values_and_no_input_of_frozen_layers(ranks, columns):
    layers = make_layers("cpu", torch.float32, mlp_shapes(16, 24), ranks)
    x = inputs("cpu", torch.float32, 100, 16)
    assert kept_bytes(lambda: linear_block(x, layers, "silu")) == 100 * 4 * columns


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("trained", [False, True])
def test_a_normed_block_is_its_steps_in_turn_and_a_kept_graph_serves_twice(
    backend, activation, trained
):
    shapes = mlp_shapes(16, 24) if activation else [(24, 16)] * 3
    layers = make_layers(backend.device, torch.float16, shapes, (4, 4, 4), trained=trained)
    sizes = (100, 16), (100, 16), (16,)
    x, update, weight = (inputs(backend.device, torch.float16, *shape) for shape in sizes)
    leaves = [x, update, weight, *(t for own in layers for t in own[:4] if trains(t))]
    normed, stream = add_rms_norm(update, x, weight)
    apart = stream, normed, *linear_block(normed, layers, activation)
    together = normed_block(x, update, (weight, 1e-6, 0.0), layers, activation)
    torch.testing.assert_close(together, apart, rtol=0, atol=0)
    for used in ((0, 2), (1, -1), (0, 1), (-1,)):
        first, second = (sum(own[i].sum() for i in used) for own in (apart, together))
        expected, *found = (
            torch.autograd.grad(y, leaves, retain_graph=True, materialize_grads=True)
            for y in (first, second, second)
        )
        torch.testing.assert_close(found, [expected] * 2, rtol=0, atol=0)
    for y in (first, second):
        tracked = torch.autograd.grad(y, leaves, create_graph=True, materialize_grads=True)
        torch.testing.assert_close(tracked, expected, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(tracked[0].sum(), x)


@pytest.mark.parametrize("activation", [None, "silu"])
def test_saved_tensors_may_come_back_in_another_layout(backend, activation):
    """Offloading hooks return dense copies, and PiSSA makes adapters that are transposed."""
    shapes = mlp_shapes(16, 24) if activation else [(24, 16)]
    layers = make_layers(backend.device, torch.float16, shapes, [4] * len(shapes))
    layers = [own._replace(a=own.a.T.contiguous().T, b=own.b.T.contiguous().T) for own in layers]
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
        check(inputs(backend.device, torch.float16, 7, 16), layers, activation)


def test_a_plain_layer_adds_its_bias_before_it_rounds():
    (layer,) = make_layers("cpu", torch.bfloat16, [(32, 64)], [0], bias=True)
    x = inputs("cpu", torch.bfloat16, 2, 9, 64)
    assert torch.equal(linear_block(x, [layer])[0], linear(x, *layer[:2]))


def test_an_unused_projection_gets_no_gradient():
    layers = make_layers("cpu", torch.float32, [(8, 8)] * 3, (0, 2, 0), trained=True)
    x = inputs("cpu", torch.float32, 4, 8)
    normed_block(x, None, (torch.ones(8), 1e-6, 0.0), layers)[2].sum().backward()
    grads = [t.grad for own in layers for t in own[:4] if trains(t)]
    assert [grad is None for grad in grads] == [False, True, True, True, True]


@pytest.mark.parametrize(
    ("field", "name"), [("weight", "weight"), ("a", "lora_A"), ("b", "lora_B")]
)
def test_a_wrong_shape_is_named(field, name):
    (layer,) = make_layers("cpu", torch.float32, [(8, 8)], [2])
    with pytest.raises(ValueError, match=f"{name} has shape"):
        linear_block(torch.ones(3, 8), [layer._replace(**{field: getattr(layer, field)[:, 1:]})])


@pytest.mark.parametrize("activation", [None, "silu"])
def test_compiles_as_one_graph(backend, activation):
    torch.compiler.reset()
    shapes = mlp_shapes(16, 24) if activation else [(24, 16)] * 3
    layers = make_layers(backend.device, torch.float16, shapes, (2, 0, 2), dropout=0.5)
    compiled = torch.compile(linear_block, fullgraph=True, backend="aot_eager")
    for rows in (7, 9):
        check(inputs(backend.device, torch.float16, rows, 16), layers, activation, compiled)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(
    ("rows", "hidden", "width", "ranks", "dropout"),
    [
        (2048, 4096, 14336, (16, 16, 16), 0.0),
        (1900, 4096, 14336, (16, 0, 16), 0.0),
        (512, 4096, 1024, (16, 16, 16), 0.05),
        (1301, 576, 1536, (8, 0, 100), 0.0),
        (65, 904, 200, (64, 64, 64), 0.0),
        (65, 912, 208, (64, 64, 64), 0.0),
        (4097, 1152, 6912, (0, 4, 0), 0.1),
        (3, 2048, 512, (32, 32, 32), 0.0),
        (512, 4096, 14336, (0, 0, 0), 0.0),
        (333, 904, 200, (0, 0, 0), 0.0),
        (333, 912, 208, (0, 0, 0), 0.0),
        (4096, 1024, 4096, (0, 0, 0), 0.0),
    ],
)
def test_real_sizes_give_the_same_bits_each_time(
    cuda, activation, rows, hidden, width, ranks, dropout
):
    shapes = mlp_shapes(hidden, width) if activation else [(hidden, hidden), *[(width, hidden)] * 2]
    layers = make_layers("cuda", torch.bfloat16, shapes, ranks, dropout, trained=not ranks[1])
    x = inputs("cuda", torch.bfloat16, rows, hidden)
    first, second = (check(x, layers, activation) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.gpu
def test_unaligned_weights_and_graph_capture(cuda):
    layers = make_layers("cuda", torch.float16, mlp_shapes(256, 512), (16, 16, 16), 0.5)
    x = inputs("cuda", torch.float16, 256, 256)
    shifted = [
        own._replace(
            weight=torch.cat([own.weight[0, :1], own.weight.flatten()])[1:].view_as(own.weight)
        )
        for own in layers
    ]
    check(x, layers, "silu")
    check(x, shifted, "silu")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), torch.no_grad():
        (y,) = linear_block(x, layers, "silu")
    results = [graph.replay() or y.clone() for _ in range(2)]
    assert torch.stack(results).isfinite().all() and not torch.equal(*results)


def normed_step(device, activation, rank, dropout, seed):
    shapes = mlp_shapes(256, 512) if activation else [(256, 256)] * 3
    layers = make_layers(device, torch.bfloat16, shapes, [rank] * 3, dropout, trained=not rank)
    torch.manual_seed(seed)
    x, update, weight = (inputs(device, torch.bfloat16, *s) for s in [(200, 256)] * 2 + [(256,)])
    stream, _, *outputs = normed_block(x, update, (weight, 1e-6, 0.0), layers, activation)
    return with_gradients([stream, *outputs], x, [*layers, (update, weight)])


def replayed_step(*arguments):
    normed_step(*arguments, seed=1)
    with mock.patch("kernelzoo.linear.normed.planned", None):
        return normed_step(*arguments, seed=2)


@pytest.mark.gpu
@pytest.mark.parametrize(("rank", "dropout"), [(0, 0.0), (16, 0.0), (16, 0.1)])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_replayed_step_gives_the_bits_of_a_first_one(cuda, activation, rank, dropout):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("other cards run cuBLAS, so nothing is replayed")
    replayed = replayed_step("cuda", activation, rank, dropout)
    forget_plans()
    first = normed_step("cuda", activation, rank, dropout, seed=2)
    torch.testing.assert_close(replayed, first, rtol=0, atol=0)


@pytest.mark.parametrize(("activation", "rank"), [(None, 0), ("silu", 16)])
def test_a_second_step_repeats_the_launches_without_its_plans(activation, rank):
    launches = offline_gpu.in_subprocess(90, replayed_step, "cpu", activation, rank, 0.0)
    names = [own.name for own in launches]
    assert "linear_tma" in names and names == 2 * names[: len(names) // 2]


def an_mlp(rows, rank, dropout):
    x = torch.empty(rows, 256, dtype=torch.bfloat16, requires_grad=True)
    layers = make_layers(
        "cpu", torch.bfloat16, mlp_shapes(256, 512), (rank, 0, rank), dropout, trained=True
    )
    with_gradients(linear_block(x, layers, "silu"), x, layers)


@pytest.mark.thorough
@pytest.mark.parametrize(("capability", "rank", "dropout"), [(90, 16, 0.0), (80, 64, 0.1)])
def test_compiles_without_spills(capability, rank, dropout):
    launches = offline_gpu.in_subprocess(capability, an_mlp, 1024, rank, dropout)
    assert [own.name for own in launches if own.spilled_bytes] == []
    # That one is bound by memory, and measures faster than a form of it without wgmma.
    assert {own.name for own in launches if own.serialised} <= {"lora_adapter_gradients"}
    assert all(("griddepcontrol.wait" in own.ptx) == own.pdl for own in launches)
    names = {own.name for own in launches}
    assert ({"linear_tma", "weight_gradient_tma"} <= names) == (capability == 90)
    assert ("lora_add_dropped" in names) == bool(dropout)
