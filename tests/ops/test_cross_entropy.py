import math
from functools import partial

import pytest
import torch

import kernelzoo as kz
from benchmarks.references import loss as reference
from kernelzoo_bench.case import Draw
from kernelzoo_bench.measure.accuracy import Oracle

from .losses import BAD_OPTIONS, OPTIONS, gradients, labels
from .promises import LAYOUTS, DifferentiablePromises, assert_same_bits, laid_out, storage_of


def _on_labels(loss):
    """Make it an op from rows to rows, which is what the promises are written for."""
    return staticmethod(
        lambda logits: loss(logits, labels(logits, logits.shape[-1]), reduction="none")[..., None]
    )


class TestCrossEntropy(DifferentiablePromises):
    op = _on_labels(kz.cross_entropy)
    reference = _on_labels(reference.cross_entropy)
    custom_op = torch.ops.kernelzoo.cross_entropy.default
    names = ("logits",)
    output_grads = 1
    widths = (3, 4096, 9001)

    def arguments(self, draw, leading, width, dtype):
        logits = draw.normal(*leading, width, dtype=dtype, std=3, grad=True)
        return [logits, draw.normal(*leading, 1, dtype=torch.float32)]

    def custom_op_arguments(self, tensors):
        (logits,) = tensors
        weight = torch.rand(logits.shape[-1], device=logits.device)
        return logits, labels(logits, logits.shape[-1]), weight, -100, "none", 0.1, 5.0, 0.01

    def launch_everything(self):
        draw = Draw(torch.device("cpu"))
        for dtype, classes, options in [
            (torch.bfloat16, 128256, {}),
            (torch.bfloat16, 50257, OPTIONS["all"] | {"weight": torch.ones(50257)}),
            (torch.float32, 1000, {"softcap": 30.0, "reduction": "none"}),
        ]:
            logits = draw.normal(140, classes, dtype=dtype, grad=True)
            gradients(kz.cross_entropy, **options)(logits, labels(logits, classes))

    def test_many_rows(self, backend, dtype):
        rows = 40 if backend.name == "interpreter" else 20011  # Each is a program.
        self.assert_right(self.arguments(backend.draw(), (rows,), 24, dtype))

    def test_bad_arguments_are_named_before_anything_is_written(self, backend):
        logits, target = case(backend, 96)
        good = {"logits": logits, "target": target, "weight": logits.new_ones(96)}
        bad = [*BAD_OPTIONS, ("inplace_backward", 1), ("target", target.float())]
        bad += [("logits", logits.sum()), ("weight", logits.new_ones(96).requires_grad_())]
        for name, tensor in good.items():
            bad += [
                (name, value) for value in ([1], tensor.double(), tensor[1:], tensor.to("meta"))
            ]
        for name, value in bad:
            with pytest.raises((ValueError, TypeError), match=r"; expected ") as raised:
                kz.cross_entropy(**(good | {name: value}))
            assert name in str(raised.value)

    def test_any_argument_may_be_frozen(self, backend):
        logits, target = case(backend, 96)
        loss = kz.cross_entropy(logits.detach(), target)
        assert not loss.requires_grad
        assert_same_bits(loss, kz.cross_entropy(logits, target))


def case(backend, classes, dtype=torch.float16, leading=(2, 4)):
    logits = backend.draw().normal(*leading, classes, dtype=dtype, std=3, grad=True)
    return logits, labels(logits, classes)


def assert_right(logits, target, inplace_backward=False, **options):
    oracle = Oracle(gradients(reference.cross_entropy, **options), [logits, target])
    ours = gradients(kz.cross_entropy, inplace_backward=inplace_backward, **options)
    results = ours(logits, target)
    oracle.judge(results)
    return results


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("options", OPTIONS)
def test_every_option_in_every_reduction(backend, dtype, options, weighted):
    weight = backend.draw().normal(1101, dtype=torch.float32).abs() if weighted else None
    for reduction in ("mean", "sum", "none"):
        inputs = case(backend, 1101, dtype, leading=(6,))
        assert_right(*inputs, weight=weight, reduction=reduction, **OPTIONS[options])


@pytest.mark.parametrize("ignore_index", [0, 1, 7, -1])
def test_other_ignore_indices_and_int32_labels(backend, ignore_index):
    logits, target = case(backend, 7)
    target = target.masked_fill(target == -100, ignore_index)
    assert_right(logits, target.int(), ignore_index=ignore_index)


def test_a_mean_over_more_rows_than_one_block_of_the_sum(backend):
    logits, target = case(backend, 5, leading=(4100,))
    if backend.name == "interpreter":
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("kernelzoo.loss.tiles.REDUCE_BLOCK", 8)
            assert_right(logits[:20], target[:20], weight=logits.new_ones(5) / 2, z_loss=0.25)
    else:
        assert_right(logits, target, weight=logits.new_ones(5) / 2, z_loss=0.25)


def test_one_row_without_leading_axes(backend):
    assert_right(*case(backend, 40, leading=()))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_labels_and_weights_in_any_layout(backend, layout):
    logits, target = case(backend, 40)
    weight = laid_out(backend.draw().normal(40, dtype=torch.float16).abs(), layout)
    assert_right(logits, laid_out(target, layout), weight=weight, reduction="none")


