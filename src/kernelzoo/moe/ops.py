"""`fused_moe`, with its custom op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..fp8.quantize_launch import Quantize
from ..runtime.dispatch import empty
from ..runtime.op_routes import inference_op, records_gradient
from ..runtime.plans import Planned
from . import arguments, routes, sharding
from .arguments import Call, Options
from .formats import Tokens, Weights
from .gradients import refuse_gradients

_TENSORS = len(Call._fields)


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
    expert_map: Tensor | None = None,
    global_num_experts: int | None = None,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    per_act_token_quant: bool = False,
    apply_router_weight_on_input: bool = False,
    chunk_size: int | None = None,
) -> Tensor:
    """Return each token's weighted sum of its experts' gated MLPs. Forward only.

    w1 is [E, 2N, K] with the gate rows first, and w2 is [E, K, N]. `activation` is "silu", "gelu"
    or "gelu_tanh". `expert_map` maps global experts to local ones, or to -1. A slot without a local
    expert adds zero. The workspace is that of `chunk_size` tokens, by default 32,768.

    FP8 weights come with scales for each expert, for each row, or with `block_shape=[128, 128]`
    for each block. Activations are then quantised in groups of 128 with blocks, for each token with
    `per_act_token_quant`, and otherwise as a whole: by `a1_scale` and `a2_scale` where given.
    """
    scales = w1_scale, w2_scale, a1_scale, a2_scale
    tensors = hidden_states, w1, w2, topk_weights, topk_ids, expert_map, *scales
    options = (
        activation,
        global_num_experts,
        tuple(block_shape) if isinstance(block_shape, list) else block_shape,
        per_act_token_quant,
        apply_router_weight_on_input,
        chunk_size,
    )
    if not records_gradient(*tensors):
        out: Tensor = _fused_moe(*tensors, *options)
        return out
    with torch.no_grad():
        out = _fused_moe(*tensors, *options)
    return refuse_gradients(out, tensors)


def _check(call: Call, options: Options) -> None:
    arguments.check(call, options)
    arguments.check_expert_count(call, options, len(call.w1))


@Planned
def _plan(
    tensors: tuple[Tensor, ...], given: tuple[bool, ...], *keywords: Any
) -> Callable[..., Tensor]:
    optional, options = iter(tensors[5:]), Options(*keywords)
    rest: list[Any] = [*tensors[:5], *[next(optional) if there else None for there in given]]
    example = Call(*rest)
    _check(example, options)
    arguments.check_device(example)
    x = example.hidden_states
    new_out = empty(tuple(x.shape), x.dtype, x.device)
    if x.is_meta:
        return lambda *_: new_out()
    count, size = x.shape[:-1].numel(), arguments.chunk_tokens(example, options)
    plans: dict[object, Callable[..., Any]] = {}

    def quantizer(x: Tensor, scaling: str) -> Quantize:
        if scaling not in plans:
            plans[scaling] = routes.quantize(x, scaling)
        return plans[scaling]

    def run_chunk(tokens: Tokens, weights: Weights, out: Tensor) -> None:
        addresses = tokens.x.data_ptr() | weights.w1.data_ptr() | weights.w2.data_ptr()
        key = tokens.x.shape, addresses % 16 == 0
        if key not in plans:
            plans[key] = routes.standard(tokens, weights)
        plans[key](tokens, weights, out)

    def run(*given: Any) -> Tensor:
        call = given[-1]
        weights = arguments.weights_of(call, options)
        tokens = arguments.tokens_of(call, options, weights.scaling, quantizer)
        out: Tensor = new_out()
        rows = out if out.dim() == 2 else out.view(tokens.x.shape)
        if count <= size:
            run_chunk(tokens, weights, rows)
        else:
            for start in range(0, count, size):
                run_chunk(tokens.piece(start, start + size), weights, rows[start : start + size])
        return out

    return run


@inference_op(
    "fused_moe(Tensor hidden_states, Tensor w1, Tensor w2, Tensor topk_weights, Tensor topk_ids,"
    " Tensor? expert_map, Tensor? w1_scale, Tensor? w2_scale, Tensor? a1_scale, Tensor? a2_scale,"
    " str activation, int? global_num_experts, int[]? block_shape, bool per_act_token_quant,"
    " bool apply_router_weight_on_input, int? chunk_size) -> Tensor",
    check=lambda *values: _check(Call(*values[:_TENSORS]), Options(*values[_TENSORS:])),
    fake=lambda hidden_states, *_: hidden_states.new_empty(hidden_states.shape),
    sharded=sharding.fused_moe,
)
def _fused_moe(*values: Any) -> Tensor:
    call = Call(*values[:_TENSORS])
    tensors = (*call[:5], *[tensor for tensor in call[5:] if tensor is not None])
    given = tuple([tensor is not None for tensor in call[5:]])
    return _plan.run(tensors, given, *values[_TENSORS:], values=(call,))
