import os
import subprocess
import sys
import warnings
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

import kernelzoo as kz
from kernelzoo.runtime import plans
from kernelzoo.runtime.architectures import specialized
from kernelzoo.runtime.device import Device, describe
from kernelzoo.runtime.dispatch import matcher
from kernelzoo.runtime.triton_internals import direct_launch
from kernelzoo_bench.inspect.fake_driver import STREAM

from . import offline_gpu

HOPPER = Device(0, 90, 132, 227 << 10)
FAMILIES = ("kernelzoo.loss", "kernelzoo.mlp", "kernelzoo.fp8", "kernelzoo.moe")


def _three_calls(route, expected_public_calls):
    os.environ["KERNELZOO_LAUNCHER"] = route
    x, residual, weight = torch.zeros(5, 96), torch.zeros(5, 96), torch.zeros(96)
    public = triton.JITFunction.run
    with mock.patch.object(triton.JITFunction, "run", autospec=True, side_effect=public) as spy:
        for _ in range(3):
            kz.fused_add_rmsnorm(x, residual, weight)
    assert spy.call_count == expected_public_calls


@pytest.mark.parametrize(("route", "public_calls"), [("direct", 1), ("public", 3)])
def test_both_routes_hand_the_driver_the_same_launch(route, public_calls):
    launches = offline_gpu.in_subprocess(90, _three_calls, route, public_calls)
    first, *later = [[0 if a is None else a for a in launch.arguments] for launch in launches]
    assert first[3] == STREAM
    assert later == [first, first]


def _call_from_another_device():
    x, residual, weight = torch.zeros(5, 96), torch.zeros(5, 96), torch.zeros(96)
    kz.fused_add_rmsnorm(x, residual, weight)
    with (
        mock.patch("kernelzoo.runtime.launcher.current_device", lambda: 1),
        mock.patch("torch.cuda.device") as switch,
    ):
        kz.fused_add_rmsnorm(x, residual, weight)
    switch.assert_called_once_with(0)


def test_a_launch_switches_to_the_tensors_device():
    assert len(offline_gpu.in_subprocess(90, _call_from_another_device)) == 2


