import math
from functools import partial

import pytest
import torch

import kernelzoo as kz
from benchmarks.references import loss as reference
from kernelzoo.loss import head, tiles
from kernelzoo.loss.logprob_ops import all_statistics
from kernelzoo.loss.logprobs import Settings
from kernelzoo.runtime.plans import forget_plans
from kernelzoo_bench.case import Draw
from kernelzoo_bench.measure.accuracy import Oracle

from .losses import gradients, labels
from .promises import DifferentiablePromises
from .test_linear_cross_entropy import CLASSES, case

OPTIONS = {"plain": {}, "all": {"temperature": 0.7, "softcap": 5.0}}


def _on_labels(op):
    """The promises are written for results with axes."""

    def run(x, weight):
        logprob, entropy, _ = op(x, weight, labels(x, len(weight)))
        return torch.stack([logprob, entropy], -1)

    return staticmethod(run)


class TestLinearLogprobs(DifferentiablePromises):
    op = _on_labels(kz.linear_logprobs)
    reference = _on_labels(reference.linear_logprobs)
    custom_op = torch.ops.kernelzoo.linear_logprobs.default
    names = ("x", "weight")
    output_grads = 1
    widths = (24, 200)

    def arguments(self, draw, leading, width, dtype):
        return [
            draw.normal(*leading, width, dtype=dtype, grad=True),
            draw.normal(CLASSES, width, dtype=dtype, std=max(width, 1) ** -0.5, grad=True),
            draw.normal(*leading, 2, dtype=torch.float32),
        ]

    def custom_op_arguments(self, tensors):
        x, weight = tensors
        bias = weight[:, 0].detach().clone().requires_grad_()
        return x, weight, labels(x, CLASSES), bias, True, 0.7, 5.0, -100

    def launch_everything(self):
        for classes, options, trains in [(128256, "plain", False), (50257, "all", True)]:
            x, weight, target = case(Draw(torch.device("cpu")), torch.bfloat16, (2,), 8, classes)
            run = gradients(partial(scores, kz.linear_logprobs, trains), **OPTIONS[options])
            run(x, weight.requires_grad_(trains), target)

    def test_many_rows(self, backend, dtype):
        rows = 40 if backend.name == "interpreter" else 20011  # Each is a program.
        self.assert_right(self.arguments(backend.draw(), (rows,), 24, dtype))

    def test_bad_arguments_are_named_before_anything_is_written(self, backend):
        x, weight, target = case(backend.draw())
        good = {"x": x, "weight": weight, "target": target, "bias": weight[:, 0]}
        bad = [("temperature", value) for value in (0, -1.0, math.inf, None, "1")]
        bad += [("softcap", 0), ("ignore_index", None), ("weight", weight.half())]
        for name, tensor in good.items():
            bad += [(name, v) for v in ([1], tensor.double(), tensor[..., 1:], tensor.to("meta"))]
        for name, value in bad:
            with pytest.raises((ValueError, TypeError), match=r"; expected ") as raised:
                kz.linear_logprobs(**(good | {name: value}))
            assert name in str(raised.value)
        with pytest.raises(ValueError, match="expected at least one class"):
            kz.linear_logprobs(x, weight[:0], target)

    @pytest.mark.gpu
    def test_over_two_billion_elements(self, whole_card, monkeypatch):
        """In one chunk of logits."""
        monkeypatch.setattr(tiles, "_LEAST_FROZEN_ROWS", 1 << 20)
        x, weight, target = case(whole_card.draw(), torch.bfloat16, (8,), 64, 2**17 + 64)
        few, many = (
            kz.linear_logprobs(x.repeat(n, 1), weight.detach(), target.repeat(n)) for n in (1, 2048)
        )
        torch.testing.assert_close([own[-8:] for own in many[:2]], few[:2], rtol=1e-3, atol=0)


def scores(op, with_entropy, x, weight, target, bias=None, **options):
    logprob, entropy, _ = op(x, weight, target, bias=bias, **options)
    return torch.stack([logprob, entropy]) if with_entropy else logprob


