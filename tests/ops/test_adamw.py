import copy
import io
import math
from functools import partial

import pytest
import torch
from torch.nn import Parameter

import kernelzoo as kz
from kernelzoo.optim import launch
from kernelzoo_bench.case import Draw
from kernelzoo_bench.measure.accuracy import Oracle

from . import offline_gpu
from .promises import LAYOUTS, assert_same_bits, laid_out, storage_of

SHAPES = [(3, 5), (), (0, 4), (9001,), (64, 64)]
MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def parameters(draw, dtype=torch.float32, shapes=SHAPES):
    return [Parameter(draw.normal(*shape, dtype=dtype)) for shape in shapes]


def step(optimizer, draw, skip=()):
    """Draw gradients that every dtype holds exactly, and that fp16 can square."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for place, param in enumerate(params):
        grad = draw.normal(*param.shape, dtype=torch.bfloat16)
        param.grad = None if place in skip else (grad + grad.sign()).to(param.dtype)
    optimizer.step()


def everything(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    states = [optimizer.state[param] for param in params]
    found = [params, *([s[name] for s in states if name in s] for name in MOMENTS)]
    return tuple(torch.cat([t.detach().flatten() for t in tensors]) for tensors in found if tensors)


def assert_like_torch(backend, train, dtype=torch.float32, shapes=SHAPES):
    """`train` takes an optimizer class, parameters and a `Draw`, and returns the optimizer."""

    def run(kind):
        def trained(*tensors):
            params = [Parameter(tensor.detach().clone()) for tensor in tensors]
            return everything(train(kind, params, backend.draw(1)))

        return trained

    start = parameters(backend.draw(), dtype, shapes)
    Oracle(run(torch.optim.AdamW), start).judge(run(kz.optim.AdamW)(*start))


@pytest.mark.parametrize(
    "options",
    [{}, {"amsgrad": True, "maximize": True, "betas": (0.0, 0.5), "weight_decay": 0, "eps": 0.1}],
    ids=["default", "others"],
)
def test_error_is_within_twice_torchs(backend, dtype, options):
    def train(kind, params, draw):
        optimizer = kind(params, lr=0.05, **options)
        for _ in range(3):
            step(optimizer, draw)
        return optimizer

    assert_like_torch(backend, train, dtype)


def test_groups_schedulers_and_parameters_that_skip_steps(backend, monkeypatch):
    monkeypatch.setattr(launch, "MOST_TENSORS", 2)

    def train(kind, params, draw):
        optimizer = kind([{"params": params[:1], "weight_decay": 0.5}], lr=torch.tensor(0.25))
        optimizer.add_param_group({"params": params[1:], "lr": 1})
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        for skip in ((), (0, 3), (4,), ()):
            step(optimizer, draw, skip)
            schedule.step()
        assert [optimizer.state[param]["step"] for param in params] == [3, 4, 4, 3, 3]
        return optimizer

    assert_like_torch(backend, train)


def reloaded(kind, params, source):
    torch.save(source.state_dict(), file := io.BytesIO())
    optimizer = kind(params, lr=0.5)
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return optimizer


def test_resumes_from_torchs_state_dict_and_its_own(backend):
    def train(kind, params, draw):
        step(optimizer := torch.optim.AdamW(params, lr=0.05, amsgrad=True), draw)
        for _ in range(2):
            step(optimizer := reloaded(kind, params, optimizer), draw)
        return optimizer

    assert_like_torch(backend, train, shapes=SHAPES[:4])


def test_torch_resumes_from_its_state_dict(backend):
    step(ours := kz.optim.AdamW(params := parameters(backend.draw()), lr=0.05), backend.draw(1))
    theirs = reloaded(torch.optim.AdamW, copy.deepcopy(params), ours)
    for optimizer in (ours, theirs):
        step(optimizer, backend.draw(2))
    torch.testing.assert_close(everything(ours), everything(theirs))


def test_moved_parameters_and_replaced_state_are_followed(backend):
    def train(kind, params, draw):
        optimizer, retired = kind(params, lr=0.05), []
        step(optimizer, draw)
        retired.append(params[0].data)
        params[0].data = params[0].data.clone()
        step(optimizer, draw)
        retired.append(optimizer.state[params[3]]["exp_avg"])
        optimizer.state[params[3]]["exp_avg"] = torch.ones_like(params[3])
        step(optimizer, draw)
        retired.append(optimizer.state.pop(params[4]))
        step(optimizer := copy.deepcopy(optimizer), draw)
        return optimizer

    assert_like_torch(backend, train)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_and_nothing_else_written(backend, layout):
    values, grad = (backend.draw(seed).normal(2, 3, 700, dtype=torch.float32) for seed in (0, 1))
    params = [Parameter(t) for t in (values.clone(), laid_out(values, layout), values.clone())]
    params[0].grad, params[1].grad, params[2].grad = grad, grad.clone(), laid_out(grad, layout)
    odd = params[1].detach()
    before = storage_of(odd).clone()
    optimizer = kz.optim.AdamW(params)
    for _ in range(2):
        optimizer.step()
    assert not torch.equal(params[0], values)
    assert_same_bits(params[1:], [params[0]] * 2)
    before.as_strided(odd.shape, odd.stride(), odd.storage_offset()).copy_(odd)
    assert_same_bits(storage_of(odd), before)


def test_grad_scaler_unscales_and_skips_overflows(backend):
    def train(kind, params, draw):
        optimizer = kind(params, lr=0.05)
        scaler = torch.amp.GradScaler(backend.device.type, init_scale=1024)
        for factor in (1, math.inf, 3):
            optimizer.zero_grad()
            scaler.scale(factor * sum(param.square().sum() for param in params)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.state[params[0]]["step"] == 2
        torch.testing.assert_close(params[0].grad, 6 * params[0].detach(), rtol=0, atol=0.5)
        return optimizer

    assert_like_torch(backend, train)


def test_a_compiled_step_gives_the_same_bits(backend):
    torch.compiler.reset()
    results = []
    for compiled in (False, True):
        optimizer = kz.optim.AdamW(parameters(backend.draw(), shapes=SHAPES[:2]))
        if compiled:
            optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
        draw = backend.draw(1)
        for _ in range(2):
            step(optimizer, draw)
        results.append(everything(optimizer))
    assert_same_bits(*results)


def test_closure_hooks_and_stale_graphs(backend):
    (param,), calls = parameters(backend.draw(), shapes=[(4,)]), []
    optimizer = kz.optim.AdamW([param])
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    stale = param.square().sum()
    assert optimizer.step(lambda: param.sum().backward() or "loss") == "loss"
    assert calls == ["hook"]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("fault", ["float64", "sparse", "lr", "betas", "exp_avg", "overlap"])
def test_bad_input_is_named_before_anything_is_written(backend, fault):
    good, bad = parameters(backend.draw(), shapes=[(4,), (4,)])
    bad.data = {"float64": bad.data.double(), "overlap": bad.data[:1].expand(4)}.get(
        fault, bad.data
    )
    optimizer = kz.optim.AdamW([{"params": [good]}, {"params": [bad]}])
    good.grad, bad.grad = torch.ones_like(good), torch.ones_like(bad)
    if fault == "sparse":
        bad.grad = bad.grad.to_sparse()
    if fault == "exp_avg":
        optimizer.state[bad]["exp_avg"] = bad.new_zeros(3)
    optimizer.param_groups[1].update({"lr": {"lr": -1}, "betas": {"betas": (1, 0)}}.get(fault, {}))
    before = good.detach().clone()
    with pytest.raises((TypeError, ValueError), match=r"group 1.*; expected ") as raised:
        optimizer.step()
    assert fault in str(raised.value)
    assert_same_bits(good, before)


def launch_everything():
    draw = Draw(torch.device("cpu"))
    step(kz.optim.AdamW(parameters(draw, torch.bfloat16)), draw)


def test_compiles_for_the_gpu():
    prepare, update = offline_gpu.in_subprocess(80, launch_everything)
    assert not prepare.spilled_bytes + update.spilled_bytes
    assert "st.global.v4" in update.ptx


@pytest.mark.gpu
def test_bf16_is_as_near_to_exact_as_torchs_fused_kernel(cuda):
    def trained(kind, dtype):
        start = parameters(cuda.draw(), torch.bfloat16)
        optimizer = kind([Parameter(param.detach().to(dtype)) for param in start], lr=0.01)
        draw = cuda.draw(1)
        for _ in range(20):
            step(optimizer, draw)
        return everything(optimizer)

    exact = trained(torch.optim.AdamW, torch.float64)
    fused = trained(partial(torch.optim.AdamW, fused=True), torch.bfloat16)
    for ours, theirs, truth in zip(
        trained(kz.optim.AdamW, torch.bfloat16), fused, exact, strict=True
    ):
        assert (ours - truth).norm() < 1.05 * (theirs - truth).norm()


@pytest.mark.gpu
def test_never_waits_and_replays_in_a_graph_with_a_tensor_lr(cuda):
    results = []
    for captured in (False, True):
        lr = torch.full((), 0.1, device="cuda")
        optimizer = kz.optim.AdamW(parameters(cuda.draw()), lr=lr)
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(optimizer, cuda.draw(1))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        if captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
        for _ in range(3):
            lr.mul_(0.5)
            torch.zeros(len(SHAPES), dtype=torch.int64, pin_memory=True)  # Could reuse a table.
            graph.replay() if captured else optimizer.step()
        results.append(everything(optimizer))
    assert_same_bits(*results)


@pytest.mark.gpu
def test_over_two_billion_elements(whole_card):
    huge = Parameter(torch.ones(2**31 + 5000, dtype=torch.bfloat16, device="cuda"))
    huge.grad = torch.ones_like(huge)
    kz.optim.AdamW([huge], lr=0.25, weight_decay=0).step()
    assert huge.aminmax() == (0.75, 0.75)


@pytest.mark.parametrize(
    "flags", [{"fused": True}, {"foreach": True}, {"capturable": True, "fused": False}], ids=str
)
def test_torchs_choices_of_implementation_change_nothing(backend, flags):
    optimizers = [kz.optim.AdamW(parameters(backend.draw()), **given) for given in (flags, {})]
    for optimizer in optimizers:
        step(optimizer, backend.draw(1))
    assert_same_bits(*map(everything, optimizers))


@pytest.mark.parametrize(
    "flags", [{"fused": True, "foreach": True}, {"differentiable": True}, {"fused": "yes"}], ids=str
)
def test_choices_that_cannot_be_met_are_named(backend, flags):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(flags))} .*; expected"):
        kz.optim.AdamW(parameters(backend.draw()), **flags)
