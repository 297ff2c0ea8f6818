"""One decoded token of a whole model as a workload: a replay of a CUDA graph, on a static cache."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelzoo_bench.case import Draw, Function, Outputs, require
from kernelzoo_bench.workload import Workload

from . import fine_tuning
from .cards import require_fp8
from .references import fp8, scaled_mm
from .steps import patched

_BLOCK = (scaled_mm.BLOCK, scaled_mm.BLOCK)
_FINE_GRAINED = "transformers.integrations.finegrained_fp8"


class Models:
    """A model with random weights, and perhaps its fine-grained FP8 twin with the same values."""

    def __init__(self, config: Any, in_fp8: bool, cache: int, draw: Draw) -> None:
        torch.manual_seed(0)
        self.bf16 = fine_tuning.from_config(config, draw.device).eval().requires_grad_(False)
        self.fp8 = _fp8_twin(self.bf16) if in_fp8 else None
        self.prompt = draw.integers(1, cache - 1, below=config.vocab_size)
        # A new cache for each turn would have to be compiled for again.
        new = partial(require("transformers", "StaticCache"), config, max_cache_len=cache)
        self.caches = {dtype: new() for dtype in (torch.bfloat16, torch.float32)}


def _fp8_twin(model: Any) -> Any:
    """It is what transformers makes of a checkpoint. `model` takes its dequantised weights."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    settings = require("transformers", "FineGrainedFP8Config")()
    require(_FINE_GRAINED, "replace_with_fp8_linear")(twin, ["lm_head"], settings)
    for name, layer in _fp8_layers(twin).items():
        source = model.get_submodule(name)
        values, scale = fp8.quantize_fp8(source.weight, granularity=_BLOCK)
        source.weight.copy_(values.float() * fp8.spread(scale, _BLOCK, values.shape))
        layer.weight, layer.weight_scale_inv = map(torch.nn.Parameter, (values, scale))
        layer.bias = source.bias
    return twin.eval().requires_grad_(False)


def _fp8_layers(model: Any) -> dict[str, Any]:
    return {name: own for name, own in model.named_modules() if hasattr(own, "weight_scale_inv")}


@contextmanager
def _on_the_reference(model: Any) -> Iterator[None]:
    """transformers' own FP8 kernel comes from the Hub, so the baseline is our definition."""
    layers = _fp8_layers(model).values()
    for layer in layers:
        scaled = {"weight": layer.weight, "weight_scale": layer.weight_scale_inv}
        layer.forward = partial(scaled_mm.fp8_linear, **scaled, bias=layer.bias)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


@dataclass(frozen=True)
class Decoder:
    """Its step decodes the token that fills the cache, and takes it back in one small kernel."""

    weights: str
    kernels: Callable[[Any], AbstractContextManager[object]] = nullcontext
    compiled: bool = False

    @contextmanager
    def __call__(self, models: Models) -> Iterator[Callable[[], Tensor]]:
        model, token = getattr(models, self.weights), models.prompt[:, -1:].clone()
        cache = models.caches[model.lm_head.weight.dtype]
        cache.reset()
        forward = torch.compile(model, fullgraph=True, dynamic=False) if self.compiled else model

        def step() -> Tensor:
            logits: Tensor = forward(token, past_key_values=cache, use_cache=True).logits
            torch._foreach_sub_([layer.cumulative_length for layer in cache.layers], 1)
            return logits

        with self.kernels(model), torch.no_grad():
            model(models.prompt, past_key_values=cache, use_cache=True, logits_to_keep=1)
            step()  # It compiles, and plans.
            yield _captured(step) if token.is_cuda else step


def _compiled() -> Decoder:
    torch.compiler.reset()  # Dynamo stops compiling after a few shapes unless reset.
    return Decoder("bf16", compiled=True)


def _captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


def _probe(models: Models, decoder: Any) -> Outputs:
    with decoder(models) as step:
        return (step().clone(),)


def _truth(models: Models) -> Outputs:
    """In fp32, where no activation is quantised."""
    weights = list(models.bf16.parameters())
    try:
        for weight in weights:
            weight.data = weight.data.float()
        return _probe(models, Decoder("bf16"))
    finally:
        for weight in weights:
            weight.data = weight.data.bfloat16()


def token(model: str, layers: int, weights: str, cache: int) -> Workload:
    if weights not in ("bf16", "fp8"):
        raise ValueError(f"weights is {weights!r}; expected 'bf16' or 'fp8'")
    if cache < 2:
        raise ValueError(f"cache is {cache}; expected at least 2 positions")
    config, in_fp8 = fine_tuning.configure(model, layers), weights == "fp8"
    if config.model_type != "llama":
        raise ValueError(f"model is a {config.model_type}; expected a Llama")
    patch: Function = partial(patched, require("kernelzoo", "patch"))
    peers: dict[str, Any] = {"compile": _compiled}
    if in_fp8:
        require("kernelzoo", "fp8_linear")  # Before that, `patch` left FP8 layers alone.
        require_fp8()
        peers["our_bf16"] = partial(Decoder, "bf16", patch)
    outline = fine_tuning.from_config(config, torch.device("meta"))
    count = sum(weight.numel() for weight in outline.parameters())
    in_layers = sum(weight.numel() for weight in outline.base_model.layers.parameters())
    return Workload(
        build=partial(Models, config, in_fp8, cache),
        ours=Decoder(weights, patch),
        reference=Decoder(weights, _on_the_reference),
        peers=peers,
        probe=_probe,
        truth=_truth,
        memory_bytes=4 * count + in_fp8 * in_layers,
        suits_a_cpu=count <= 4e6,
        bytes_moved=(1 if in_fp8 else 2) * in_layers + 2 * outline.lm_head.weight.numel(),
        tokens=1,
    )
