import numpy as np
import pytest

from kernelzoo_bench.stats.change_points import exact_steps, noisy_steps
from validation import history

from ..made_up import outside_data


def series(*levels, noise=0.005, seed=0):
    values = np.concatenate([np.full(count, level, float) for level, count in levels])
    return (values * np.random.default_rng(seed).lognormal(0, noise, len(values))).tolist()


def found(values):
    return [(step.index, round(step.ratio, 1)) for step in noisy_steps(values, 0.02)]


def test_steps_are_found_where_they_are_and_spikes_are_not():
    assert found(series((1, 20), (1.3, 15), (0.65, 9))) == [(20, 1.3), (35, 0.5)]
    assert found(series((1, 20), (3, 1), (1, 20))) == []
    assert found(series((3, 1), (1, 20))) == []


@pytest.mark.parametrize("points", [1, 2, 3])
def test_the_newest_commits_count(points):
    assert found(series((1, 12), (1.1, points))) == [(12, 1.1)]


def test_a_series_is_held_to_its_own_noise():
    assert found(series((1, 25), (1.1, 1), noise=0.005)) == [(25, 1.1)]
    assert found(series((1, 25), (1.1, 1), noise=0.1)) == []


def test_short_and_constant_series():
    assert found([1, 1, 1, 9]) == []
    assert found([1, 1, 1, 1, 9]) == [(4, 9)]
    assert found([2.5] * 50) == []
    assert found([1.0] * 20 + [1.01] * 20) == []


def test_exact_metrics_need_two_points_and_may_be_zero():
    steps = exact_steps([0, 0, 4096, 4100, 4200, 0], 0.01)
    assert [(step.index, step.after) for step in steps] == [(2, 4096), (4, 4200), (5, 0)]
    assert exact_steps([1e-9, 9e-9], 0.25, floor=1e-7) == []


def test_three_percent_is_found_in_two_percent_of_noise():
    assert history.small_steps(0.03, 200) >= 180
    assert history.small_steps(0, 200) <= 4


def test_ligers_public_history():
    many = history.liger_series(outside_data("liger_gpu_history"))
    assert len(many) == 140
    assert history.alarms(many, 0) <= 2
    assert history.alarms(many, 0.1) >= 105
    assert history.alarms(many, 0.3) >= 120


def test_a_short_series_can_hold_two_steps_but_spikes_are_none():
    assert [step.index for step in noisy_steps([2, 2, 2, 4, 4, 4, 3, 3, 3], 0.02)] == [3, 6]
    assert noisy_steps([2, 2, 2, 4, 2, 2, 3, 2, 2], 0.02) == []


def test_a_step_at_the_edge_of_a_window_is_found_once():
    values = [1 + 0.001 * (n % 7) + 0.1 * (n >= 1000) + 0.1 * (n >= 2001) for n in range(2500)]
    assert [step.index for step in noisy_steps(values, 0.02)] == [1000, 2001]


def test_a_spike_before_a_step_does_not_put_the_blame_on_a_good_commit():
    values = series((1, 20), (1.2, 1), (1, 1), (1.2, 8))
    assert [step.index for step in noisy_steps(values, 0.02)] == [22]


@pytest.mark.parametrize("before", [3, 12])
@pytest.mark.parametrize("first", [1.35, 1.45])
def test_a_step_is_not_laid_on_the_commit_after_it(before, first):
    assert [index for index, _ in found(series((1, before), (first, 1), (1.35, 1)))] == [before]
