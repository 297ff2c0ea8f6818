"""Measuring one case, on a GPU where there is one."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from kernelzoo_bench.asv.benchmark import KernelBenchmark
from kernelzoo_bench.case import Case, Repacked, Unavailable, require
from kernelzoo_bench.measure import ceilings, harness, timers
from kernelzoo_bench.measure.rotating_buffers import RotatingBuffers
from kernelzoo_bench.report import tables
from kernelzoo_bench.schema import derive
from kernelzoo_bench.schema.effort import QUICK, Effort
from kernelzoo_bench.schema.errors import UserError
from kernelzoo_bench.schema.records import CaseId

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
DOUBLE = Case(
    inputs=lambda draw: [draw.normal(1024, dtype=torch.float32)],
    ours=lambda x: x + x,
    reference=lambda x: x * 2,
    bytes_moved=8192,
)


@pytest.fixture(autouse=True)
def side_stream():
    with torch.cuda.stream(torch.cuda.Stream() if DEVICE.type == "cuda" else None):
        yield


def measure(effort=QUICK, **changes):
    return harness.measure(
        CaseId("toy", {}, "1"), replace(DOUBLE, **changes), DEVICE, effort=effort
    )


def test_peak_memory_counts_outputs_and_temporaries_but_not_inputs():
    assert derive.peak_memory(measure()) == [4096]
    assert derive.peak_memory(measure(ours=lambda x: x.clone() + x)) == [8192]


def test_a_case_may_state_its_own_tolerance():
    gelu = torch.nn.functional.gelu
    nearly = {"ours": lambda x: gelu(x, approximate="tanh"), "reference": gelu}
    assert measure(**nearly).status == measure(**nearly, tolerance=1e-5).status == "wrong"
    measurement = measure(**nearly, tolerance=1e-3)
    assert (measurement.status, [*measurement.timings]) == ("ok", ["ours", "eager"])
    assert measurement.caveat == "held to its own tolerance of 0.001"
    for bad in ({"tolerance": 5}, {"tolerance": "1%"}, {"tolerance": 0.1, "reference": None}):
        with pytest.raises(ValueError, match="tolerance"):
            measure(**bad)


def test_a_case_without_a_reference_is_timed_and_has_no_error_or_speedup():
    measurement = measure(reference=None, bytes_moved=0)
    assert ([*measurement.timings], measurement.floor_seconds) == (["ours"], None)
    assert derive.error(measurement) == derive.speedup(measurement) == []
    assert "not checked" in measurement.caveat
    assert measure(reference=None, ours=lambda x: x * torch.nan).status == "wrong"


def test_none_among_the_outputs_and_an_unused_leaf_are_passed_over():
    def inputs(draw):
        x, unused, grad = (draw.normal(64, dtype=torch.float32) for _ in range(3))
        return [x.requires_grad_(), unused.requires_grad_(), grad]

    pair = {"ours": lambda x, _: (x + x, None), "reference": lambda x, _: x * 2}
    assert measure(inputs=inputs, output_grads=1, **pair).status == "ok"


def test_a_random_reference_is_named_and_passes_nothing():
    with pytest.raises(ValueError, match="another result each time, as dropout does"):
        measure(ours=torch.zeros_like, reference=torch.nn.functional.dropout)


def test_in_place_calls_never_see_values_that_have_drifted():
    largest = torch.zeros((), device=DEVICE)

    def double_in_place(x):
        torch.maximum(largest, x.max(), out=largest)
        x.add_(x)

    assert measure(ours=double_in_place, overwrites=(0,)).status == "ok"
    assert 0 < largest < 6


@pytest.mark.parametrize(
    ("ours", "reason"),
    [
        (lambda x: x * 2.00001, "L2 error"),
        (lambda x: (x * 2).half(), "expected torch.float32"),
        (lambda x: (x * 2)[None], "expected torch.float32 [1024]"),
        (lambda x: (x * 2, x), "2 outputs"),
        (lambda x: x * torch.nan, "error of inf"),
        (lambda x: x.mul_(2), "input 0 was overwritten"),
    ],
)
def test_a_wrong_result_is_not_timed(ours, reason):
    measurement = measure(ours=ours)
    assert (measurement.status, measurement.timings) == ("wrong", {})
    assert reason in measurement.reason


def test_a_first_call_that_applies_its_update_twice_is_wrong():
    repeats = iter([2])

    def self_tuning(x):
        x.mul_(2 ** next(repeats, 1))

    assert measure(ours=self_tuning, overwrites=(0,)).status == "wrong"


def test_a_wrong_gradient_is_wrong():
    def inputs(draw):
        return [draw.normal(8, dtype=torch.float32, grad=grad) for grad in (True, False)]

    assert measure(inputs=inputs, output_grads=1).status == "ok"
    assert (
        "output 1" in measure(inputs=inputs, output_grads=1, ours=lambda x: x + x.detach()).reason
    )


def test_require_tells_missing_from_broken(tmp_path, monkeypatch):
    (tmp_path / "half_installed.py").write_text("import its_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    for module, name in [("no_such_package.ops", "f"), ("torch", "nn.NoSuchModule")]:
        with pytest.raises(Unavailable):
            require(module, name)
    with pytest.raises(ModuleNotFoundError, match="its_missing_dependency"):
        require("half_installed", "f")


@pytest.mark.parametrize("routine", [{"rows": [3]}, {"size": [1]}, {"rows": 1}, [[1]]], ids=str)
def test_routine_values_must_be_declared_ones(routine):
    declared = {"param_names": ["rows"], "params": [[1, 2]], "routine": routine}
    with pytest.raises(TypeError, match=r"Suite.routine is .*'rows': \[1, 2\]"):
        type("Suite", (KernelBenchmark,), declared)


def test_rotating_buffers_keep_strides_and_give_each_call_its_own_memory():
    tensor = torch.arange(24.0, device=DEVICE).view(4, 6)[:, 1:4].T
    buffers = RotatingBuffers([tensor, 1e-6], 3)
    assert len({copy.data_ptr() for copy, _ in buffers.sets} | {tensor.data_ptr()}) == 4
    buffers.sets[1][0].zero_()
    buffers.restore()
    for copy, eps in buffers.sets:
        assert (copy.stride(), copy.tolist(), eps) == (tensor.stride(), tensor.tolist(), 1e-6)


def test_implementations_take_turns():
    order = []
    runs = {name: lambda name=name: order.append(name) for name in "abc"}
    buffers = RotatingBuffers([None], 1)
    timers.host_times({n: lambda _, run=run: run() for n, run in runs.items()}, buffers, DEVICE, 3)
    assert "".join(order[::2]) == "abcbcacab"


def test_warm_up_outlasts_a_drift_and_reports_one_that_never_ends(monkeypatch):
    clock = iter(range(10_000))
    monkeypatch.setattr(timers.time, "perf_counter", lambda: next(clock) * 0.06)
    readings = iter([11.2, 10.5, 9.9, 9.2, 8.8, 8.8, None])
    assert timers.warm_up(lambda rounds: {"ours": [next(readings)]})
    assert next(readings) is None
    drifting = (1.1**step for step in range(10_000))
    assert not timers.warm_up(lambda rounds: {"ours": [next(drifting)]})


@pytest.mark.gpu
def test_a_kernel_that_the_graph_misses_is_wrong():
    stale = torch.empty(1024, device=DEVICE)

    def skips_capture(x):
        if not torch.cuda.is_current_stream_capturing():
            torch.add(x, x, out=stale)
        return stale

    assert "replayed from a CUDA graph" in measure(ours=skips_capture).reason


@pytest.mark.gpu
def test_every_timed_call_has_its_own_input_and_output():
    addresses = []

    def ours(x):
        y = x + x
        addresses.extend((x.data_ptr(), y.data_ptr()))
        return (y,)

    timers.Graph(ours, RotatingBuffers([torch.ones(1024, device=DEVICE)], 50))
    assert len(set(addresses)) == 100


@pytest.mark.gpu
def test_missing_and_wrong_peers_are_left_out_by_name():
    peers = {
        "good": lambda: lambda x: x * 2,
        "missing": lambda: require("no_such_package", "double"),
        "wrong": lambda: lambda x: x * 3,
    }
    measurement = measure(peers=peers)
    assert list(measurement.timings) == ["ours", "eager", "good"]
    assert measurement.absent_peers["missing"] == "no_such_package is not installed"
    assert "WrongResult" in measurement.absent_peers["wrong"]
    assert len(derive.native_calls(measurement)) == len(derive.speedup_vs_peer(measurement)) == 3


@pytest.mark.parametrize(
    ("choice", "absent"), [("", ["tuned"]), ("All", []), ("none", ["plain", "tuned"])]
)
def test_a_peer_that_tunes_runs_on_request(monkeypatch, choice, absent):
    monkeypatch.setenv("KERNELZOO_PEERS", choice)
    peers = dict.fromkeys(("plain", "tuned"), lambda: lambda x: x * 2)
    reasons = measure(peers=peers, tuning=("tuned",)).absent_peers
    assert [name for name, reason in reasons.items() if "KERNELZOO_PEERS" in reason] == absent


def test_a_mistyped_choice_of_peers_is_refused(monkeypatch):
    monkeypatch.setenv("KERNELZOO_PEERS", "quack")
    with pytest.raises(UserError, match="KERNELZOO_PEERS is 'quack'; expected one of usual"):
        measure()


def test_a_repacked_peer_is_differentiated_in_its_own_layout_and_packed_once():
    pack = mock.Mock(wraps=lambda x, grad: (x.detach().T.contiguous().requires_grad_(), grad))
    peer = Repacked(lambda own: 2 * own.T, pack, lambda y, grad: (y, grad.T))
    run = replace(DOUBLE, output_grads=1).runner(peer)
    x, grad = torch.randn(2, 3, 5).unbind()
    for _ in range(2):
        torch.testing.assert_close(run(x, grad), (2 * x, 2 * grad))
    assert pack.call_count == 1


@pytest.mark.gpu
def test_no_graph_holds_a_peers_packing():
    def pack(x):
        assert not torch.cuda.is_current_stream_capturing()
        return (x.clone(),)

    measurement = measure(peers={"own": lambda: Repacked(lambda x: x * 2, pack)})
    assert derive.peers(measurement) == ["own"]


@pytest.mark.gpu
def test_small_cases_are_also_timed_behind_an_ordinary_kernel():
    peers = {"plain": lambda: lambda x: x * 2}
    small, large = measure(peers=peers), measure(peers=peers, bytes_moved=1 << 30)
    assert len(derive.lone_latency(small)) == len(derive.lone_speedup_vs_peer(small)) == 3
    assert derive.lone_latency(large) == derive.lone_speedup_vs_peer(large) == []


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_the_floor_is_the_larger_of_bytes_and_flops(dtype):
    if dtype.itemsize == 1 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("no FP8 tensor cores")
    heavy = replace(DOUBLE, flops=10**15, flops_dtype=dtype)
    assert ceilings.floor_seconds(heavy, DEVICE) == 10**15 / ceilings.flops_per_second(
        DEVICE, dtype
    )
    assert ceilings.floor_seconds(DOUBLE, DEVICE) == 8192 / ceilings.copy_bytes_per_second(DEVICE)


def test_the_effort_sets_the_rounds(monkeypatch):
    name = "device_times" if DEVICE.type == "cuda" else "host_times"
    measure()  # The ceilings use the same timer, once.
    monkeypatch.setattr(timers, name, spy := mock.Mock(wraps=getattr(timers, name)))
    measurement = measure(Effort(rounds=5, warm_up_rounds=2), bytes_moved=1 << 30)
    assert [call.args[-1] for call in spy.call_args_list][-2:] == [2, 5]
    assert len(derive.latency(measurement)) == 5


@pytest.mark.gpu
def test_only_a_far_slower_baseline_has_its_graph_cut_short():
    def slow(x):
        torch.cuda._sleep(2_000_000)
        return x * 2

    def calls_captured(**changes):
        with mock.patch.object(timers, "Graph", wraps=timers.Graph) as graph:
            measurement = measure(bytes_moved=1 << 27, **changes)
        assert derive.is_sound(measurement)
        return [call.args[2] for call in graph.call_args_list if len(call.args) > 2]

    measure()  # The ceilings capture graphs too, once.
    assert calls_captured() == calls_captured(peers={"slow": lambda: slow}) == []
    (calls,) = calls_captured(reference=slow)
    assert calls < 16


def test_a_loop_gives_each_timed_call_fresh_inputs():
    seen = []

    def add_one(x):
        seen.append(x[0].item())
        x.add_(1)

    buffers = RotatingBuffers([torch.zeros(4, device=DEVICE)], 3)
    assert len(timers.loop_times({"ours": add_one}, buffers, DEVICE, rounds=2)["ours"]) == 2
    assert len(seen) >= 4
    assert not any(seen)


@pytest.mark.gpu
def test_a_loop_admits_a_peer_that_waits_for_the_gpu():
    peers = {"waits": lambda: lambda x: x * (2 + 0 * x[0].item())}
    measurement = measure(loop=True, peers=peers)
    assert measurement.wall_clock
    assert derive.peers(measurement) == ["waits"]


@pytest.mark.gpu
def test_only_those_that_wait_are_timed_in_a_loop():
    def waits(x):
        return x * (2 + 0 * x[0].item())

    peers = {"waits": lambda: waits, "plain": lambda: lambda x: x * 2}
    measurement = measure(reference=waits, peers=peers, waiting=("eager", "waits"))
    assert not measurement.wall_clock
    assert [name for name, timing in measurement.timings.items() if timing.looped] == [
        "eager",
        "waits",
    ]
    assert "Timed in a loop, since they wait for the GPU: eager, waits" in str(
        tables.tables([measurement])
    )


def test_inputs_that_are_mostly_unread_get_fewer_copies(monkeypatch):
    monkeypatch.setattr(harness, "RotatingBuffers", spy := mock.Mock(wraps=RotatingBuffers))
    monkeypatch.setattr(harness, "copies_for", lambda size, device: (1 << 20) // size)
    monkeypatch.setattr(harness, "_BEYOND_L2_BYTES", 10 * 8192)
    for held in (1 << 10, 1 << 15, 1 << 18):
        measure(
            inputs=lambda draw, held=held: [draw.normal(held, dtype=torch.float32)],
            ours=lambda x: x[:1024] * 2,
            reference=lambda x: x[:1024] * 2,
        )
    assert [call.args[1:] for call in spy.call_args_list] == [(128,), (32, 128), (10, 128)]
    sets = RotatingBuffers([torch.ones(4, device=DEVICE)], 2, calls=5).sets
    assert [x.data_ptr() == sets[0][0].data_ptr() for (x,) in sets] == [True, False] * 2 + [True]
