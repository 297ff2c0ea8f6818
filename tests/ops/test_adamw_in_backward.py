import copy
import gc
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import kernelzoo as kz
from kernelzoo.optim import in_backward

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


@pytest.mark.gpu
def test_the_second_stream_races_with_nothing():
    results = []
    for kind in (kz.optim.AdamW, kz.optim.AdamWInBackward):
        model, x = chain("cuda", 4096)
        optimizer = kind(model.bfloat16().parameters())
        for _ in range(10):
            model(x.bfloat16()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(model.state_dict())
    assert_same_bits(*results)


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
