"""A causal language model under AdamW, and the ways to run its step."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from kernelzoo_bench.case import Draw, Function, Outputs, require

LLAMA, GEMMA_1B, GEMMA_4B = "llama-3.1-8b", "gemma-3-1b", "gemma-3-4b"
QWEN3_MOE = "qwen3-30b-a3b"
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
_QWEN3_MOE_CONFIG = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
}
_RANDOM_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    LLAMA: ("LlamaConfig", _LLAMA_CONFIG),
    GEMMA_1B: ("Gemma3TextConfig", _GEMMA_1B_CONFIG),
    GEMMA_4B: ("Gemma3TextConfig", _GEMMA_4B_CONFIG),
    QWEN3_MOE: ("Qwen3MoeConfig", _QWEN3_MOE_CONFIG),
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
    config.use_cache = False
    return config if layers is None else first_layers(config, layers)


def first_layers(config: Any, layers: int) -> Any:
    if not 1 <= layers <= config.num_hidden_layers:
        raise ValueError(f"layers is {layers}; expected 1 to {config.num_hidden_layers}")
    config = copy.deepcopy(config)
    config.num_hidden_layers = layers
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layers]
    return config


def from_config(config: Any, device: torch.device) -> Any:
    with device:
        return require("transformers", "AutoModelForCausalLM.from_config")(
            config, dtype=torch.bfloat16
        )


@dataclass(frozen=True)
class Lora:
    """PEFT's adapters on all linear layers but the head. They are fp32, under bf16 autocast."""

    rank: int
    dropout: float

    def add_to(self, model: Any) -> Any:
        config = require("peft", "LoraConfig")(
            r=self.rank,
            lora_alpha=self.rank,
            lora_dropout=self.dropout,
            target_modules="all-linear",
            task_type="CAUSAL_LM",
            init_lora_weights=False,  # Or half of the adapters would be zeros.
        )
        return require("peft", "get_peft_model")(model, config)


class Job:
    """The model, and the optimizer state that every implementation shares."""

    def __init__(
        self, name: str, config: Any, batch: int, sequence: int, lora: Lora | None, draw: Draw
    ) -> None:
        if name in _RANDOM_MODELS:
            torch.manual_seed(0)
            self.model = from_config(config, draw.device)
        else:
            load = require("transformers", "AutoModelForCausalLM.from_pretrained")
            self.model = load(name, config=config, dtype=torch.bfloat16).to(draw.device)
        torch.manual_seed(0)
        self.wrapped = (lora.add_to(self.model) if lora else self.model).train()
        self.autocast = lora is not None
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
        optimizer = self.optimizer(_trained(job.model), lr=_LEARNING_RATE)
        optimizer.state.update(job.moments)

        def step() -> None:
            _forward_and_backward(job, job.next_batch())
            with record_function("optimizer"):
                optimizer.step()
                optimizer.zero_grad()

        try:
            with self.kernels(job.model):
                yield step
        finally:
            job.moments.update(optimizer.state)
            _close(optimizer)


@contextmanager
def compiled_layers(kernels: Callable[[Any], Any], model: Any) -> Iterator[None]:
    """Put `kernels` in, and compile each decoder layer. The layers share one compiled graph."""
    with kernels(model):
        try:
            for layer in model.base_model.layers:
                layer.compile(dynamic=False)
            yield
        finally:
            for layer in model.base_model.layers:
                layer._compiled_call_impl = None


def _close(optimizer: Any) -> None:
    optimizer.zero_grad()
    if hasattr(optimizer, "close"):
        optimizer.close()


def _forward_and_backward(job: Job, tokens: Tensor) -> Tensor:
    autocast = torch.autocast(tokens.device.type, torch.bfloat16) if job.autocast else nullcontext()
    with record_function("forward"), autocast:
        loss: Tensor = job.wrapped(input_ids=tokens, labels=tokens).loss
    with record_function("backward"):
        loss.backward()
    return loss.detach()


def _trained(*modules: Any) -> list[Tensor]:
    return [weight for module in modules for weight in module.parameters() if weight.requires_grad]


def _watched(model: Any) -> list[Tensor]:
    """The first layer's gradients have passed through all others, there and back."""
    return _trained(model.base_model.layers[0], model.base_model.norm, model.lm_head)


def _sample(tensor: Any) -> Tensor:
    sample: Tensor = tensor.detach().flatten()[:: (tensor.numel() // _PROBE_ELEMENTS) | 1].clone()
    return sample


def probe(job: Job, implementation: Any) -> Outputs:
    """Return the loss, then samples of the watched weights' gradients, then of their updates.

    Dropout is off for this, since each implementation draws masks of its own.
    """
    watched = _watched(job.model)
    originals = [weight.detach().clone() for weight in watched]
    dropouts = [module for module in job.model.modules() if isinstance(module, torch.nn.Dropout)]
    with ExitStack() as after:
        after.callback(job.model.zero_grad)
        for weight, original in zip(watched, originals, strict=True):
            after.callback(weight.detach().copy_, original)
        for dropout in dropouts:
            after.callback(dropout.eval().train)
        with implementation.kernels(job.model):
            loss = _forward_and_backward(job, job.probe_batch)
            gradients = [_sample(weight.grad) for weight in watched]
            optimizer = implementation.optimizer(watched, lr=_PROBE_LEARNING_RATE)
            after.callback(_close, optimizer)
            if hasattr(optimizer, "close"):  # It updates during a backward pass, so it needs one.
                job.model.zero_grad()
                _forward_and_backward(job, job.probe_batch)
        optimizer.step()
        updates = [_sample(w) - _sample(old) for w, old in zip(watched, originals, strict=True)]
        # One number's error is luck, so it is held only to a rounding of the model's dtype.
        loss = loss.to(job.model.lm_head.weight.dtype)
        return loss, *gradients, torch.cat(updates)


def truth(job: Job) -> Outputs:
    """`probe` of the stock model in fp32. In fp64 an 8B model would leave no room to run."""
    model, watched, autocast = job.model, set(_watched(job.model)), job.autocast
    before = [(weight, weight.dtype, weight.requires_grad) for weight in model.parameters()]
    try:
        for weight in model.parameters():
            weight.requires_grad_(weight in watched).data = weight.data.float()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        job.autocast = False
        return probe(job, Implementation())
    finally:
        job.autocast = autocast
        model.gradient_checkpointing_disable()
        model.disable_input_require_grads()
        for weight, dtype, trains in before:
            weight.requires_grad_(trains).data = weight.data.to(dtype)
