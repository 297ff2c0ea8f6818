"""A causal language model under AdamW, and the ways to run its step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from kernelzoo_bench.case import Draw, Function, Outputs, require

LLAMA, GEMMA_1B, GEMMA_4B = "llama-3.1-8b", "gemma-3-1b", "gemma-3-4b"
_LLAMA_CONFIG = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_GEMMA_1B_CONFIG = {
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "sliding_window": 512,
}
_GEMMA_4B_CONFIG = {
    "vocab_size": 262208,
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 34,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 1024,
}
_RANDOM_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    LLAMA: ("LlamaConfig", _LLAMA_CONFIG),
    GEMMA_1B: ("Gemma3TextConfig", _GEMMA_1B_CONFIG),
    GEMMA_4B: ("Gemma3TextConfig", _GEMMA_4B_CONFIG),
}
_LEARNING_RATE = 1e-5
_PROBE_LEARNING_RATE = 1e-2  # Large enough that an update is many roundings of a bf16 weight.
_PROBE_ELEMENTS = 1 << 20


def configure(model: str, layers: int | None) -> Any:
    """`model` names one with random weights, a folder, or a model on the Hugging Face Hub."""
    if model in _RANDOM_MODELS:
        kind, settings = _RANDOM_MODELS[model]
        config = require("transformers", kind)(**settings)
    elif model.startswith(("/", ".")) and not Path(model).is_dir():
        raise ValueError(f"model is {model!r}; expected a folder that exists, or a name on the Hub")
    else:
        config = require("transformers", "AutoConfig.from_pretrained")(model)
    if layers is not None:
        if not 1 <= layers <= config.num_hidden_layers:
            raise ValueError(f"layers is {layers}; expected 1 to {config.num_hidden_layers}")
        config.num_hidden_layers = layers
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:layers]
    config.use_cache = False
    return config


def from_config(config: Any, device: torch.device) -> Any:
    with device:
        return require("transformers", "AutoModelForCausalLM.from_config")(
            config, dtype=torch.bfloat16
        )


class Job:
    """The model, and the optimizer state that every implementation shares."""

    def __init__(self, name: str, config: Any, batch: int, sequence: int, draw: Draw) -> None:
        if name in _RANDOM_MODELS:
            torch.manual_seed(0)
            self.model = from_config(config, draw.device)
        else:
            load = require("transformers", "AutoModelForCausalLM.from_pretrained")
            self.model = load(name, config=config, dtype=torch.bfloat16).to(draw.device)
        self.model.train()
        # Every step has new tokens. A model that had learnt its batch would multiply zeros.
        self.next_batch = partial(draw.integers, batch, sequence, below=config.vocab_size)
        self.probe_batch = self.next_batch()
        self.moments: dict[Tensor, Any] = {}


@dataclass(frozen=True)
class Implementation:
    kernels: Callable[[Any], AbstractContextManager[object]] = nullcontext
    """Puts kernels into a model, and takes them out again."""
    optimizer: Function = partial(torch.optim.AdamW, fused=True)

    @contextmanager
    def __call__(self, job: Job) -> Iterator[Callable[[], None]]:
        optimizer = self.optimizer(job.model.parameters(), lr=_LEARNING_RATE)
        optimizer.state.update(job.moments)

        def step() -> None:
            _forward_and_backward(job.model, job.next_batch())
            with record_function("optimizer"):
                optimizer.step()
                optimizer.zero_grad()

        try:
            with self.kernels(job.model):
                yield step
        finally:
            job.moments.update(optimizer.state)
            optimizer.zero_grad()


def _forward_and_backward(model: Any, tokens: Tensor) -> Tensor:
    with record_function("forward"):
        loss: Tensor = model(input_ids=tokens, labels=tokens).loss
    with record_function("backward"):
        loss.backward()
    return loss.detach()


def _watched(model: Any) -> list[Tensor]:
    """The first layer's gradients have passed through all others, there and back."""
    base = model.base_model
    return [*base.layers[0].parameters(), *base.norm.parameters(), *model.lm_head.parameters()]


def _sample(tensor: Any) -> Tensor:
    sample: Tensor = tensor.detach().flatten()[:: (tensor.numel() // _PROBE_ELEMENTS) | 1].clone()
    return sample


def probe(job: Job, implementation: Any) -> Outputs:
    """Return the loss, then samples of the watched weights' gradients, then of their updates."""
    watched = _watched(job.model)
    originals = [weight.detach().clone() for weight in watched]
    try:
        with implementation.kernels(job.model):
            loss = _forward_and_backward(job.model, job.probe_batch)
        gradients = [_sample(weight.grad) for weight in watched]
        implementation.optimizer(watched, lr=_PROBE_LEARNING_RATE).step()
        updates = [_sample(w) - _sample(old) for w, old in zip(watched, originals, strict=True)]
        # One number's error is luck, so it is held only to a rounding of the model's dtype.
        return loss.to(watched[0].dtype), *gradients, torch.cat(updates)
    finally:
        job.model.zero_grad()
        for weight, original in zip(watched, originals, strict=True):
            weight.detach().copy_(original)


def truth(job: Job) -> Outputs:
    """`probe` of the stock model in fp32. In fp64 an 8B model would leave no room to run."""
    model = job.model
    try:
        for weight in model.requires_grad_(False).parameters():
            weight.data = weight.data.float()
        for weight in _watched(model):
            weight.requires_grad_()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return probe(job, Implementation())
    finally:
        model.gradient_checkpointing_disable()
        model.disable_input_require_grads()
        for weight in model.requires_grad_(True).parameters():
            weight.data = weight.data.bfloat16()
