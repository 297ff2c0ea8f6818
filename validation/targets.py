"""What the kernels aim for, as metrics of their tracked cases."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from statistics import geometric_mean, median

from kernelzoo_bench.schema import derive
from kernelzoo_bench.schema.records import EAGER, OURS, Measurement

Cases = Mapping[str, Measurement]


def fastest_peer(measurement: Measurement) -> str:
    """Name the fastest of the others, which can be eager PyTorch."""
    others = filter(None, (derive.fastest_peer(measurement), EAGER))
    return min(others, key=lambda name: median(derive.speedup(measurement, name)))


def lead(measurement: Measurement) -> float:
    return median(derive.speedup(measurement, fastest_peer(measurement)))


H100, H200 = "NVIDIA-H100-80GB-HBM3", "NVIDIA-H200"


@dataclass(frozen=True)
class Metric:
    name: str
    of: Callable[[Measurement, Cases], float]
    """Raises `KeyError` where the run lacks a peer or a case that it needs."""
    unit: str = "×"
    lower_is_better: bool = False


@dataclass(frozen=True)
class Target:
    title: str
    cases: str
    """A regular expression for the start of their names, from the class on."""
    aim: float
    metric: Metric
    count: int = 1
    mean: bool = False
    """Whether the cases' geometric mean counts, rather than the worst of them."""
    machine: str = H100

    def measured(self, every: Cases) -> list[Measurement]:
        """Return nothing unless all of its cases ran."""
        own = [m for name, m in every.items() if re.match(rf"\w+\.{self.cases}", name)]
        return own if [m.status for m in own] == ["ok"] * self.count else []

    def value(self, every: Cases) -> float | None:
        try:
            values = [self.metric.of(m, every) for m in self.measured(every)]
        except KeyError:
            return None
        worst = max if self.metric.lower_is_better else min
        return (geometric_mean(values) if self.mean else worst(values)) if values else None

    def is_met(self, value: float) -> bool:
        return value <= self.aim if self.metric.lower_is_better else value >= self.aim


_FASTEST_KNOWN = {
    r"(FullLlama|LoraLlama|MoE)Step\(": "compile_liger",
    r"MLP\w*\((4096|8192),": "quack",
    r"MoE(Training)?\(4096,": "sonic",
    r"MoE\((1|64),": "vllm",
    r"FP8SwiGLU\('block'": "deepgemm",
    r"DecodeStep\(.*'fp8'": "our_bf16",
}
"""A lead in these cases counts only where that peer ran."""


def _contested(measurement: Measurement) -> Measurement:
    if not derive.peers(measurement):
        raise KeyError("no peer ran")
    for cases, peer in _FASTEST_KNOWN.items():
        if re.search(cases, str(measurement.case)) and peer not in derive.peers(measurement):
            raise KeyError(f"{peer} did not run")
    return measurement


def _memory(measurement: Measurement, peer: str) -> float:
    return measurement.timings[OURS].peak_bytes / derive.all_timings(measurement)[peer].peak_bytes


def _loop_speedup(measurement: Measurement, every: Cases) -> float:
    """A loop goes at the pace of the host or of the device, whichever is slower."""
    eager, ours = (
        max(median(timing.host_seconds), median(timing.latency_seconds))
        for timing in (measurement.timings[EAGER], measurement.timings[OURS])
    )
    return eager / ours


def _over_bf16(measurement: Measurement, every: Cases) -> float:
    case = measurement.case
    params = case.params | {"quantization": "none"}
    wide = every[str(replace(case, suite=case.suite.removesuffix("FP8"), params=params))]
    return median(derive.latency(wide)) / median(derive.latency(measurement))


