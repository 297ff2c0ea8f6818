import math

import pytest
import torch

import kernelzoo as kz
from benchmarks.references import loss as reference
from kernelzoo.loss import head, tiles
from kernelzoo.runtime.device import Device
from kernelzoo.runtime.plans import forget_plans
from kernelzoo_bench.case import Draw
from kernelzoo_bench.measure.accuracy import Oracle

from . import offline_gpu
from .losses import BAD_OPTIONS, OPTIONS, gradients, labels
from .promises import DifferentiablePromises, assert_same_bits

CLASSES = 77


def _on_labels(loss):
    """Make it an op from rows to a tensor with axes, which is what the promises are written for."""
    return staticmethod(
        lambda x, weight: loss(x, weight, labels(x, len(weight)), reduction="sum").view(1, 1, 1)
    )


class TestLinearCrossEntropy(DifferentiablePromises):
    op = _on_labels(kz.linear_cross_entropy)
    reference = _on_labels(reference.linear_cross_entropy)
    custom_op = torch.ops.kernelzoo.linear_cross_entropy.default
    names = ("x", "weight")
    output_grads = 1
    widths = (24, 200)

    def arguments(self, draw, leading, width, dtype):
        return [
            draw.normal(*leading, width, dtype=dtype, grad=True),
            draw.normal(CLASSES, width, dtype=dtype, std=max(width, 1) ** -0.5, grad=True),
            torch.full((1, 1, 1), 0.75, device=draw.device),
        ]

    def custom_op_arguments(self, tensors):
        x, weight = tensors
        bias, early = weight[:, 0].detach().clone().requires_grad_(), [True, True, True]
        return x, weight, labels(x, CLASSES), bias, None, early, -100, "mean", 0.1, 5.0, 0.01

    def launch_everything(self):
        for classes, options in [
            (128256, {}),
            (256000, {"softcap": 30.0}),
            (50257, OPTIONS["all"]),
        ]:
            inputs = case(Draw(torch.device("cpu")), torch.bfloat16, (2,), 8, classes)
            gradients(kz.linear_cross_entropy, **options)(*inputs)

    def test_many_rows(self, backend, dtype):
        rows = 40 if backend.name == "interpreter" else 20011  # Each is a program.
        self.assert_right(self.arguments(backend.draw(), (rows,), 24, dtype))

    def test_bad_arguments_are_named_before_anything_is_written(self, backend):
        x, weight, target = case(backend.draw())
        good = {"x": x, "weight": weight, "target": target, "bias": weight[:, 0]}
        bad = [*BAD_OPTIONS, ("weight", weight[0]), ("weight", weight.half()), ("x", x.sum())]
        for name, tensor in good.items():
            wrong = ([1], tensor.double(), tensor[..., 1:], tensor.to("meta"))
            bad += [(name, value) for value in wrong]
        for name, value in bad:
            with pytest.raises((ValueError, TypeError), match=r"; expected ") as raised:
                kz.linear_cross_entropy(**(good | {name: value}))
            assert name in str(raised.value)

    @pytest.mark.gpu
    def test_over_two_billion_elements(self, whole_card, monkeypatch):
        """In one piece of logits."""
        monkeypatch.setattr(tiles, "_LEAST_CHUNK_ROWS", 1 << 20)
        x, weight, target = case(whole_card.draw(), torch.bfloat16, (8,), 64, 2**17 + 64)
        run = gradients(kz.linear_cross_entropy)
        oracle = Oracle(gradients(reference.linear_cross_entropy), [x, weight, target])
        loss, grad_x, grad_weight = run(x.repeat(2048, 1), weight, target.repeat(2048))
        oracle.judge((loss, grad_x[-8:] * 2048, grad_weight))


def case(draw, dtype=torch.float32, leading=(2, 5), hidden=24, classes=CLASSES):
    x = draw.normal(*leading, hidden, dtype=dtype, grad=True)
    weight = draw.normal(classes, hidden, dtype=dtype, std=2 * hidden**-0.5, grad=True)
    return x, weight, labels(x, classes)


def assert_right(inputs, adapt=lambda loss: loss, **options):
    oracle = Oracle(gradients(adapt(reference.linear_cross_entropy), **options), inputs)
    oracle.judge(gradients(adapt(kz.linear_cross_entropy), **options)(*inputs))


def biased(loss):
    return lambda x, weight, target, bias, **options: loss(x, weight, target, bias=bias, **options)


@pytest.fixture
def small_chunks(monkeypatch):
    for name, value in [("_LEAST_CHUNK_ROWS", 4), ("_CHUNK_UNIT", 2), ("_SMALL_CHUNK_BYTES", 0)]:
        monkeypatch.setattr(tiles, name, value)
    yield
    forget_plans()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", ["plain", "all"])
