import pytest
import torch

from kernelzoo_bench.measure.accuracy import Oracle, WrongResult


def test_one_bad_element_among_a_million_is_seen():
    x = torch.linspace(1, 2, 10**6).bfloat16()
    oracle, output = Oracle(lambda x: (x * 3,), [x]), x * 3
    assert 0 < oracle.judge((output,)) < 2**-8
    output[5] += 0.25
    with pytest.raises(WrongResult, match="largest error"):
        oracle.judge((output,))


def test_eagers_own_error_sets_the_tolerance():
    def lossy(x):
        return ((x + 64) - 64,)

    x = torch.linspace(0, 1, 1000).half()
    oracle, error = Oracle(lossy, [x]), lossy(x)[0] - x
    assert oracle.judge((x + 1.9 * error,)) > 0.01
    with pytest.raises(WrongResult):
        oracle.judge((x + 2.1 * error,))


def test_nan_and_infinity_must_be_where_the_reference_has_them():
    x = torch.tensor([1, torch.nan, torch.inf])
    oracle = Oracle(lambda x: (x,), [x])
    assert oracle.judge((x.clone(),)) == 0
    for wrong in ([1, 0, torch.inf], [1, torch.nan, -torch.inf], [torch.nan, torch.nan, torch.inf]):
        with pytest.raises(WrongResult):
            oracle.judge((torch.tensor(wrong),))


def test_a_reference_that_overflows_cannot_excuse_everything():
    with pytest.raises(ValueError, match="overflows"):
        Oracle(lambda x: (x * x,), [torch.tensor([300.0]).half()])
