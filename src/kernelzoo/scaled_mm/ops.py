"""`fp8_linear` and `fp8_gated_mlp`, with their custom ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..runtime.op_routes import inference_op
from ..runtime.plans import Planned
from ..runtime.refusals import forward_only
from . import arguments, routes, sharding
from .arguments import Layer, layers_of


def fp8_linear(
    x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Return `x @ (weight * weight_scale).T + bias` in the dtype of x, for inference.

    `weight` is float8_e4m3fn, and [N, K] as in `nn.Linear`. The scale's shape says what shares one:
    [] the tensor, [N, 1] a row, and [ceil(N / 128), ceil(K / 128)] a block. Its dtype is fp32,
    bf16, fp16 or float8_e8m0fnu. x is quantised on the way: with blocks in groups of 128, and
    otherwise token by token.
    """
    return forward_only(_linear, (x, weight, weight_scale, bias))


def fp8_gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    gate_scale: Tensor,
    up_weight: Tensor,
    up_scale: Tensor,
    down_weight: Tensor,
    down_scale: Tensor,
    *,
    activation: str = "silu",
) -> Tensor:
    """Return down(activation(gate(x)) * up(x)), where each layer is an `fp8_linear`.

    `activation` is "silu", "gelu" or "gelu_tanh". The gate and up scales have one shape and dtype.
    """
    tensors = x, gate_weight, gate_scale, up_weight, up_scale, down_weight, down_scale
    return forward_only(_gated_mlp, tensors, activation)


def fp8_qkv(x: Tensor, layers: Sequence[Layer]) -> Sequence[Tensor]:
    """Return the `fp8_linear` of each of three layers, from one launch that suits few tokens.

    Their scales and biases must be alike. The results are dense, and share one buffer.
    """
    joined = forward_only(_qkv, (x, *layers[0], *layers[1], *layers[2]))
    shapes = [routes.result_shape(x, layer.weight) for layer in layers]
    parts = joined.split_with_sizes([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _result(x: Tensor, *weights: Tensor) -> Tensor:
    return x.new_empty(routes.result_shape(x, *weights))


@inference_op(
    "fp8_linear(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias) -> Tensor",
    check=arguments.check_linear,
    fake=lambda x, weight, *_: _result(x, weight),
    sharded=sharding.by_tokens,
    fp8_as_bytes=True,
)
def _linear(*tensors: Any) -> Tensor:
    return _plan_linear.run(tensors[:3] if tensors[3] is None else tensors)


@Planned
def _plan_linear(tensors: tuple[Any, ...]) -> Callable[..., Tensor]:
    x, layer = tensors[0], Layer(*tensors[1:])
    arguments.check_linear(x, *layer)
    return routes.linears(x, [layer])


@inference_op(
    "fp8_qkv(Tensor x, Tensor q_weight, Tensor q_scale, Tensor? q_bias, Tensor k_weight,"
    " Tensor k_scale, Tensor? k_bias, Tensor v_weight, Tensor v_scale, Tensor? v_bias) -> Tensor",
    check=arguments.check_qkv,
    fake=lambda x, *tensors: _result(x, *tensors[::3]),
    fp8_as_bytes=True,
)
def _qkv(*tensors: Any) -> Tensor:
    given = tuple([tensor is not None for tensor in tensors])
    return _plan_qkv.run(tuple([tensor for tensor in tensors if tensor is not None]), given)


@Planned
def _plan_qkv(tensors: tuple[Tensor, ...], given: tuple[bool, ...]) -> Callable[..., Tensor]:
    present = iter(tensors)
    every: list[Any] = [next(present) if there else None for there in given]
    arguments.check_qkv(*every)
    return routes.linears(every[0], layers_of(every[1:], 3))


@inference_op(
    "fp8_gated_mlp(Tensor x, Tensor gate_weight, Tensor gate_scale, Tensor up_weight,"
    " Tensor up_scale, Tensor down_weight, Tensor down_scale, str activation) -> Tensor",
    check=arguments.check_mlp,
    fake=lambda x, *values: _result(x, values[4]),
    sharded=sharding.by_tokens,
    fp8_as_bytes=True,
)
def _gated_mlp(*values: Any) -> Tensor:
    return _plan_mlp.run(values[:7], values[7])


@Planned
def _plan_mlp(tensors: tuple[Tensor, ...], activation: str) -> Callable[..., Tensor]:
    arguments.check_mlp(*tensors, activation)
    gate, up, down = layers_of(tensors[1:], 2)
    return routes.gated_mlp(tensors[0], gate, up, down, activation)
