"""What the FP8 blocks compute, and how they treat their arguments."""

import math
import random

import pytest
import torch

from benchmarks.bench_fp8 import block_inputs
from benchmarks.references import fp8 as reference
from benchmarks.references.fp8 import FP8

from .fp8_blocks import REGIONS, TARGETS, arguments, assert_right, nans, op, tensors_of
from .promises import LAYOUTS, assert_same_bits, laid_out, storage_of

each_region = pytest.mark.parametrize("region", REGIONS)


def exact(region, named):
    return getattr(reference, f"fp8_ffn_{region}")(**named)


def bits(tensor):
    return tensor.view(torch.uint8)


@pytest.mark.parametrize("zero_residual", [False, True])
@pytest.mark.parametrize(("region", "rows", "k", "width"), TARGETS)
def test_flashrts_accuracy_bounds(backend, region, rows, k, width, zero_residual):
    if backend.name == "interpreter":
        pytest.skip("the interpreter rounds to bf16 differently")
    inputs = block_inputs(backend.draw(), region, rows, k, width)
    if zero_residual:
        inputs[7].zero_()
    got = op(region)(*inputs).float().flatten()
    expected = getattr(reference, f"fp8_ffn_{region}")(*inputs).float().flatten()
    errors = (got - expected).abs()
    assert errors.max() <= 0.0390625
    assert errors.quantile(0.99) <= 0.0078125
    assert errors.mean() <= 0.001
    assert torch.cosine_similarity(got, expected, 0) >= 0.999
    assert errors.norm() <= 0.005 * expected.norm()


@each_region
def test_every_scale_and_vector(backend, dtype, region):
    named = arguments(backend.draw(), region, k=144, width=656, dtype=dtype)
    expected = exact(region, named).float()
    assert (assert_right(named) - expected).norm() <= 0.01 * expected.norm()


@pytest.mark.parametrize("seed", range(12))
def test_any_sizes_and_layouts(backend, seed):
    pick = random.Random(seed)
    leading = [pick.choice([1, 2, 3, 7]) for _ in range(pick.randint(0, 3))]
    k, width, out_width = (16 * pick.randint(1, 20) for _ in range(3))
    dtype = pick.choice(backend.dtypes)
    named = arguments(backend.draw(seed), REGIONS[seed % 2], leading, k, width, dtype, out_width)
    assert_right(
        named | {n: laid_out(t, pick.choice([*LAYOUTS])) for n, t in tensors_of(named).items()}
    )


@each_region
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_change_no_bit_and_only_out_is_written(backend, region, layout):
    named = arguments(backend.draw(), region)
    expected = op(region)(**named)
    inputs = {name: laid_out(tensor, layout) for name, tensor in tensors_of(named).items()}
    out = laid_out(torch.zeros_like(expected), layout)
    before = [storage_of(tensor).clone() for tensor in (out, *inputs.values())]
    assert op(region)(**(named | inputs), out=out) is out
    before[0].as_strided(out.shape, out.stride(), out.storage_offset()).copy_(expected)
    for tensor, old in zip((out, *inputs.values()), before, strict=True):
        assert_same_bits(bits(storage_of(tensor)), bits(old))


@each_region
def test_alignment_may_change_between_calls(backend, region):
    named = arguments(backend.draw(), region, leading=(2,))
    named["hidden_scratch"] = nans(2, 80, dtype=FP8, device=backend.device)
    expected = op(region)(**named)
    for name, tensor in tensors_of(named).items():
        assert_same_bits(op(region)(**named | {name: laid_out(tensor, "unaligned")}), expected)


@each_region
def test_thousands_of_rows(backend, region):
    rows = 5001 if backend.name == "cuda" else 300
    named = arguments(backend.draw(), region, (rows,), 1040, 144)
    if region == "residual":
        named["input_scratch"] = nans(rows + 1, 1040, dtype=FP8, device=backend.device)
    assert_right(named)


@each_region
@pytest.mark.parametrize(
    ("leading", "k", "width"), [((0,), 16, 16), ((3, 0), 32, 64), ((2,), 0, 16), ((2,), 16, 0)]
)
def test_empty(backend, region, leading, k, width):
    assert_right(arguments(backend.draw(), region, leading, k, width, out_width=16))


@pytest.mark.parametrize("shape", [(48,), (1, 1, 48), (3, 1, 48), (5, 48)])
def test_gate_and_residual_broadcast(backend, shape):
    draw = backend.draw()
    gate, residual = (draw.normal(*shape, dtype=torch.float16) for _ in range(2))
    assert_right(arguments(draw, "gated") | {"gate": gate, "residual": residual})


@each_region
def test_rows_over_two_billion_elements_apart(backend, region):
    named = arguments(backend.draw(), region, leading=(3,))
    for name in ("x", "residual"):
        spread = named[name].new_empty(2**31 + 128).as_strided((3, 48), (2**30 + 16, 1))
        assert_right(named | {name: spread.copy_(named[name])})


@each_region
def test_values_beyond_the_range_saturate(backend, region):
    named = arguments(backend.draw(), region, dtype=torch.float32) | {"hidden_scale": 1e-4}
    if region == "residual":
        named["x"][0, 0, :3] = torch.tensor([1e30, math.inf, -math.inf])
    assert assert_right(named).isfinite().all()


