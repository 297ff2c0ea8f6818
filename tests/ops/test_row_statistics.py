"""The kernels behind a loss whose classes are split over ranks. Real ranks: test_sharded_ops.py."""

import pytest
import torch

from kernelzoo.loss.statistics import ELSEWHERE, IGNORED, head_statistics, row_statistics
from kernelzoo_bench.case import Draw
from kernelzoo_bench.measure.accuracy import Oracle

from . import offline_gpu


def reference(logits, label, weight, softcap, summed):
    logits = logits.double() if logits.dtype == torch.float64 else logits.float()
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    picked = logits.gather(-1, label.clamp(min=0)[..., None])[..., 0] * (label >= 0)
    weighted = (logits if weight is None else logits * weight).sum(-1) * summed
    return torch.stack([logits.logsumexp(-1), picked, weighted], -1) * (label != IGNORED)[..., None]


def both_passes(op, classes):
    """The statistics are judged by what they are for: each row's loss, with label smoothing."""

    def run(grad, *leaves):
        log_sum, picked, weighted = op(*leaves).unbind(-1)
        loss = log_sum - 0.9 * picked - 0.1 / classes * weighted
        grads = torch.autograd.grad(loss, leaves, grad.to(loss.dtype))
        return loss.detach().to(torch.promote_types(grad.dtype, torch.float32)), *grads

    return run


def labels(draw, rows, classes):
    label = draw.integers(rows, below=classes)
    label[0], label[1] = ELSEWHERE, IGNORED
    return label


@pytest.mark.parametrize(("softcap", "summed"), [(None, False), (3.0, True)])
@pytest.mark.parametrize("classes", [2, 96, 4099, 33000])
def test_error_is_within_twice_eager(backend, dtype, classes, softcap, summed):
    draw = backend.draw()
    weight = draw.normal(classes, dtype=torch.float32).abs() if summed else None
    rest = labels(draw, 5, classes), weight, softcap, summed
    inputs = draw.normal(5, dtype=dtype), draw.normal(5, classes, dtype=dtype, std=3, grad=True)
    oracle = Oracle(both_passes(lambda logits: reference(logits, *rest), classes), inputs)
    oracle.judge(both_passes(lambda logits: row_statistics(logits, *rest), classes)(*inputs))


@pytest.mark.parametrize("chunks", [False, True])
def test_of_a_head(backend, chunks, monkeypatch):
    if chunks:
        monkeypatch.setattr("kernelzoo.loss.head.deferred_shape", lambda x, weight: None)
    draw, rows = backend.draw(), 9000 if backend.name == "cuda" else 9
    label = labels(draw, rows, 1003)
    shapes = [(rows, 24), (1003, 24), (1003,)]
    leaves = [draw.normal(*shape, dtype=torch.float16, std=0.5, grad=True) for shape in shapes]
    inputs = draw.normal(rows, dtype=torch.float16, std=0.1), *leaves
    linear = torch.nn.functional.linear
    oracle = Oracle(
        both_passes(lambda *t: reference(linear(*t), label, None, 5.0, True), 1003), inputs
    )
    ours = both_passes(
        lambda x, weight, bias: head_statistics(x, weight, label, bias, 5.0, True), 1003
    )
    oracle.judge(ours(*inputs))


def launch_everything():
    draw = Draw(torch.device("cpu"))
    for classes, options in ((64128, (None, False)), (32769, (30.0, True))):
        logits = draw.normal(600, classes, dtype=torch.bfloat16, grad=True)
        row_statistics(logits, labels(draw, 600, classes), None, *options).sum().backward()


def test_compiles_for_the_gpu():
    launches = offline_gpu.in_subprocess(90, launch_everything)
    assert len(launches) == 4
    for launch in launches:
        assert not launch.spilled_bytes
        assert "griddepcontrol.wait" in launch.ptx
