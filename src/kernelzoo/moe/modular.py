"""`ModularKernel`: a prepare/finalize part joined to an experts part."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..fp8.arguments import FP8
from ..runtime import checks
from ..runtime.op_routes import records_gradient
from ..runtime.refusals import FP8_REFUSAL, refuse_gradients
from . import arguments, routes
from .arguments import Call, Options
from .formats import Weights
from .parts import Experts, PrepareFinalize


class ModularKernel:
    """Called as `fused_moe` is. With an expert-parallel part, every rank must make the call."""

    def __init__(self, prepare_finalize: PrepareFinalize, experts: Experts) -> None:
        for name, part, kind in (
            ("prepare_finalize", prepare_finalize, PrepareFinalize),
            ("experts", experts, Experts),
        ):
            if not isinstance(part, kind):
                known = ", ".join(f"{part.__name__}()" for part in _subclasses(kind))
                raise TypeError(f"{name} is {part!r}; expected an instance such as {known}")
        if prepare_finalize.format != experts.format:
            fitting = [
                e.__name__ for e in _subclasses(Experts) if e.format == prepare_finalize.format
            ]
            raise ValueError(
                f"{type(prepare_finalize).__name__} gives the {prepare_finalize.format} format, "
                f"and {type(experts).__name__} takes the {experts.format} one; "
                f"expected {' or '.join(fitting)} with it"
            )
        self.prepare_finalize, self.experts = prepare_finalize, experts

    def __repr__(self) -> str:
        return f"ModularKernel({self.prepare_finalize!r}, {self.experts!r})"

    def __call__(
        self,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        **keywords: Any,
    ) -> Tensor:
        optional = {name: keywords.pop(name) for name in Call._field_defaults if name in keywords}
        call = Call(hidden_states, w1, w2, topk_weights, topk_ids, **optional)
        # As a decorator, `disable` would slow `import kernelzoo`.
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        refusal = self._refusal(call)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not refusal):
            out: Tensor = run(call, keywords)
        return refuse_gradients(out, call, refusal) if refusal and records_gradient(*call) else out

    def _refusal(self, call: Call) -> str | None:
        """Say why there can be no backward pass."""
        if getattr(call.w1, "dtype", None) == FP8:
            return FP8_REFUSAL
        for part in (self.prepare_finalize, self.experts):
            if not part.differentiable:
                return (
                    f"{type(part).__name__} is forward only, and a gradient was asked for. If "
                    "autograd can follow it, set its `differentiable` to True"
                )
        return None

    def _check_gating(self, weights: Weights) -> None:
        given = [
            name for name in ("w1_bias", "w2_bias", "limit") if getattr(weights, name) is not None
        ]
        given += ["interleaved"] * weights.interleaved
        if given and not self.experts.any_gating:
            what = "activation 'swigluoai'" if weights.activation == "swigluoai" else given[0]
            raise ValueError(
                f"{what} is given, which {type(self.experts).__name__} cannot run; expected "
                "TritonExperts or BatchedTritonExperts with it"
            )

    def _run(self, call: Call, keywords: dict[str, Any]) -> Tensor:
        part = self.prepare_finalize
        try:
            for name in keywords:
                checks.choice("a keyword", name, (*Options._fields, *Call._field_defaults))
            options = Options(**keywords)
            arguments.check(call, options)
            arguments.check_device(call)
            weights = arguments.weights_of(call, options)
            self._check_gating(weights)
            self.experts.check(weights)
        except Exception:
            part.refuse()
            raise
        quantizer = partial(routes.planned, routes.quantize)
        tokens = arguments.tokens_of(call, options, weights.scaling, quantizer)
        schedule = part.schedule(tokens, weights, arguments.chunk_tokens(call, options))
        results = []
        for start in range(0, schedule.rounds * schedule.chunk, schedule.chunk):
            own = tokens.piece(start, start + schedule.chunk) if schedule.rounds > 1 else tokens
            activations, receipt = part.prepare(own, schedule)
            results.append(part.finalize(self.experts.apply(activations, weights), receipt))
        # Only now, so that one rank's mistake leaves no other waiting.
        arguments.check_expert_count(call, options, schedule.global_experts)
        out = results[0] if len(results) == 1 else torch.cat(results)
        return out.reshape(call.hidden_states.shape)


def _subclasses(kind: Any) -> list[Any]:
    children = kind.__subclasses__()
    own = [child for child in children if hasattr(child, "format")]
    return own + [deeper for child in children for deeper in _subclasses(child)]