def test_options_and_bias_in_chunks(backend, dtype, small_chunks, reduction, options):
    """`gradients` weights unreduced losses token by token."""
    bias = backend.draw(1).normal(CLASSES, dtype=dtype, grad=True)
    inputs = (*case(backend.draw(), dtype, (11,), hidden=8), bias)
    assert_right(inputs, biased, reduction=reduction, **OPTIONS[options])


@pytest.mark.parametrize("rows", [3, 11, 105], ids=["one piece", "pieces", "a sum in fp32"])
def test_an_odd_vocabulary_in_whole_vectors(backend, small_chunks, monkeypatch, rows):
    monkeypatch.setattr(tiles, "_LEAST_SPLIT_CLASSES", 8)
    monkeypatch.setattr(tiles, "_FREQUENT_LABELS", 7)
    monkeypatch.setattr(tiles, "SHORT_ROWS", 0)
    if rows > 100 and backend.name == "interpreter":
        pytest.skip("the portable path has the same GEMMs")
    dtype = backend.dtypes[-1]
    x, weight, target = case(backend.draw(), dtype, (rows,), hidden=8)
    assert target.max() >= tiles.whole_vectors(CLASSES, 2)[0]
    assert_right([x, weight, target])
    assert_right(
        [x, weight, target, backend.draw(1).normal(CLASSES, dtype=dtype, grad=True)], biased
    )
    kz.linear_cross_entropy(x, weight, target).backward()
    assert weight.grad.shape == weight.shape and weight.grad.is_contiguous()


@pytest.mark.parametrize(
    ("leading", "reduction", "options"),
    [((), "sum", "plain"), ((3,), "mean", "all"), ((2, 8), "none", "all")],
)
def test_a_short_batch(backend, monkeypatch, leading, reduction, options):
    monkeypatch.setattr(tiles, "_LEAST_SPLIT_CLASSES", 8)
    if backend.name != "portable":
        monkeypatch.delattr(head, "plan")
    options = {"reduction": reduction, **OPTIONS[options]}
    for dtype in backend.dtypes[1:]:
        inputs = case(backend.draw(), dtype, leading, hidden=136, classes=333)
        assert_right(inputs, **options)
        loss = gradients(kz.linear_cross_entropy, **options)(*inputs)[0]
        with torch.no_grad():
            torch.testing.assert_close(kz.linear_cross_entropy(*inputs, **options), loss)
        for frozen in inputs[:2]:
            assert_right([t.detach() if t is frozen else t for t in inputs], **options)


def test_a_short_batch_with_the_tile_of_sm_80(backend, monkeypatch):
    if backend.name == "portable":
        pytest.skip("the portable path has no tiles")
    tile = tiles.short_gradient(Device(0, 80, 108, offline_gpu.SHARED_BYTES[80]))
    monkeypatch.setattr(tiles, "short_gradient", lambda device: tile)
    monkeypatch.delattr(head, "plan")
    forget_plans()
    assert_right(case(backend.draw(), torch.float16, (3,), hidden=136, classes=1031))
    forget_plans()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "hidden", "classes"), [(1, 264, 1031), (3, 2880, 50257), (16, 768, 151936)]
)
def test_a_short_batch_at_real_sizes(cuda, rows, hidden, classes):
    for _ in range(2):  # The second call takes the direct launcher.
        assert_right(case(cuda.draw(), torch.bfloat16, (rows,), hidden, classes))


