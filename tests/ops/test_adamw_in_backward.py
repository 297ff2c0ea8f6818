import copy
import gc
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import kernelzoo as kz
from kernelzoo.linear import deferred
from kernelzoo.linear.ops import linear_block
from kernelzoo.linear.records import Layer
from kernelzoo.optim import in_backward, in_gemm

from . import offline_gpu
from .promises import assert_same_bits
from .test_patch import batch, pair


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(in_backward, "_BUCKET_BYTES", 8000)


def groups(model):
    weights = [*model.parameters()]
    vectors = {"params": [w for w in weights if w.dim() == 1], "weight_decay": 0}
    return [{"params": [w for w in weights if w.dim() > 1]}, vectors]


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "plain"])
@pytest.mark.parametrize("tied", [False, True])
def test_trains_exactly_as_adamw_does(device, tied, checkpointing):
    results = []
    for kind in (kz.optim.AdamW, kz.optim.AdamWInBackward):
        model = pair(device, tie_word_embeddings=tied, attn_implementation="eager")[1]
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
        model.model.norm.requires_grad_(False)
        optimizer = kind(groups(model), lr=1e-2)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in range(4):
            model(**batch(device)).loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            if step == 1:
                model.model.norm.requires_grad_()
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        results.append((model.state_dict(), optimizer.state_dict()))
    assert_same_bits(*results)


def chain(device, width=64):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(width, width, bias=False, device=device) for _ in range(6)]
    return torch.nn.Sequential(*layers), torch.randn(3 * width, width, device=device)


def test_gradients_are_freed_as_the_pass_goes_on(device):
    (model, x), alive = chain(device), []
    optimizer = kz.optim.AdamWInBackward(model.parameters())
    model[0].weight.register_hook(
        lambda grad: alive.extend(type(p.grad) is torch.Tensor for p in model.parameters())
    )
    model(x).sum().backward()
    assert alive == [False] * 6 and len(optimizer.state) == 6
    optimizer.step()
    assert [p.grad for p in model.parameters()] == [None] * 6


def weights_and_loss(device, dtype=torch.float32, tokens=5, rows=8, width=8):
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.randn(rows, width, device=device).to(dtype)) for _ in "ab"]
    x, grad = (torch.randn(1, tokens, n, device=device).to(dtype) for n in (width, rows))
    layers = [Layer(weight) for weight in weights]
    return weights, lambda: (torch.sub(*linear_block(x, layers)) * grad).sum()


def double_in_place(grad):
    grad.mul_(2)


USES = {
    "once": lambda weights, loss: loss(),
    "twice": lambda weights, loss: loss() + 2 * loss(),
    "elsewhere": lambda weights, loss: weights[0].square().sum() + loss(),
    "hook": lambda weights, loss: weights[0].register_hook(torch.neg) and loss(),
    "writing hook": lambda weights, loss: weights[0].register_hook(double_in_place) and loss(),
}


@pytest.mark.parametrize("use", USES)
def test_a_gradients_gemm_waits_for_the_optimizer_unless_something_reads_it(device, use):
    results, waited = [], []

    def note(product, *others):
        waited.append(product)
        return False

    for kind in (kz.optim.AdamW, kz.optim.AdamWInBackward):
        weights, loss = weights_and_loss(device)
        optimizer = kind(weights)
        with mock.patch.object(in_gemm, "update", note):
            USES[use](weights, loss).backward()
        optimizer.step()
        results.append((weights, optimizer.state_dict()))
    assert_same_bits(*results)
    assert len(waited) == {"once": 2, "twice": 0}.get(use, 1)
    assert {type(grad) for grad in torch.autograd.grad(loss(), weights)} == {torch.Tensor}
    optimizer.close()
    loss().backward()
    assert {type(weight.grad) for weight in weights} == {torch.Tensor}