@pytest.mark.parametrize("rows", [0, 3])
def test_no_label_counts(backend, rows):
    logits, target = case(backend, 40, leading=(rows,))
    for reduction, expected in [("mean", math.nan), ("sum", 0.0)]:
        run = gradients(kz.cross_entropy, reduction=reduction, **OPTIONS["all"])
        loss, gradient = run(logits, torch.full_like(target, -100))
        assert_same_bits(loss.item(), expected)
        assert_same_bits(gradient, torch.zeros_like(logits))


def test_an_ignored_row_is_not_read(backend):
    logits, target = case(backend, 40)
    expected = gradients(kz.cross_entropy, softcap=4.0)(logits, target)
    logits.detach()[target == -100] = math.nan
    assert_same_bits(gradients(kz.cross_entropy, softcap=4.0)(logits, target), expected)


@pytest.mark.parametrize("masked", [-math.inf, torch.finfo(torch.float32).min])
def test_masked_logits(backend, masked):
    logits = torch.full((1, 100_000), masked, device=backend.device)
    logits[0, 50_000] = 10
    target = torch.tensor([50_000], device=backend.device)
    loss, gradient = gradients(kz.cross_entropy)(logits.requires_grad_(), target)
    assert loss == 0
    assert not gradient.any()


def test_extreme_logits_follow_torch(backend):
    logits, target = case(backend, 40, torch.float32, leading=(6,))
    target, values = target.clamp(min=1), logits.detach()
    values[0] += 1e4
    values[1] -= 1e4
    values[2, target[2]] = -math.inf
    values[3, 0], values[4, 0], values[5] = math.nan, math.inf, -math.inf
    assert_right(logits, target, reduction="none")


@pytest.mark.parametrize("label", [40, -1, 2**32, -(2**40)])
def test_a_label_out_of_range_never_passes(backend, label):
    logits, target = case(backend, 40, leading=(3,))
    target[0] = label
    for weight in (None, logits.new_ones(40)):
        run = gradients(kz.cross_entropy, weight=weight)
        if backend.name == "portable":
            with pytest.raises(IndexError, match=f"label {label}; expected 0 to 39"):
                run(logits, target)
        else:
            loss, gradient = run(logits, target)
            assert loss.isnan()
            assert gradient[0].isnan().all()


def test_two_losses_share_their_logits(backend):
    def both(loss):
        return lambda logits, target: loss(logits, target) + 2 * loss(logits, target.flip(0))

    logits, target = case(backend, 40, torch.float32)
    before = logits.detach().clone()
    expected = gradients(both(reference.cross_entropy))(logits, target)
    torch.testing.assert_close(gradients(both(kz.cross_entropy))(logits, target), expected)
    assert_same_bits(logits, before)


class TestInplaceBackward:
    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_writes_nothing_but_the_logits(self, backend, layout):
        logits, target = case(backend, 41)
        logits = laid_out(logits, layout)
        before = storage_of(logits).clone()
        _, gradient = assert_right(logits, target, inplace_backward=True)
        if layout == "dense":
            assert gradient.data_ptr() == logits.data_ptr()
        before.as_strided(logits.shape, logits.stride(), logits.storage_offset()).copy_(logits)
        assert_same_bits(storage_of(logits), before)

    def test_broadcast_logits_are_left_alone(self, backend):
        logits, target = case(backend, 40, leading=(6,))
        assert_right(logits[:1].expand(6, 40), target, inplace_backward=True)

    def test_waits_for_the_last_backward(self, backend):
        logits, target = case(backend, 40)
        before = logits.detach().clone()
        loss = kz.cross_entropy(logits, target, inplace_backward=True)
        first = torch.autograd.grad(loss, logits, retain_graph=True)
        assert_same_bits(logits, before)
        assert_same_bits(torch.autograd.grad(loss, logits), first)

    def test_another_user_of_the_logits_raises(self, backend):
        logits, target = case(backend, 40)
        total = logits.square().sum() + kz.cross_entropy(logits, target, inplace_backward=True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            total.backward()


def test_module(backend):
    logits, target = case(backend, 40)
    options = OPTIONS["all"] | {"reduction": "sum", "weight": torch.rand(40)}
    module = kz.nn.CrossEntropyLoss(**options).to(backend.device)
    assert (
        module.state_dict().keys() == torch.nn.CrossEntropyLoss(torch.rand(40)).state_dict().keys()
    )
    expected = partial(kz.cross_entropy, **options | {"weight": module.weight})
    assert_same_bits(gradients(module)(logits, target), gradients(expected)(logits, target))
    with pytest.raises(ValueError, match="reduction is 'avg'"):
        kz.nn.CrossEntropyLoss(reduction="avg")


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [32000, 50257, 128256, 256000])
def test_real_vocabularies(cuda, classes):
    for rows, options in [(7, {}), (150, {}), (150, OPTIONS["all"])]:
        assert_right(*case(cuda, classes, torch.bfloat16, (rows,)), **options)
