import copy
import math

import pytest
import safetensors.torch
import torch
from torch.nn import Linear
from torch.nn.functional import gelu

import kernelzoo as kz
from examples import fp8_distilgpt2
from kernelzoo.runtime.plans import forget_plans

from .promises import assert_same_bits


def layers(backend, dtype=torch.float16, bias=True, out_features=64, seed=0):
    torch.manual_seed(seed)
    options = (bias, backend.device, dtype)
    return Linear(64, 256, *options), Linear(256, out_features, *options)


def error(block, up, down, x):
    with torch.no_grad():
        expected = down(gelu(up(x), approximate="tanh")).float()
    return (block(x) - expected).norm() / expected.norm()


@pytest.mark.parametrize("size", [1e-3, 1, 300])
def test_it_finds_its_scales_at_any_size(backend, dtype, size):
    up, down = layers(backend, dtype, bias=size == 1, out_features=32)
    batch, x = backend.draw().normal(2, 3, 8, 64, dtype=dtype, std=size)
    block = kz.nn.FP8FeedForward(up, down, batch)
    assert block(x).dtype == dtype
    assert error(block, up, down, x) < 0.07
    assert error(block, up, down, 8 * x) < 0.07


def test_an_outlying_channel_does_not_drown_the_rest(backend):
    up, down = layers(backend, torch.float32, bias=False)
    batch, x = backend.draw().normal(2, 16, 64, dtype=torch.float32)
    batch[:, 0] *= 1e5
    x[:, 0] *= 1e5
    up.weight.data[:, 0] /= 1e5
    assert error(kz.nn.FP8FeedForward(up, down, batch), up, down, x) < 0.07


def test_a_channel_may_be_silent_in_the_batch(backend):
    up, down = layers(backend)
    batch, x = backend.draw().normal(2, 16, 64, dtype=torch.float16)
    batch[:, :40] = 0
    assert error(kz.nn.FP8FeedForward(up, down, batch), up, down, x) < 0.07


def test_residual_storage_casts_and_compilation(backend, tmp_path):
    x = backend.draw().normal(5, 64, dtype=torch.float32)
    up, down = layers(backend, torch.float32)
    block = kz.nn.FP8FeedForward(up, down, x)
    expected = block(x)
    up.bias.data.zero_()
    torch.testing.assert_close(block(x, x), expected + x)

    safetensors.torch.save_file(block.state_dict(), tmp_path / "block.safetensors")
    loaded = kz.nn.FP8FeedForward(*layers(backend, torch.float32, seed=1), 100 * x)
    loaded.load_state_dict(safetensors.torch.load_file(tmp_path / "block.safetensors"))
    torch.compiler.reset()
    for same in (loaded, copy.deepcopy(block), torch.compile(block, fullgraph=True)):
        assert_same_bits(same(x), expected)

    assert (block.half()(x.half()) - expected).norm() < 0.02 * expected.norm()
    with pytest.raises(TypeError, match="x has dtype torch.float32; expected .*like the module"):
        block(x)
    with pytest.raises(ValueError, match="x requires grad"):
        block(x.half().requires_grad_())


def test_what_cannot_be_calibrated_is_named(backend):
    up, down = layers(backend)
    batch = backend.draw().normal(4, 64, dtype=torch.float16)
    for given, message in [
        ((up, "down", batch), "down is a str"),
        ((Linear(60, 256), down, batch), "up maps 60 features to 256"),
        ((up, up, batch), r"down.weight has shape \[256, 64\]"),
        ((up, copy.deepcopy(down).float(), batch), "down.weight has dtype"),
        ((up, down, batch[:0]), "at least one row"),
        ((up, down, batch[:, :48]), "of 64 values"),
        ((up, down, batch * 0), "all zeros"),
        ((up, down, batch * math.inf), "calibration holds NaN or an infinity"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            kz.nn.FP8FeedForward(*given)


def test_distilgpt2_keeps_its_blocks_and_its_perplexity(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    forget_plans()
    try:
        errors, before, after = fp8_distilgpt2.compare(
            "cuda" if torch.cuda.is_available() else "cpu", 96
        )
    except OSError as reason:
        pytest.skip(f"the model could not be downloaded: {reason}")
    finally:
        forget_plans()
    assert len(errors) == 6
    assert all(error < 0.11 and cosine > 0.994 for error, cosine in errors)
    assert after < 1.05 * before