def test_an_odd_vocabulary_compiles_whole(backend, monkeypatch):
    monkeypatch.setattr(tiles, "_LEAST_SPLIT_CLASSES", 8)
    torch.compiler.reset()
    compiled = torch.compile(kz.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    inputs = case(backend.draw(), backend.dtypes[-1])
    assert_same_bits(*(gradients(f)(*inputs) for f in (compiled, kz.linear_cross_entropy)))


@pytest.mark.parametrize(
    ("rows", "wide_rows"), [(40, 7), pytest.param(105, CLASSES, marks=pytest.mark.thorough)]
)
def test_frequent_labels_are_rounded_once(backend, small_chunks, monkeypatch, rows, wide_rows):
    monkeypatch.setattr(tiles, "_FREQUENT_LABELS", 7)
    assert tiles.chunks(rows, 8, CLASSES, 2, weight_grad=True).wide_rows == wide_rows
    x, weight, target = case(backend.draw(), torch.float16, (rows,), hidden=8)
    target = target.masked_fill(target < 0, target[0])
    run = gradients(kz.linear_cross_entropy, reduction="sum")
    in_chunks = run(x, weight, target)[2]
    assert_right([x, weight, target])
    monkeypatch.setattr(tiles, "_LEAST_CHUNK_ROWS", 128)
    forget_plans()
    same = in_chunks == run(x, weight, target)[2]
    assert same[target].float().mean() > 0.9  # fp32's own order of addition may tip a rounding.


@pytest.mark.parametrize("rows", [0, 1, 512, 1537, 4096, 8191, 8192, 30000, 131072])
def test_chunks_cover_the_batch_with_few_roundings(rows):
    for weight_grad in (False, True):
        chunks = tiles.chunks(rows, 4096, 128256, 2, weight_grad)
        assert sum(chunks.sizes) == rows
        assert all(chunks.sizes)
        assert len(chunks.sizes) > 1 or rows <= 1536
        if weight_grad and chunks.wide_rows < 128256:
            assert len(chunks.sizes) <= 5
        else:
            assert max(chunks.sizes, default=0) <= 1536


def test_tied_weights(backend):
    def tied(loss):
        return lambda weight, target: loss(weight[target.clamp(min=0).flip(0)], weight, target)

    _, weight, target = case(backend.draw(), leading=(9,))
    expected = gradients(tied(reference.linear_cross_entropy))(weight, target)
    torch.testing.assert_close(gradients(tied(kz.linear_cross_entropy))(weight, target), expected)


@pytest.mark.parametrize("frozen", [0, 1])
def test_frozen_arguments_with_early_gradients(backend, small_chunks, frozen):
    inputs = case(backend.draw())
    inputs[frozen].requires_grad_(False)
    assert_right(inputs)


@pytest.fixture(params=["one piece", "several"])
def any_pieces(request):
    if request.param == "several":
        request.getfixturevalue("small_chunks")


def test_early_gradients_survive_a_second_backward(backend, any_pieces):
    x, weight, target = case(backend.draw(), hidden=8)
    loss = kz.linear_cross_entropy(x, weight, target)
    first = torch.autograd.grad(3 * loss, (x, weight), retain_graph=True)
    kept = [gradient.clone() for gradient in first]
    for gradient in first:
        gradient.zero_()
    assert_same_bits(torch.autograd.grad(3 * loss, (x, weight)), kept)


def test_early_gradients_compile(backend, any_pieces):
    torch.compiler.reset()
    inputs = case(backend.draw(), hidden=8)
    compiled = torch.compile(
        kz.linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    assert_same_bits(gradients(compiled)(*inputs), gradients(kz.linear_cross_entropy)(*inputs))


def test_a_loss_scale_keeps_fp16_gradients_from_underflowing(backend):
    def scaled(loss):
        return lambda *inputs: loss(*inputs) * 2**15

    x, weight, target = case(backend.draw(), torch.float16)
    assert_right([(x * 2**-13).detach().requires_grad_(), weight, target], scaled)


def test_autocast_casts_as_for_a_linear_layer(backend):
    x, weight, target = case(backend.draw())
    with torch.autocast(backend.device.type, dtype := backend.dtypes[-1]):
        loss, *found = gradients(kz.linear_cross_entropy)(x.to(dtype), weight, target)
    expected = gradients(kz.linear_cross_entropy)(x.to(dtype), weight.to(dtype), target)
    assert_same_bits([loss, *found], [*expected[:2], expected[2].float()])


def test_every_label_ignored(backend):
    x, weight, target = case(backend.draw())
    loss, *found = gradients(kz.linear_cross_entropy)(x, weight, torch.full_like(target, -100))
    assert math.isnan(loss)
    assert not any(gradient.any() for gradient in found)


def test_a_label_out_of_range_never_passes(backend):
    x, weight, target = case(backend.draw())
    target[1, 1] = CLASSES
    if backend.name == "portable":
        with pytest.raises(ValueError, match=f"label {CLASSES}; expected 0 to {CLASSES - 1}"):
            kz.linear_cross_entropy(x, weight, target)
    else:
        assert kz.linear_cross_entropy(x, weight, target).isnan()


def test_module(backend):
    inputs = (*case(backend.draw()), backend.draw().normal(CLASSES, dtype=torch.float32))
    found = gradients(kz.nn.LinearCrossEntropyLoss(**OPTIONS["all"]))(*inputs)
    assert_same_bits(found, gradients(biased(kz.linear_cross_entropy), **OPTIONS["all"])(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "classes"), [(900, 50257), (5000, 50257), (3000, 128256), (12000, 32000)]
)
def test_real_sizes_with_frequent_labels(whole_card, rows, classes):
    """Text repeats its labels, so that every piece adds to the same rows of the weight."""
    draw = whole_card.draw()
    x, weight, _ = case(draw, torch.bfloat16, (rows,), 512, classes)
    target = (classes ** torch.rand(rows, device="cuda", generator=draw.generator)).long() - 1
    for _ in range(2):  # The second call takes the direct launcher.
        assert_right([x, weight, target])


def test_compiles_under_autocast(backend):
    torch.compiler.reset()
    compiled = torch.compile(kz.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    with torch.autocast(backend.device.type, backend.dtypes[-1]):
        found = [gradients(f)(*case(backend.draw())) for f in (compiled, kz.linear_cross_entropy)]
    assert_same_bits(*found)
