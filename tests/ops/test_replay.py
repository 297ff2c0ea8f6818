"""Replays, of a kernel that adds CPU floats at the addresses that it is given."""

import ctypes
from unittest import mock

import pytest
import torch

from kernelzoo.runtime import launcher, replay
from kernelzoo.runtime.device import Device
from kernelzoo.runtime.triton_internals import DirectLaunch

SIZE = 8


def floats_at(address):
    return (ctypes.c_float * SIZE).from_address(address)


def add_at(stream, left, right, out):
    pairs = zip(floats_at(left), floats_at(right) if right else [1] * SIZE, strict=True)
    floats_at(out)[:] = [a + b for a, b in pairs]


class Add(launcher.Launch):
    """Without a right operand it adds 1."""

    def __init__(self):
        self._index, self._others, self._direct = 0, (), None

    def _launch_publicly(self, leading, aligned):
        add_at(None, *[0 if tensor is None else tensor.data_ptr() for tensor in leading])
        self._direct = DirectLaunch(add_at, (), (), None)


@pytest.fixture
def add(monkeypatch):
    monkeypatch.setattr(replay, "describe", lambda device: Device(0, 90, 132, 227 << 10))
    monkeypatch.setattr(launcher, "current_device", lambda: 0)
    monkeypatch.setattr(launcher, "current_stream", lambda index: 0)
    return Add().run


@pytest.fixture
def steps(add):
    def function(tensors, twice=False):
        x, _, y = tensors
        first, (second, third) = torch.empty(SIZE), torch.empty(2, SIZE)
        out = torch.empty(SIZE)
        add(x[SIZE:], y[:SIZE], first)
        add(first, None, second)
        add(second, x[:SIZE], third)
        add(third, first, out)
        return [out.mul_(2) if twice else out, None, y, out]

    return replay.Replayed(mock.Mock(wraps=function))


def check(steps, x, y, *options):
    out, nothing, same, again = steps.run([x, None, y], *options)
    assert torch.equal(out, (2 * (x[SIZE:] + y[:SIZE]) + 1 + x[:SIZE]) * (2 if options else 1))
    assert nothing is None and same is y and again is out
    return out


def draw(size=2 * SIZE):
    return torch.randint(1000, (size,)).float()


@pytest.mark.parametrize("inference", [False, True])
def test_later_calls_only_launch_and_have_results_of_their_own(steps, add, inference):
    add(draw(), draw(), draw())  # A launch that has been bound before is recorded too.
    with torch.inference_mode(inference):
        results = [check(steps, draw(), draw()) for _ in range(3)]
    assert steps.function.call_count == 1
    assert len({result.data_ptr() for result in results}) == 3
    assert results[-1].untyped_storage().nbytes() == 4 * SIZE


@pytest.mark.parametrize("shift", [0, 4])
def test_arguments_may_share_memory_in_the_recorded_call_alone(steps, shift):
    both = draw(3 * SIZE)
    check(steps, both[shift : shift + 2 * SIZE], both[: 2 * SIZE])
    check(steps, draw(), draw())
    check(steps, *[draw()] * 2)
    assert steps.function.call_count == 1


def test_another_layout_is_recorded_anew(steps):
    for size in (2 * SIZE, SIZE, 2 * SIZE, SIZE):
        check(steps, draw(), draw(size))
    assert steps.function.call_count == 2


def test_unaligned_calls_are_neither_recorded_nor_replayed(steps):
    for first, calls in ((1, 1), (0, 2), (1, 3), (0, 3)):
        check(steps, draw(2 * SIZE + first)[first:], draw())
        assert steps.function.call_count == calls


def test_an_op_of_torchs_is_never_left_out(steps):
    for _ in range(3):
        check(steps, draw(), draw(), True)
    assert steps.function.call_count == 3


@pytest.mark.parametrize("view", [lambda x, out: x[4:], lambda x, out: out[4:]])
def test_a_result_that_is_a_view_stays_one(add, view):
    def function(tensors):
        add(tensors[0], None, out := torch.empty(SIZE))
        return out, view(tensors[0], out)

    steps = replay.Replayed(function)
    for x in (draw(SIZE), draw(SIZE)):
        out, found = steps.run([x])
        assert torch.equal(out, x + 1) and found.data_ptr() == view(x, out).data_ptr()


def test_a_recording_that_fails_leaves_nothing_behind(steps):
    steps.function.side_effect = torch.OutOfMemoryError
    with pytest.raises(torch.OutOfMemoryError):
        check(steps, draw(), draw())
    assert not launcher.recordings
    steps.function.side_effect = None
    for _ in range(2):
        check(steps, draw(), draw())
    assert steps.function.call_count == 2
