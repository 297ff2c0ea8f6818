"""Measuring a step that has state, and the fine-tuning benchmarks that are built on it."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers

from benchmarks import decoding, peers, steps
from benchmarks.bench_gemma import Gemma3Step
from benchmarks.bench_llama import FullLlamaStep, LlamaStep
from benchmarks.fine_tuning import Lora
from kernelzoo.runtime.plans import forget_plans
from kernelzoo_bench.case import Draw
from kernelzoo_bench.cli.main import main
from kernelzoo_bench.inspect.precompile import precompile
from kernelzoo_bench.measure import workloads
from kernelzoo_bench.measure.waiting import WaitedCall
from kernelzoo_bench.report import tables
from kernelzoo_bench.schema import derive
from kernelzoo_bench.schema.effort import QUICK, Effort
from kernelzoo_bench.schema.records import CaseId
from kernelzoo_bench.workload import Workload

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(autouse=True)
def as_in_a_worker(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    forget_plans()
    with torch.cuda.stream(torch.cuda.Stream() if DEVICE.type == "cuda" else None):
        yield
    forget_plans()


@contextmanager
def multiplying(factor, state, log=None):
    multiplier = state.new_tensor(factor)

    def step():
        if log is not None:
            log.append(factor)
        return state * multiplier

    yield step


def probe(state, set_up):
    with set_up(state) as step:
        return (step(),)


DOUBLE = Workload(
    build=lambda draw: draw.normal(1024, dtype=torch.float32),
    ours=partial(multiplying, 2),
    reference=partial(multiplying, 2),
    probe=probe,
    truth=lambda state: (state.double() * 2,),
    memory_bytes=8192,
    bytes_moved=8192,
    tokens=10,
)


def measure(workload, effort=QUICK, **changes):
    return workloads.measure(
        CaseId("toy", {}, "1"), replace(workload, **changes), DEVICE, effort=effort
    )


def test_implementations_take_turns_and_tokens_become_a_rate():
    log = []
    ours, reference = (partial(multiplying, factor, log=log) for factor in (2, 2.0))
    measurement = measure(DOUBLE, Effort(rounds=9), ours=ours, reference=reference)
    # After the two probes: two steps to warm up before each turn's 7, and then 2, timed ones.
    assert [type(factor) for factor in log[2:]] == [int] * 9 + [float] * 13 + [int] * 4
    assert len(derive.speedup(measurement)) == 9
    assert derive.token_rate(measurement) == [10 / s for s in derive.latency(measurement)]
    assert derive.peak_memory(measurement) == [8196 if DEVICE.type == "cuda" else 4096]
    assert "tokens/s" in tables.tables([measurement])[0].header


def test_a_wrong_step_is_not_timed():
    measurement = measure(DOUBLE, ours=partial(multiplying, 2.001))
    assert (measurement.status, measurement.timings) == ("wrong", {})


def test_a_large_one_runs_on_request(monkeypatch):
    monkeypatch.delenv("KERNELZOO_LARGE", raising=False)
    measurement = measure(DOUBLE, on_request=True)
    assert measurement.status == "skipped"
    assert "KERNELZOO_LARGE=1" in measurement.reason
    monkeypatch.setenv("KERNELZOO_LARGE", "1")
    assert measure(DOUBLE, on_request=True).status == "ok"


def test_a_baseline_that_runs_out_of_memory_skips_the_case():
    def too_large(state):
        raise torch.OutOfMemoryError("Tried to allocate 2 GiB")

    measurement = measure(DOUBLE, reference=too_large)
    assert measurement.status == "skipped"
    assert "does not fit" in measurement.reason


@pytest.mark.gpu
def test_one_that_cannot_fit_is_skipped_with_both_sizes():
    assert "needs at least 4096.0 GiB" in measure(DOUBLE, memory_bytes=1 << 42).reason


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=300, num_hidden_layers=3, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("kernels", ["stock", "norm+loss", "all", "all+in_backward"])
def test_the_step_of_a_model_that_the_user_names(tiny_llama, kernels):
    measurement = measure(LlamaStep().case(tiny_llama, 2, 2, 24, kernels))
    assert (measurement.status, measurement.tokens) == ("ok", 48)


def test_the_lora_step_is_judged_and_leaves_the_model_as_it_was(tiny_llama, monkeypatch):
    workload = steps.step(tiny_llama, 2, 2, 24, "all", Lora(4, 0.1))
    job = workload.build(Draw(DEVICE))

    def state():
        return [(p.dtype, p.requires_grad, p.grad, p.sum().item()) for p in job.model.parameters()]

    before = state()
    assert len(workload.truth(job)) == len(workload.probe(job, workload.ours)) == 16
    assert state() == before and all(module.training for module in job.model.modules())
    assert measure(workload).status == "ok"
    monkeypatch.setattr("kernelzoo.linear.blocks._Shared.input_gradient", no_gradient)
    assert measure(workload).status == "wrong"


def no_gradient(shared, *others):
    return shared.new_input().zero_()


def test_the_compiled_peer_compiles_each_layer_and_undoes_that(tiny_llama, monkeypatch):
    monkeypatch.setattr(peers, "liger_cross_entropy", lambda in_place: F.cross_entropy)
    workload = LlamaStep().case(tiny_llama, 2, 2, 24, "all")
    model = workload.build(Draw(DEVICE)).model
    stock_loss = model.loss_function
    with workload.peers["compile_liger"]().kernels(model):
        assert all(layer._compiled_call_impl for layer in model.model.layers)
        assert model.loss_function is not stock_loss
    assert not any(layer._compiled_call_impl for layer in model.model.layers)
    assert model.loss_function is stock_loss


@pytest.mark.parametrize(
    "fault",
    [
        ("kernelzoo.optim.AdamW._step", lambda self: None),
        ("kernelzoo.linear.blocks._Shared.input_gradient", no_gradient),
    ],
)
def test_a_broken_optimizer_or_kernel_makes_the_step_wrong(tiny_llama, monkeypatch, fault):
    monkeypatch.setattr(*fault)
    assert measure(LlamaStep().case(tiny_llama, 2, 2, 24, "all")).status == "wrong"


@pytest.mark.parametrize(
    ("model", "weights"), [("gemma-3-1b", 999_885_952), ("gemma-3-4b", 3_880_263_168)]
)
def test_the_gemma_models_have_the_published_number_of_weights(model, weights):
    assert Gemma3Step().case(model, 1, 512, "all").memory_bytes == 8 * weights


@pytest.mark.parametrize(("model", "layers"), [("gemma-3-4b", 6), ("llama-3.1-8b", 1)])
def test_the_small_model_ends_with_the_last_new_kind_of_layer(model, layers):
    assert Gemma3Step().case(model, 1, 512, "all").build_small.args[1].num_hidden_layers == layers


def test_a_workload_is_precompiled_on_its_small_state_and_only_if_it_will_run(monkeypatch):
    monkeypatch.setattr("kernelzoo_bench.inspect.precompile._keep_no_tuning", lambda: None)
    monkeypatch.delenv("KERNELZOO_LARGE", raising=False)
    log = []
    ours = partial(multiplying, 2, log=log)
    large = replace(DOUBLE, ours=ours, build=None, build_small=DOUBLE.build, memory_bytes=1 << 42)
    for workload in (large, replace(large, on_request=True)):
        precompile(workload, DEVICE, peers=False)
    assert log == [2]


def test_the_default_model_is_llama_8b():
    workload = FullLlamaStep().case("llama-3.1-8b", 1, 512, "all")
    assert workload.memory_bytes == 8 * 8_030_261_248
    assert workload.on_request
    assert not workload.suits_a_cpu


def test_a_model_that_cannot_be_stepped_is_named(tmp_path):
    with pytest.raises(ValueError, match="missing'; expected a folder that exists"):
        LlamaStep().case(str(tmp_path / "missing"), 1, 1, 8, "stock")
    transformers.GPT2Config(n_layer=1).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="GPT2LMHeadModel; expected one with Llama's layers"):
        LlamaStep().case(str(tmp_path), 1, 1, 8, "stock")


def test_time_call_takes_a_step():
    log = []
    WaitedCall(replace(DOUBLE, ours=partial(multiplying, 2, log=log))).call()
    assert log == [2, 2]


def test_profile_takes_the_sizes_and_the_kernels(tiny_llama, tmp_path, capsys):
    command = [
        "profile",
        "FullLlamaStep",
        "--trace-dir",
        str(tmp_path),
        "--active",
        "1",
        "--top",
        "99",
    ]
    command += [f"-pmodel={tiny_llama}", "-pbatch=2", "-psequence=9"]
    assert main([*command, "-pkernels=loss+adamw"]) == 0
    printed = capsys.readouterr().out
    assert "Peak memory: " in printed
    assert ("adamw_update" in printed) == (DEVICE.type == "cuda")
    (trace,) = tmp_path.glob("*.json")
    for name in ("forward", "backward", "optimizer", "LinearCrossEntropy"):
        assert f'"{name}"' in trace.read_text()
    assert "_RMSNorm" not in trace.read_text()
    assert main([*command, "-pkernels=nrom"]) == 2
    assert "kernels is 'nrom'; expected" in capsys.readouterr().err


@pytest.mark.parametrize("weights", ["bf16", "fp8"])
def test_a_decoded_token(tmp_path, weights):
    sizes = {"hidden_size": 144, "intermediate_size": 256, "num_attention_heads": 4}
    transformers.LlamaConfig(vocab_size=64, **sizes).save_pretrained(tmp_path)
    workload = decoding.token(str(tmp_path), 2, weights, 8)
    measurement = measure(workload, peers={})
    assert (measurement.status, measurement.reason) == ("ok", "")
    models = workload.build(Draw(DEVICE))
    (truth,) = workload.truth(models)
    with torch.no_grad():
        whole = models.bf16(torch.cat([models.prompt, models.prompt[:, -1:]], 1)).logits[:, -1:]
    torch.testing.assert_close(whole.float(), truth, rtol=0, atol=0.02)
    for set_up in (
        workload.ours,
        *[load() for n, load in workload.peers.items() if n != "compile"],
    ):
        with set_up(models) as step:
            first = step().clone()
            assert torch.equal(step(), first)
        assert (first - truth).norm() < 0.1 * truth.norm()