_LEAD = Metric("Over the fastest peer", lambda m, _: lead(_contested(m)))
_FLASHINFER = Metric("Over FlashInfer", lambda m, _: median(derive.speedup(m, "flashinfer")))
_COMPILE = Metric("Over `torch.compile`", lambda m, _: median(derive.speedup(m, "compile")))
_VLLM = Metric("Over vLLM", lambda m, _: median(derive.speedup(m, "vllm")))
_COPY = Metric("Of copy bandwidth", lambda m, _: median(derive.ceiling_share(m)), "%")
_LOOP = Metric("Over eager, in a loop", _loop_speedup)
_BF16 = Metric("Over our bf16", _over_bf16)
_HOST = Metric(
    "Host cost over `Tensor.add_`", lambda m, _: median(derive.native_calls(m)), "×", True
)
_MEMORY = Metric(
    "Of that peer's memory", lambda m, _: _memory(m, fastest_peer(_contested(m))), "×", True
)
_COMPILE_MEMORY = Metric("Of its memory", lambda m, _: _memory(m, "compile"), "×", True)
_TRL = Metric("Over TRL's head", lambda m, _: median(derive.speedup(m, "trl")))
_TRL_MEMORY = Metric("Of its memory", lambda m, _: _memory(m, "trl"), "×", True)
_EXTRA = Metric("Peak, in place", lambda m, _: m.timings[OURS].peak_bytes / 2**20, " MiB", True)

_SMALL_NORMS = "`fused_add_rmsnorm`, fp16, 1 to 989 rows", r"FusedAddRMSNorm\(.*'float16'"
_GEGLU = "GEGLU MLP, 8,192 tokens of 768 → 3072", r"GEGLUMLP\(8192,"
_GEGLU_TRAINING = "The same, forward + backward", r"GEGLUMLPTraining\(8192,"
_LOSS = "`cross_entropy`, 4,096 × 128,256"
_HEAD = "`linear_cross_entropy`, 8,192 rows", r"LinearCrossEntropy\(8192,"
_NARROW_HEAD = "The same, 8,192 rows of 1024 → 151,936", r"NarrowLinearCrossEntropy\("
_SHORT_STEP = "Llama 3.1 8B step, 512 tokens", r"FullLlamaStep\(.*, 512, 'all'"
_LONG_STEP = "The same, 4,096 tokens", r"FullLlamaStep\(.*, 4096, 'all'"
_SHORT_LORA = "The step with LoRA, 512 tokens", r"LoraLlamaStep\(.*, 0\.0, 512, 'all'"
_LONG_LORA = "The same, 2,048 tokens", r"LoraLlamaStep\(.*, 0\.0, 2048, 'all'"
_LOGPROBS = "`linear_logprobs`, 2,048 and 8,192 rows", r"LinearLogprobs\("
_MOE_TRAINING = "`fused_moe` forward + backward, Qwen3, M = 4,096", r"Qwen3MoETraining\(.*'uniform'"
_MOE_DECODING = r"\w+MoEFP8(Decoding\(|\(64,.*'block')"
_FP8_DECODING = "`fp8_gated_mlp` in blocks, 1 to 128 tokens", r"FP8SwiGLU\('block', (1|16|128),"
_MOE_AIMS = {"Qwen3": {1: 2.3, 64: 1.25, 4096: 1.7}, "Mixtral": {1: 1.35, 64: 1.12, 4096: 1.2}}

