"""Which rounds a case gets. The graphs here are made up, so that no clock decides."""

from collections import Counter
from dataclasses import replace
from statistics import median
from unittest import mock

import pytest
import torch

from kernelzoo_bench.measure import harness, rounds, timers
from kernelzoo_bench.measure.rotating_buffers import RotatingBuffers
from kernelzoo_bench.schema import derive
from kernelzoo_bench.schema.effort import FULL, TRACKED
from kernelzoo_bench.schema.records import CaseId

from .test_harness import DEVICE, DOUBLE

CPU = torch.device("cpu")
HEAVY = replace(DOUBLE, flops=10**12, bytes_moved=1 << 20, peers={"rival": lambda: DOUBLE.ours})


@pytest.fixture
def measure(monkeypatch):
    """Ours takes 1 ms between the peers, and 3% longer without them."""
    stock_admit = harness._admit

    def admit(*arguments, waits=False, **options):
        return replace(stock_admit(*arguments, **options), graph=None if waits else "a graph")

    def admit_peers(loaders, admit, *others):
        for name, load in loaders.items():
            admit(name, load())
        return {}

    def device_times(graphs, count):
        seconds = {"ours": 1e-3 if "rival" in graphs else 1.03e-3, "eager": 2e-3, "rival": 1.5e-3}
        return {name: [seconds[name]] * count for name in graphs}

    monkeypatch.setattr(harness, "_admit", admit)
    monkeypatch.setattr(harness, "admit_peers", admit_peers)
    monkeypatch.setattr(timers, "device_times", device_times)

    def measure(effort, **changes):
        own = harness.measure(CaseId("toy", {}, "1"), replace(HEAVY, **changes), CPU, effort=effort)
        assert derive.is_sound(own)
        return own

    return measure


@pytest.mark.parametrize("waiting", [(), ("eager",)])
def test_a_heavy_cases_history_does_not_depend_on_its_peers(measure, waiting):
    alone, contested = (measure(TRACKED, peers=own, waiting=waiting) for own in ({}, HEAVY.peers))
    assert derive.latency(alone) == derive.latency(contested)
    assert median(derive.latency(contested)) == 1.03e-3
    assert median(derive.speedup_vs_peer(contested)) == pytest.approx(1.5)
    assert (contested.peers_from, alone.peer_turns) == ("", None)
    assert contested.peer_turns.alone == contested.timings["ours"]
    assert len(derive.speedup(contested)) == len(derive.latency(contested))


def test_a_single_run_has_all_in_the_same_21_rounds(measure):
    own = measure(FULL)
    assert ([*own.timings], own.peer_turns) == (["ours", "eager", "rival"], None)
    assert derive.latency(own) == [1e-3] * 21


@pytest.mark.parametrize(("scatter", "count"), [(0.001, 11), (0.02, 21)])
def test_rounds_end_early_only_if_everyones_samples_agree(scatter, count):
    def sample(number):
        return {"ours": [1.0] * number, "eager": [1 + scatter * (n % 3) for n in range(number)]}

    assert {*map(len, rounds.latencies(sample, 21, may_stop=True).values())} == {count}
    assert {*map(len, rounds.latencies(sample, 21, may_stop=False).values())} == {21}


@pytest.mark.parametrize(("seconds", "count"), [(0.02, 7), (0.06, 4), (1.0, 3)])
def test_the_slower_a_waiting_baseline_the_fewer_its_samples(measure, seconds, count):
    with mock.patch.object(timers, "loop_times", return_value={"eager": [seconds]}):
        eager = measure(FULL, waiting=("eager",)).timings["eager"]
    assert (eager.looped, eager.latency_seconds) == (True, [seconds] * count)


def test_an_in_place_ops_host_cost_is_timed_on_its_declared_inputs(measure):
    seen = Counter()

    def double(x):
        seen[x[0].item()] += 1
        x.mul_(2)

    measure(TRACKED, ours=double, overwrites=(0,), peers={})
    assert len(seen) == 1 and seen.total() > 11


def test_a_slow_rival_makes_few_calls_for_its_host_cost():
    calls = Counter()
    runs = {name: lambda _, name=name: calls.update([name]) for name in ("ours", "slow", "fast")}
    brief = {"slow": 0.05, "fast": 1e-5}
    timers.host_times(runs, RotatingBuffers([None], 64), DEVICE, 1, brief)
    assert calls == {"ours": 1 + 64, "slow": 1 + 2, "fast": 1 + 64}


@pytest.mark.gpu
def test_on_a_gpu_a_heavy_cases_peers_have_turns_of_their_own():
    with torch.cuda.stream(torch.cuda.Stream()):
        own = harness.measure(CaseId("toy", {}, "1"), HEAVY, DEVICE, effort=TRACKED)
    assert derive.is_sound(own)
    assert ([*own.timings], [*own.peer_turns.timings]) == (["ours", "eager"], ["ours", "rival"])