@each_region
def test_a_nan_stays_in_its_token(backend, region):
    if backend.name == "interpreter":
        pytest.skip("the interpreter reads an FP8 NaN as a number")
    named = arguments(backend.draw(), region, leading=(5,))
    expected = op(region)(**named)
    named["x"][2, 7] = expected[2] = math.nan
    assert_same_bits(op(region)(**named), expected)


@pytest.mark.parametrize(
    ("region", "names"),
    [("gated", ["gate"]), ("gated", ["residual"]), ("residual", ["x", "residual"])],
)
def test_out_may_be_an_input(backend, region, names):
    named = arguments(backend.draw(), region)
    out = named[names[0]]
    named |= dict.fromkeys(names, out)
    expected, version = op(region)(**named), out._version
    assert_same_bits(op(region)(**named, out=out), expected)
    assert out._version > version


def test_overlapping_buffers_are_refused(backend):
    named = arguments(backend.draw(), "gated", (4,), 48, 48)
    shifted = named["residual"].new_zeros(5, 48)
    for changes, message in [
        ({"hidden_scratch": named["x"]}, "x shares memory with hidden_scratch"),
        ({"out": shifted[1:], "residual": shifted[:4]}, "residual shares memory with out"),
        ({"out": shifted[:4], "gate": shifted[0]}, "gate shares memory with out"),
        ({"out": shifted[0].expand(4, 48)}, "its elements overlap"),
    ]:
        with pytest.raises(ValueError, match=message):
            op("gated")(**named | changes)


@each_region
def test_bad_arguments_are_named_before_anything_is_written(backend, region):
    good = arguments(backend.draw(), region)
    buffers = {"out": torch.zeros_like(good["residual"])}
    buffers["hidden_scratch"] = good["up_weight"].new_zeros(15, 80)
    if region == "residual":
        buffers["input_scratch"] = good["up_weight"].new_zeros(15, 48)
    bad = [("hidden_scale", 0.0), ("hidden_scale", -1.0), ("up_alpha", 1e39)]
    bad += [("hidden_scratch", good["up_weight"].new_zeros(80, 15).T)]
    for name, value in (good | buffers).items():
        if isinstance(value, float):
            bad += [(name, v) for v in (math.nan, math.inf, None, True, "1", torch.ones(()))]
            continue
        bad += [(name, value.to(d)) for d in (torch.float64, torch.bfloat16, torch.float8_e5m2)]
        bad += [(name, v) for v in ([1.0], value[..., 1:], value[1:], value.flatten()[0])]
        bad += [(name, value.to("meta")), *([] if name in buffers else [(name, None)])]
    for name, value in bad:
        with pytest.raises((ValueError, TypeError), match=r"; expected ") as raised:
            op(region)(**good | buffers | {name: value})
        assert name in str(raised.value)
    assert not any(bits(buffer).any() for buffer in buffers.values())


@pytest.mark.parametrize(("k", "width"), [(40, 64), (48, 72)])
def test_widths_must_be_multiples_of_16(backend, k, width):
    with pytest.raises(ValueError, match=rf"up_weight has shape \[{width}, {k}\].* of 16"):
        op("gated")(**arguments(backend.draw(), "gated", k=k, width=width))


@each_region
def test_asking_for_a_gradient_raises(backend, region):
    named = arguments(backend.draw(), region)
    expected = op(region)(**named)
    for name, tensor in tensors_of(named).items():
        with pytest.raises(ValueError, match=f"{name} requires grad.* for inference"):
            op(region)(**named | {name: torch.nn.Parameter(tensor)})
    named["up_bias"].requires_grad_()
    for context in (torch.no_grad, torch.inference_mode):
        with context(), torch.autocast(backend.device.type, torch.bfloat16):
            assert_same_bits(op(region)(**named, out=torch.empty_like(expected)), expected)


@each_region
def test_opcheck(backend, region):
    named = {"gate": None, "up_inverse_scale": None, "input_scale": 1.0}
    named |= arguments(backend.draw(), region)
    custom_op = torch.ops.kernelzoo.fp8_ffn.default
    named |= {name: bits(t) for name, t in tensors_of(named).items() if t.dtype == FP8}
    inputs = tuple(named[argument.name] for argument in custom_op._schema.arguments)
    assert set(torch.library.opcheck(custom_op, inputs).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("region", "dynamic"), [("gated", False), ("residual", True)])
@pytest.mark.thorough("interpreter")
def test_compiles_whole_and_equals_eager(backend, region, dynamic):
    def twice(named, out, scratch):
        op(region)(**named, out=out, hidden_scratch=scratch)
        return op(region)(**named)

    torch.compiler.reset()
    compiled = torch.compile(twice, fullgraph=True, dynamic=dynamic)
    for rows in (4, 7):
        named = arguments(backend.draw(), region, (2, rows))
        expected = op(region)(**named)
        out, scratch = torch.zeros_like(expected), named["up_weight"].new_zeros(2 * rows, 80)
        assert_same_bits((compiled(named, out, scratch), out), (expected, expected))
