"""`fused_moe` on DTensors. The tokens may be split. Split experts give a partial sum."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..runtime.sharding import Split, rows
from .arguments import Call, Options

_EXPERTS = ["experts", None, None]


def fused_moe(op: Callable[..., Tensor], *values: Any) -> Any:
    call, options = Call(*values[: len(Call._fields)]), Options(*values[len(Call._fields) : -1])
    x, axes = call.hidden_states, rows(call.hidden_states)
    split = Split(call, (call.w1, _EXPERTS), (x, axes))
    named = dict.fromkeys(("hidden_states", "topk_weights", "topk_ids"), axes)
    named |= dict.fromkeys(("w1", "w2", "w1_scale", "w2_scale", "w1_bias", "w2_bias"), _EXPERTS)
    own = Call(*[split.local(t, named.get(name, ())) for name, t in call._asdict().items()])
    if "experts" in split.names:
        # Another rank's expert gets an index that is out of range, and so adds zero.
        first = split.first("experts", call.w1.shape[0], x.device)
        if own.expert_map is None:
            own = own._replace(topk_ids=own.topk_ids - first)
        else:
            place = own.expert_map - first
            own = own._replace(expert_map=place.where((place >= 0) & (place < len(own.w1)), -1))
        options = options._replace(global_num_experts=None)
    return split.whole(op(*own, *options, values[-1]), axes, x.shape)
