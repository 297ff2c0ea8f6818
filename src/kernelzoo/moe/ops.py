"""`fused_moe`, with its custom ops and autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..fp8.arguments import FP8
from ..runtime.op_routes import (
    backward_op,
    differentiable_op,
    inference_op,
    records_gradient,
    take_saved,
)
from ..runtime.refusals import forward_only
from . import plans, sharding
from .arguments import Call, Options
from .formats import Gradients
from .plans import Forward

_TENSORS = len(Call._fields)
_SCHEMA = (
    "Tensor hidden_states, Tensor w1, Tensor w2, Tensor topk_weights, Tensor topk_ids,"
    " Tensor? expert_map, Tensor? w1_scale, Tensor? w2_scale, Tensor? a1_scale, Tensor? a2_scale,"
    "{} str activation, int? global_num_experts, int[]? block_shape, bool per_act_token_quant,"
    " bool apply_router_weight_on_input, int? chunk_size{}"
)
_ARGUMENTS = _SCHEMA.format(
    " Tensor? w1_bias, Tensor? w2_bias,", ", float? limit, bool? interleaved"
)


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
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    limit: float | None = None,
    interleaved: bool | None = None,
) -> Tensor:
    """Return each token's weighted sum of its experts' gated MLPs.

    w1 is [E, 2N, K] with the gate rows first, or alternating with the up rows if `interleaved`. w2
    is [E, K, N]. `activation` is "silu", "gelu", "gelu_tanh", or gpt-oss's "swigluoai", for which
    the defaults are `interleaved=True` and `limit=7`. `limit` clamps the gate from above, and up
    from both sides. `expert_map` maps global experts to local ones, or to -1. A slot without a
    local expert adds zero. The workspace is that of `chunk_size` tokens: by default 32,768, or all
    of them while a gradient is recorded.

    FP8 weights come with scales for each expert, for each row, or with `block_shape=[128, 128]`
    for each block. Activations are then quantised in groups of 128 with blocks, for each token with
    `per_act_token_quant`, and otherwise as a whole: by `a1_scale` and `a2_scale` where given.
    With FP8 weights there is no backward pass.
    """
    scales = w1_scale, w2_scale, a1_scale, a2_scale
    tensors = hidden_states, w1, w2, topk_weights, topk_ids, expert_map, *scales, w1_bias, w2_bias
    options = (
        activation,
        global_num_experts,
        tuple(block_shape) if isinstance(block_shape, list) else block_shape,
        per_act_token_quant,
        apply_router_weight_on_input,
        chunk_size,
        limit,
        interleaved,
    )
    if not records_gradient(*tensors):
        out: Tensor = _fused_experts(*tensors, *options, False)
    elif getattr(w1, "dtype", None) == FP8:
        out = forward_only(_fused_experts, tensors, *options, False)
    elif apply_router_weight_on_input is False and chunk_size is None:
        out = _fused_experts(*tensors, *options, True)
    else:
        out = _composed(Call(*tensors), Options(*options))
    return out


def _composed(call: Call, options: Options) -> Tensor:
    """Autograd itself differentiates weights on the input, and adds up the chunks' gradients."""
    plans.check(call, options)
    x, weights, ids = call.hidden_states, call.topk_weights, call.topk_ids
    if options.apply_router_weight_on_input:
        x, weights = (x * weights).to(x.dtype), torch.ones_like(weights)
    count, size = x.shape[:-1].numel(), options.chunk_size
    rest = *call[5:], *options._replace(apply_router_weight_on_input=False, chunk_size=None), True
    if size is None or count <= size:
        whole: Tensor = _fused_experts(x, call.w1, call.w2, weights, ids, *rest)
        return whole
    chunks = zip(
        *[t.reshape(count, t.shape[-1]).split(size) for t in (x, weights, ids)], strict=True
    )
    outs = [_fused_experts(own, call.w1, call.w2, *routing, *rest) for own, *routing in chunks]
    return torch.cat(outs).view(x.shape)


def _parsed(values: Sequence[Any]) -> tuple[Call, Options]:
    return Call(*values[:_TENSORS]), Options(*values[_TENSORS:][: len(Options._fields)])


def _fake(*values: Any) -> Forward:
    call, x = Call(*values[:_TENSORS]), values[0]
    return x.new_empty(x.shape), x.new_empty(plans.projected_shape(call)) if values[-1] else None


def _save(ctx: Any, inputs: tuple[Any, ...], output: Forward) -> None:
    ctx.options = inputs[_TENSORS:-1]
    ctx.save_for_backward(*inputs[:_TENSORS], output[1] if inputs[-1] else None)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return ()
    (*tensors, projected), overwrite = take_saved(ctx, grad)
    if projected is None:  # The forward pass was traced while nothing needed a gradient.
        recompute = _fused_experts.all_outputs  # type: ignore[attr-defined]
        projected = recompute(*tensors, *ctx.options, True)[1]
    wanted = tuple(
        [tensors[i] is not None and ctx.needs_input_grad[i] for i in plans.DIFFERENTIABLE]
    )
    found = _experts_backward(grad, projected, *tensors, *ctx.options, wanted, overwrite=overwrite)
    own = {
        i: value for i, value, flag in zip(plans.DIFFERENTIABLE, found, wanted, strict=True) if flag
    }
    return tuple([own.get(i) for i in range(_TENSORS)])


@differentiable_op(
    f"fused_experts({_ARGUMENTS}, bool keep) -> (Tensor, Tensor)",
    check=lambda *values: plans.check(*_parsed(values)),
    fake=_fake,
    save=_save,
    backward=_gradients,
    sharded=sharding.fused_moe,
    saved_outputs=True,
)
def _fused_experts(*values: Any) -> Forward:
    call = Call(*values[:_TENSORS])
    return plans.forward.run(*plans.tensors_of(call), *values[_TENSORS:], values=(call,))


@backward_op(
    f"fused_experts_backward(Tensor grad, Tensor projected, {_ARGUMENTS}, bool[] wanted)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    fake=lambda grad, projected, *values: plans.fake_gradients(
        Call(*values[:_TENSORS]), values[-1]
    ),
)
def _experts_backward(
    grad: Tensor, projected: Tensor, *values: Any, overwrite: bool = False
) -> Gradients:
    call, options = _parsed(values)
    tensors, given = plans.tensors_of(call)
    return plans.backward.run(
        (grad, projected, *tensors), given, options, values[-1], overwrite, values=(call,)
    )


def _widened(values: Sequence[Any]) -> tuple[Any, ...]:
    return *values[: _TENSORS - 2], None, None, *values[_TENSORS - 2 :], None, None, False


@inference_op(
    f"fused_moe({_SCHEMA.format('', '')}) -> Tensor",
    check=lambda *values: plans.check(*_parsed(_widened(values))),
    fake=lambda hidden_states, *_: hidden_states.new_empty(hidden_states.shape),
)
def _released_op(*values: Any) -> Tensor:
    """Programs that were exported with an earlier release call this custom op."""
    call, options = _parsed(_widened(values))
    return plans.forward.run(*plans.tensors_of(call), *options, False, values=(call,))[0]