TARGETS = [
    Target(*_SMALL_NORMS, 1.2, _FLASHINFER, 24, mean=True),
    Target(*_SMALL_NORMS, 1, _LEAD, 24),
    Target("The same, 16,384 × 4096", r"FusedAddRMSNormLarge\(.*'float16'", 97, _COPY),
    Target("The same, 1 × 4096", r"FusedAddRMSNorm\(1, 4096, 'float16'", 2, _HOST),
    Target("`rms_norm` forward + backward, 512 × 4096", r"RMSNormTraining\(512,", 1.2, _LEAD),
    Target("The same, 16,384 × 4096", r"RMSNormTraining\(16384,", 1.08, _LEAD),
    Target("The same, 8,192 × 16,384", r"WideRMSNormTraining\(", 1.05, _LEAD),
    Target("`add_rms_norm` forward, 16,384 × 4096", r"AddRMSNorm\(", 1, _LEAD),
    Target(*_GEGLU, 1.02, _LEAD),
    Target(*_GEGLU, 1.2, _LEAD),
    Target(*_GEGLU, 1, _MEMORY),
    Target(*_GEGLU_TRAINING, 1.08, _LEAD),
    Target(*_GEGLU_TRAINING, 1.12, _LEAD),
    Target(*_GEGLU_TRAINING, 1, _MEMORY),
    Target("The same, forward on 16 tokens", r"GEGLUMLP\(16,", 1.5, _LEAD),
    Target("8,192 tokens of 2304 → 9216, both ways", r"GEGLUMLPLarge\w*\(8192,", 1, _LEAD, 2),
    Target("`fp8_ffn_gated`, 1 to 32 tokens", r"FP8Gated\(", 1.8, _LEAD, 4),
    Target("`fp8_ffn_residual`, 1 to 188 tokens", r"FP8Residual\(", 2, _LEAD, 4),
    Target("Both", r"FP8(Gated|Residual)\(", 6, _LOOP, 8),
    Target(_LOSS, r"CrossEntropy\(4096,", 1.35, _LEAD, 2),
    Target(_LOSS, r"CrossEntropy\(4096, \d+, True", 1, _EXTRA),
    Target("The same, 512 rows", r"CrossEntropy\(512,", 2, _LEAD, 2),
    Target(*_HEAD, 1, _LEAD),
    Target(*_HEAD, 1.05, _COMPILE),
    Target(*_HEAD, 0.5, _COMPILE_MEMORY),
    Target("The same, 512 rows", r"LinearCrossEntropy\(512,", 1, _LEAD),
    Target(*_NARROW_HEAD, 1.03, _LEAD),
    Target(*_NARROW_HEAD, 1, _MEMORY),
    Target(*_LOGPROBS, 1, _TRL, 6),
    Target(*_LOGPROBS, 1, _TRL_MEMORY, 6),
    Target(*_SHORT_STEP, 1.25, _LEAD),
    Target(*_SHORT_STEP, 1.3, _LEAD),
    Target(*_SHORT_STEP, 1, _MEMORY),
    Target(*_LONG_STEP, 1.1, _LEAD),
    Target(*_LONG_STEP, 1, _MEMORY),
    Target("The same, updating in the backward pass", r"FullLlama.* 4096, 'all\+in_b", 1.1, _LEAD),
    Target(*_SHORT_LORA, 1.6, _LEAD),
    Target(*_SHORT_LORA, 1, _MEMORY),
    Target("The same, compiled", r"LoraLlamaStep\(.*, 0\.0, 512, 'all\+compile'", 1, _LEAD),
    Target(*_LONG_LORA, 1.2, _LEAD),
    Target(*_LONG_LORA, 0.9, _MEMORY),
    Target("Gemma 3 1B and 4B steps, 512 and 4,096 tokens", r"Gemma3Step\(", 1, _LEAD, 4),
    *(
        Target(f"`fused_moe`, {model}, M = {m:,}", rf"{model}MoE\({m},.*'uniform'", aim, _LEAD)
        for model, aims in _MOE_AIMS.items()
        for m, aim in aims.items()
    ),
    *(
        Target(f"Those in FP8, by {kind}", rf"\w+MoEFP8\(.*'{kind}'", 1.5, _BF16, 6, mean=True)
        for kind in ("tensor", "token", "block")
    ),
    Target("In block FP8, 8 to 64 tokens", _MOE_DECODING, 1, _VLLM, 8),
    Target(*_MOE_TRAINING, 1.1, _LEAD),
    Target(*_MOE_TRAINING, 1, _MEMORY),
    Target("Qwen3-30B-A3B step, 8 layers, 4,096 tokens", r"Qwen3MoEStep\(", 1.2, _LEAD),
    Target(*_FP8_DECODING, 1.25, _LEAD, 3, machine=H200),
    Target(
        "The same, 1,024 and 4,096 tokens",
        r"FP8SwiGLU\('block', (1024|4096),",
        1.05,
        _LEAD,
        2,
        machine=H200,
    ),
    Target(
        "Those with scales by row", r"FP8SwiGLU\('row', (1024|4096),", 1.05, _LEAD, 2, machine=H200
    ),
    Target("Llama 3.1 8B in FP8, one token", r"LlamaDecodeStep\(.*'fp8'", 1.5, _LEAD, machine=H200),
]