def assert_right(inputs, with_entropy=False, compiler=lambda op: op, **options):
    theirs, ours = (
        gradients(partial(scores, op, with_entropy), **options)
        for op in (reference.linear_logprobs, compiler(kz.linear_logprobs))
    )
    Oracle(theirs, inputs).judge(ours(*inputs))


@pytest.fixture
def small_chunks(monkeypatch):
    for name in ("_LEAST_CHUNK_ROWS", "_LEAST_FROZEN_ROWS", "_CHUNK_UNIT"):
        monkeypatch.setattr(tiles, name, 4)
    for name in ("_SMALL_CHUNK_BYTES", "_FROZEN_CHUNK_BYTES"):
        monkeypatch.setattr(tiles, name, 0)
    yield
    forget_plans()


@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("options", OPTIONS)
def test_options_and_bias_in_chunks(backend, dtype, small_chunks, options, frozen, with_entropy):
    x, weight, target = case(backend.draw(), dtype, classes=601)
    bias = backend.draw(1).normal(601, dtype=dtype, grad=not frozen)
    inputs = [x, weight.requires_grad_(not frozen), target.int(), bias]
    assert_right(inputs, with_entropy, **OPTIONS[options])


def test_a_frozen_head_computes_its_logits_once(backend, monkeypatch):
    (x, weight, target), calls, project = case(backend.draw()), [], head._project
    monkeypatch.setattr(head, "_project", lambda *given: calls.append(project(*given)))
    assert_right([x, weight.detach(), target])
    assert len(calls) == 1


def test_a_frozen_head_compiles(device):
    torch.compiler.reset()
    x, weight, target = case(Draw(device), torch.bfloat16)
    compiler = partial(torch.compile, fullgraph=True, backend="aot_eager")
    assert_right([x, weight.detach(), target], compiler=compiler)


def of_logits(logits, target, temperature=1.0):
    """With zeros for x, the bias is the logits."""
    x, target = logits.new_zeros(len(target), 8), torch.tensor(target, device=logits.device)
    weight = logits.new_zeros(len(logits), 8)
    return all_statistics(x, weight, target, logits, Settings(temperature, None, -100))


@pytest.mark.parametrize("places", [(0, 2999), (1037, 1038), (700, 2), (2999, 2999)])
def test_the_first_of_equal_logits_is_the_argmax(backend, dtype, places):
    logits = -1 - backend.draw().normal(3000, dtype=dtype).abs()
    logits[list(places)] = -0.5
    assert of_logits(logits, [0])[2].tolist() == [min(places)]


def test_masked_classes_and_targets_that_are_ignored_or_unknown(backend):
    logits = torch.tensor([1e4, -math.inf, 1e4, -1e4], device=backend.device)
    logprob, entropy, argmax, _ = of_logits(logits, [0, 1, 3, -100, 4, -1])
    expected = [-math.log(2), -math.inf, -2e4 - math.log(2), 0, math.nan, math.nan]
    assert logprob.tolist() == pytest.approx(expected, nan_ok=True)
    assert (entropy.tolist(), argmax.tolist()) == (pytest.approx([math.log(2)] * 6), [0] * 6)
    logits[1] = math.nan
    assert of_logits(logits, [0])[0].isnan().all()


def test_the_moments_that_trl_asks_for(backend):
    logits = backend.draw().normal(3000, dtype=torch.float32) + 1
    expected = torch.stack([logits.mean() * 2, (logits * 2).softmax(0).square().sum().log()])
    torch.testing.assert_close(of_logits(logits, [0], 0.5)[3][0], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("rows", "hidden", "classes"), [(2100, 1024, 128256), (700, 768, 50257)])
def test_real_heads(whole_card, rows, hidden, classes, frozen):
    x, weight, target = case(whole_card.draw(), torch.bfloat16, (rows,), hidden, classes)
    assert_right([x, weight.requires_grad_(not frozen), target], temperature=0.9)
    logits = torch.nn.functional.linear(x, weight).detach()
    picked = logits.gather(1, kz.linear_logprobs(x, weight, target).argmax[:, None])[:, 0]
    torch.testing.assert_close(picked, logits.amax(1))