@pytest.fixture
def warned(monkeypatch):
    """The texts of the warnings about fast paths, with none of Python's own filtering."""
    monkeypatch.setattr("kernelzoo.runtime.fast_paths._warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(w.message) for w in caught if w.category is kz.FastPathWarning]


def test_an_unknown_triton_takes_the_public_route_and_says_so_once(monkeypatch, warned):
    monkeypatch.setattr(triton, "__version__", "4.0.0")
    assert [direct_launch(object(), (1, 1, 1)) for _ in range(2)] == [None, None]
    (text,) = warned()
    assert "need Triton 3.6 to 3.9, and this is 4.0.0" in text and "more host time" in text


def test_asking_for_the_public_route_draws_no_warning(monkeypatch, warned):
    monkeypatch.setenv("KERNELZOO_LAUNCHER", "public")
    assert (direct_launch(object(), (1, 1, 1)), warned()) == (None, [])


@pytest.mark.parametrize("family", FAMILIES)
def test_hopper_gets_its_own_kernels_without_a_warning(family, warned):
    assert specialized(HOPPER, family).__name__ == f"{family}.hopper.launch"
    assert (specialized(replace(HOPPER, index=None), family), warned()) == (None, [])


@pytest.mark.parametrize(
    ("capability", "version", "cause"),
    [(100, "3.9.0", "tuned for sm_100"), (80, "3.6.0", "tuned for sm_80"), (90, "4.0.0", "4.0.0")],
)
def test_a_card_or_a_triton_that_turns_the_fast_kernels_off_warns_once(
    monkeypatch, warned, capability, version, cause
):
    monkeypatch.setattr(triton, "__version__", version)
    for family in FAMILIES * 2:
        assert specialized(replace(HOPPER, capability=capability), family) is None
    (text,) = warned()
    assert cause in text and "gated_mlp" in text


def test_gluon_can_be_switched_off(monkeypatch, warned):
    monkeypatch.setenv("KERNELZOO_GLUON", "off")
    assert [specialized(HOPPER, family) for family in FAMILIES] == [None] * len(FAMILIES)
    (text,) = warned()
    assert "KERNELZOO_GLUON is off" in text
    monkeypatch.setenv("KERNELZOO_GLUON", "0")
    with pytest.raises(ValueError, match="KERNELZOO_GLUON is '0'; expected 'on' or 'off'"):
        specialized(HOPPER, FAMILIES[0])


def _large_mlp_without_gluon():
    for name in [name for name in sys.modules if ".hopper" in name or name.endswith(".tma")]:
        del sys.modules[name]
    sys.modules["kernelzoo.runtime.gluon"] = None
    x, weight = torch.zeros(2, 1024, 1024, dtype=torch.bfloat16)
    with pytest.warns(kz.FastPathWarning, match="could not load its hopper kernels.*gluon"):
        kz.gated_mlp(x, weight, weight, weight)


def test_a_broken_gluon_costs_only_speed():
    launches = offline_gpu.in_subprocess(90, _large_mlp_without_gluon)
    assert [launch.name for launch in launches] == ["gated_projection_fwd_tiled"]


def test_the_package_imports_without_gluon():
    script = "import sys; sys.modules['triton.experimental.gluon'] = None; import kernelzoo"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def _norm_with_fusion_off_by_default():
    os.environ["TRITON_DEFAULT_FP_FUSION"] = "0"
    kz.rms_norm(torch.zeros(5, 96, dtype=torch.float16), torch.zeros(96, dtype=torch.float16))


def test_multiplies_and_adds_are_fused_whatever_tritons_default():
    (launch,) = offline_gpu.in_subprocess(90, _norm_with_fusion_off_by_default)
    assert "fma.rn.f32" in launch.ptx


def test_an_unknown_route_is_refused(monkeypatch):
    monkeypatch.setenv("KERNELZOO_LAUNCHER", "fast")
    with pytest.raises(ValueError, match="KERNELZOO_LAUNCHER is 'fast'"):
        direct_launch(object(), (1, 1, 1))


def test_a_gpu_that_is_too_old_says_so(monkeypatch):
    card = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    with pytest.raises(RuntimeError, match=r"8.0 or later; cuda:0 is Tesla T4 \(7.5\)"):
        describe(torch.device("cuda:0"))


def test_a_plan_serves_only_calls_like_its_example():
    planner = mock.Mock()
    planned = plans.Planned(planner)
    x = torch.zeros(4, 4)
    for tensor, option in [(x, 1), (x + 1, 1), (x.T, 1), (x.half(), 1), (x[1:], 1), (x, 2)]:
        planned.run((tensor,), option)
    assert (planner.call_count, planner.return_value.call_count) == (5, 6)


def test_a_tensor_given_twice_reuses_its_plan():
    planner = mock.Mock()
    planned, x = plans.Planned(planner), torch.zeros(4)
    for tensors in [(x, x), (x, x), (x, x + 1), (x,)]:
        planned.run(tensors)
    assert planner.call_count == 2


def test_plans_are_dropped_once_there_are_many():
    planner = mock.Mock(return_value=lambda x: None)
    planned, x = plans.Planned(planner), torch.zeros(1)
    for option in [*range(5000), 0]:
        planned.run((x,), option)
    assert planner.call_count == 5001


def test_a_match_on_repeated_tensors_needs_the_same_repeats():
    x, y = torch.zeros(4), torch.zeros(2)
    matches = matcher((x, y, x))
    assert matches(x, y, x) and matches(z := x + 1, y, z)
    assert not (matches(x, y, x + 1) or matches(y, y, x) or matches(y, x, y))
