"""The arguments of a mixture of experts: their checks, and their way into `formats`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..fp8.arguments import FP8, SCALE_DTYPES, require_fp8
from ..fp8.quantize_launch import Quantize
from ..mlp import activation_ops
from ..runtime import checks
from ..runtime.layout import dense_and_aligned
from ..runtime.op_routes import records_gradient
from ..runtime.sizes import ceil_div
from .formats import GROUP, Tokens, Weights

ACTIVATIONS = (*activation_ops.ACTIVATIONS, "swigluoai")
SWIGLUOAI_LIMIT = 7.0
_DEFAULT_CHUNK = 32768
# Kernels count a chunk's slots in int32.
_MOST_SLOTS = 1 << 30
_INTEGERS = (torch.int32, torch.int64)
_SCALES = ("w1_scale", "w2_scale", "a1_scale", "a2_scale")


class Options(NamedTuple):
    activation: str = "silu"
    global_num_experts: int | None = None
    block_shape: Sequence[int] | None = None
    per_act_token_quant: bool = False
    apply_router_weight_on_input: bool = False
    chunk_size: int | None = None
    limit: float | None = None
    interleaved: bool | None = None


class Call(NamedTuple):
    hidden_states: Tensor
    w1: Tensor
    w2: Tensor
    topk_weights: Tensor
    topk_ids: Tensor
    expert_map: Tensor | None = None
    w1_scale: Tensor | None = None
    w2_scale: Tensor | None = None
    a1_scale: Tensor | None = None
    a2_scale: Tensor | None = None
    w1_bias: Tensor | None = None
    w2_bias: Tensor | None = None


def check(call: Call, options: Options) -> None:
    """All but `global_num_experts`, whose meaning depends on the ranks."""
    dtypes: list[tuple[torch.dtype, ...]] = [checks.FLOATS, *[(*checks.FLOATS, FP8)] * 2]
    dtypes += [checks.FLOATS, _INTEGERS, _INTEGERS, *[SCALE_DTYPES] * len(_SCALES)]
    dtypes += [checks.FLOATS] * 2
    checks.typed_tensors(
        {
            name: (tensor, allowed)
            for name, tensor, allowed in zip(Call._fields, call, dtypes, strict=True)
            if tensor is not None or name not in Call._field_defaults
        }
    )
    _check_options(options)
    _check_shapes(call)
    _check_biases(call)
    if options.apply_router_weight_on_input and call.topk_ids.shape[-1] != 1:
        raise ValueError(
            f"apply_router_weight_on_input is True with {call.topk_ids.shape[-1]} experts for each "
            "token; expected one, since x is scaled only once"
        )
    checks.dtype("w2", call.w2, call.w1.dtype, "like w1")
    if call.w1.dtype == FP8:
        _check_fp8(call, options)
        return
    checks.dtype("w1", call.w1, call.hidden_states.dtype, "like hidden_states, or float8_e4m3fn")
    given = [name for name in _SCALES if getattr(call, name) is not None]
    given += [name for name in ("block_shape", "per_act_token_quant") if getattr(options, name)]
    if given:
        raise ValueError(f"{given[0]} is given with {call.w1.dtype} weights; expected it with FP8")


def _check_options(options: Options) -> None:
    checks.choice("activation", options.activation, ACTIVATIONS)
    for name in ("per_act_token_quant", "apply_router_weight_on_input"):
        checks.flag(name, getattr(options, name))
    if options.chunk_size is not None:
        checks.count("chunk_size", options.chunk_size)
    if options.interleaved is not None:
        checks.flag("interleaved", options.interleaved)
    if options.limit is not None:
        checks.number("limit", options.limit, minimum=0)
    if options.global_num_experts is not None:
        checks.integer("global_num_experts", options.global_num_experts)
        checks.number("global_num_experts", options.global_num_experts, minimum=-1)
    shape = options.block_shape
    if shape is not None and not (isinstance(shape, list | tuple) and list(shape) == [GROUP] * 2):
        raise ValueError(f"block_shape is {shape!r}; expected [{GROUP}, {GROUP}] or None")


def _check_shapes(call: Call) -> None:
    x, w1, ids = call.hidden_states, call.w1, call.topk_ids
    checks.has_axis("hidden_states", x)
    if w1.dim() != 3 or w1.shape[1] % 2 or w1.shape[2] != x.shape[-1]:
        raise ValueError(
            f"w1 has shape {list(w1.shape)}; expected [experts, 2 * N, {x.shape[-1]}], with the "
            "gate rows first and the width of hidden_states last"
        )
    checks.shape("w2", call.w2, (len(w1), w1.shape[2], w1.shape[1] // 2), "to match w1")
    checks.has_axis("topk_ids", ids)
    checks.shape("topk_ids", ids, (*x.shape[:-1], ids.shape[-1]), "a row for each of hidden_states")
    checks.shape("topk_weights", call.topk_weights, tuple(ids.shape), "like topk_ids")
    if call.expert_map is not None and call.expert_map.dim() != 1:
        raise ValueError(
            f"expert_map has shape {list(call.expert_map.shape)}; expected one axis, with a local "
            "expert or -1 for each global one"
        )


def _check_biases(call: Call) -> None:
    for name, weight in (("w1", call.w1), ("w2", call.w2)):
        if (bias := getattr(call, f"{name}_bias")) is None:
            continue
        checks.shape(f"{name}_bias", bias, weight.shape[:2], f"one for each row of {name}")
        checks.dtype(f"{name}_bias", bias, call.hidden_states.dtype, "like hidden_states")
        if call.w2.shape[2] == 0:
            raise ValueError(f"{name}_bias is given with an N of 0; expected experts with weights")


def _check_fp8(call: Call, options: Options) -> None:
    for name in ("w1", "w2"):
        experts, rows, columns = getattr(call, name).shape
        blocks = (experts, ceil_div(rows, GROUP), ceil_div(columns, GROUP))
        shapes = (
            [blocks] if options.block_shape else [(experts, 1, 1), (experts, rows, 1), (experts,)]
        )
        scale = getattr(call, f"{name}_scale")
        if scale is None or tuple(scale.shape) not in shapes:
            came = "is None" if scale is None else f"has shape {list(scale.shape)}"
            other = "" if options.block_shape else f", or {list(blocks)} with block_shape"
            expected = " or ".join(str(list(shape)) for shape in shapes)
            raise ValueError(
                f"{name}_scale {came}; expected {expected}{other}, since {name} is FP8"
            )
    if options.block_shape and options.per_act_token_quant:
        raise ValueError(
            "per_act_token_quant is True with block_shape; expected one of them, since blocks "
            f"scale activations in groups of {GROUP}"
        )
    for name in ("a1_scale", "a2_scale"):
        if (scale := getattr(call, name)) is None:
            continue
        if scale.numel() != 1:
            raise ValueError(
                f"{name} has shape {list(scale.shape)}; expected one static scale, or None with "
                "per_act_token_quant for a scale for each token"
            )
        if options.block_shape or options.per_act_token_quant:
            raise ValueError(
                f"{name} is given with block_shape or per_act_token_quant; expected None, since "
                "those compute their own scales"
            )


def check_expert_count(call: Call, options: Options, experts: int) -> None:
    """Without `expert_map` there are `experts` in all. vLLM writes -1 for a count left out."""
    given = options.global_num_experts
    known = experts if call.expert_map is None else len(call.expert_map)
    if given not in (None, -1, known):
        why = "the length of expert_map"
        if call.expert_map is None:
            why = "the number of experts in w1, or an expert_map that says which those are"
        raise ValueError(f"global_num_experts is {given}; expected {known}, {why}")


def check_differentiable(call: Call, options: Options) -> None:
    """What the op that keeps its projections needs. `fused_moe` sees to all but the size."""
    if call.topk_ids.numel() > _MOST_SLOTS:
        raise ValueError(
            f"topk_ids has {call.topk_ids.numel()} slots; expected at most {_MOST_SLOTS} while a "
            "gradient is recorded, or a chunk_size"
        )
    if call.w1.dtype == FP8 or options.apply_router_weight_on_input:
        raise ValueError(
            "w1 is FP8, or apply_router_weight_on_input is True; expected neither with a gradient, "
            "or a call of fused_moe in place of its custom op"
        )


def check_device(call: Call) -> None:
    if call.w1.dtype == FP8:
        require_fp8("FP8 experts", call.w1.device)


def chunk_tokens(call: Call, options: Options) -> int:
    most = max(1, _MOST_SLOTS // max(1, call.topk_ids.shape[-1]))
    return min(options.chunk_size or _DEFAULT_CHUNK, most)


def weights_of(call: Call, options: Options) -> Weights:
    scaling = ""
    if call.w1_scale is not None:
        scaling = "group" if options.block_shape else "tensor"
        scaling = "token" if options.per_act_token_quant else scaling
    scales = _in_fp32(call.w1_scale), _in_fp32(call.w2_scale), _single(call.a2_scale)
    # The persistent kernels are compiled for aligned biases.
    biases = [b if b is None else dense_and_aligned(b) for b in (call.w1_bias, call.w2_bias)]
    activation, limit, interleaved = options.activation, options.limit, options.interleaved
    if activation == "swigluoai":
        limit, interleaved = SWIGLUOAI_LIMIT if limit is None else limit, interleaved is not False
    gating = None if limit is None else float(limit), bool(interleaved)
    return Weights(call.w1, call.w2, *scales, activation, scaling, biases[0], biases[1], *gating)


def tokens_of(
    call: Call, options: Options, scaling: str, quantizer: Callable[[Tensor, str], Quantize]
) -> Tokens:
    """Flatten the leading axes, apply router weights that go on the input, and quantise."""
    x, ids = call.hidden_states, call.topk_ids
    weights: Any = call.topk_weights
    if x.dim() != 2:
        count = x.shape[:-1].numel()
        x, ids, weights = (t.reshape(count, t.shape[-1]) for t in (x, ids, weights))
    if options.apply_router_weight_on_input:
        if records_gradient(x, weights):
            x, weights = (x * weights).to(x.dtype), None
        else:
            x, weights = torch.mul(x, weights, out=x.new_empty(x.shape)), None
    tokens = Tokens(x, None, weights, ids, call.expert_map, x.dtype).dense()
    if not scaling:
        return tokens
    x, static = tokens.x, _single(call.a1_scale)
    x, scale = quantizer(x, scaling if static is None else "static")(x, static, None)
    return Tokens(x, scale, *tokens[2:])


def _single(scale: Tensor | None) -> Tensor | None:
    return _in_fp32(scale.reshape(()) if scale is not None and scale.dim() else scale)


def _in_fp32(scale: Tensor | None) -> Tensor | None:
    """The kernels read only fp32 scales. Each of the other types converts to that exactly."""
    return scale if scale is None or scale.dtype == torch.float32 else scale.float()