def test_a_weight_that_has_moved_is_awaited_at_its_new_address(device):
    weights, _ = weights_and_loss(device)
    optimizer, old = kz.optim.AdamWInBackward(weights), weights[0].data
    weights[0].data = old.clone()
    optimizer.step()
    assert weights[0].data_ptr() in deferred.awaited and old.data_ptr() not in deferred.awaited


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "tokens", "rows", "width", "tensor_rate"),
    [
        (torch.bfloat16, 512, 4096, 4096, False),
        (torch.bfloat16, 4096, 14336, 4096, True),
        (torch.bfloat16, 2051, 4488, 904, False),
        (torch.bfloat16, 2051, 4496, 912, False),
        (torch.float16, 65, 200, 72, False),
        (torch.float16, 65, 208, 80, False),
    ],
)
def test_an_update_in_the_gemm_is_adamws_but_for_rare_roundings(
    cuda, dtype, tokens, rows, width, tensor_rate
):
    results = []
    for kind in (kz.optim.AdamW, kz.optim.AdamWInBackward, kz.optim.AdamWInBackward):
        weights, loss = weights_and_loss("cuda", dtype, tokens, rows, width)
        rate = torch.tensor(0.05, device="cuda") if tensor_rate else 0.05
        optimizer = kind(weights, lr=rate, betas=(0.8, 0.9), eps=0.1, weight_decay=1.0)
        for _ in range(3):
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()
        in_gemms = kind is kz.optim.AdamWInBackward and torch.cuda.get_device_capability() == (9, 0)
        assert bool(optimizer._plans) != in_gemms
        results.append([t.detach() for w in weights for t in (w, *optimizer.state[w].values())])
    assert_same_bits(*results[1:])
    for expected, found in zip(*results[:2], strict=True):
        assert (found != expected).float().mean() < 0.02
        assert (found - expected).abs().max() <= 4 * torch.finfo(dtype).eps * expected.abs().max()


def two_steps(tokens):
    weights, loss = weights_and_loss("cpu", torch.bfloat16, tokens, 4096, 1024)
    optimizer = kz.optim.AdamWInBackward(weights)
    for _ in range(2):
        loss().backward()
        optimizer.step()


@pytest.mark.thorough
@pytest.mark.parametrize("tokens", [128, 2048])
def test_the_update_in_the_gemm_compiles_without_spills(tokens):
    launches = offline_gpu.in_subprocess(90, two_steps, tokens)
    ours = [own for own in launches if own.name.startswith("adamw")]
    assert [own.name for own in ours] == ["adamw_prepare_one", "adamw_weight_gradient_tma"] * 4
    assert not any(own.spilled_bytes or own.serialised for own in ours)


MISUSES = {
    "clip": (lambda model, x: torch.nn.utils.clip_grad_norm_(model.parameters(), 1), "to clip"),
    "clip values": (
        lambda model, x: torch.nn.utils.clip_grad_value_(model.parameters(), 1),
        "clip",
    ),
    "accumulate": (lambda model, x: model(x).sum().backward(), "to accumulate"),
    "zero": (lambda model, x: model.zero_grad() or model(x).sum().backward(), "to accumulate"),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_what_needs_the_gradients_is_refused(device, misuse):
    (model, x), (function, message) = chain(device), MISUSES[misuse]
    optimizer = kz.optim.AdamWInBackward(model.parameters())
    model(x).sum().backward()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=message):
        function(model, x)
    assert_same_bits(model.state_dict(), before)
    assert {int(state["step"]) for state in optimizer.state.values()} == {1}


def test_a_grad_scaler_is_refused(device):
    (model, x), scaler = chain(device), torch.amp.GradScaler(device.type)
    optimizer = kz.optim.AdamWInBackward(model.parameters())
    scaler.scale(model(x).sum()).backward()
    with pytest.raises(RuntimeError, match="unscale"):
        scaler.step(optimizer)


def test_a_weight_in_two_reentrant_checkpoints_is_refused(device):
    model, x = chain(device, 8)
    optimizer = kz.optim.AdamWInBackward(model.parameters())
    for _ in range(2):
        x = checkpoint(model, x.requires_grad_(), use_reentrant=True)
    with pytest.raises(RuntimeError, match="second gradient"):
        x.sum().backward()
    optimizer.close()


def test_several_ranks_are_refused():
    ranks = mock.patch.multiple(
        torch.distributed, is_initialized=lambda: True, get_world_size=lambda: 2
    )
    with ranks, pytest.raises(RuntimeError, match="more than one rank"):
        kz.optim.AdamWInBackward(chain("cpu")[0].parameters())


@pytest.mark.parametrize("end", ["close", "delete"])
def test_updates_end_with_the_optimizer(device, end):
    model, x = chain(device)
    before, optimizer = (
        copy.deepcopy(model.state_dict()),
        kz.optim.AdamWInBackward(model.parameters()),
    )
    torch.autograd.grad(model(x).sum(), [*model.parameters()])
    if end == "close":
        optimizer.close()
    else:
        del optimizer
        gc.collect()
    model(x).sum().backward()
    assert_same_bits(model.state_dict(), before)
    assert all(p.grad.any() for p in model.parameters())


def test_a_copy_updates_its_own_parameters(device):
    model, x = chain(device)
    twin, optimizer = copy.deepcopy((model, kz.optim.AdamWInBackward(model.parameters())))
    twin(x).sum().backward()
    assert len(optimizer.state) == 6 and not torch.equal(twin[0].weight, model[0].weight)
