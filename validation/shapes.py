"""Look for cliffs at sizes that the tracked cases do not have."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from statistics import median

from kernelzoo_bench.report import tables
from kernelzoo_bench.schema import derive
from kernelzoo_bench.schema.effort import Effort
from kernelzoo_bench.schema.records import EAGER, CaseId, Measurement, Param, is_cpu
from kernelzoo_bench.schema.traces import Trace
from kernelzoo_bench.suite.discovery import load_suites
from kernelzoo_bench.suite.precompiling import precompile_cases, precompile_jobs, workers_for
from kernelzoo_bench.suite.runner import CaseRunner
from kernelzoo_bench.suite.selection import matcher

from .checks import REPOSITORY

_FOLDER = REPOSITORY.path / "benchmarks"
_LEAST_LEAD = 0.95
_EFFORT = Effort(rounds=7, warm_up_rounds=3)
_TOKENS = (3, 300, 3000)
_WIDTHS = (2880, 5120, 7168)
_VOCABULARIES = (50_257, 151_936)
_HIDDEN_AND_INTERMEDIATE = ((2880, 2880), (5120, 13_824), (7168, 2048))
_EXPERTS = ((4, 32, 2880, 2880), (2, 16, 5120, 1536), (8, 64, 7168, 2048))
"""top_k, experts, K and N."""
_BF16 = "bfloat16"


def _sizes() -> Iterator[tuple[str, Sequence[Param]]]:
    for tokens, width in product(_TOKENS, _WIDTHS):
        for norm in ("FusedAddRMSNorm", "RMSNorm", "RMSNormTraining", "AddRMSNormTraining"):
            yield f"bench_norm.{norm}", (tokens, width, _BF16)
        yield "bench_mlp.GatedActivationTraining", ("swiglu", tokens, width, _BF16)
        for granularity in ("row", "1x128"):
            yield "bench_fp8.QuantizeFP8", (granularity, tokens, width)
    for tokens, sizes in product(_TOKENS, _HIDDEN_AND_INTERMEDIATE):
        for mlp in ("GEGLUMLP", "SwiGLUMLPTraining"):
            yield f"bench_mlp.{mlp}", (tokens, *sizes, _BF16)
        for region in ("gated", "residual"):
            yield "bench_fp8.FP8Large", (region, tokens, *sizes)
        for scales in ("block", "row"):
            yield "bench_scaled_mm.FP8SwiGLU", (scales, tokens, *sizes)
    for tokens, classes in product(_TOKENS, _VOCABULARIES):
        yield "bench_loss.CrossEntropyKernels", (tokens, classes, _BF16)
        yield "bench_loss.LinearCrossEntropy", (tokens, _WIDTHS[0], classes, _BF16)
    for tokens, layer, quantization in product(_TOKENS, _EXPERTS, ("none", "token")):
        yield "bench_moe.WideMoE", (tokens, *layer, "uniform", quantization)
    for tokens, layer in product(_TOKENS, _EXPERTS):
        yield "bench_moe.Qwen3MoETraining", (tokens, *layer, "uniform")
    for tokens in _TOKENS:
        yield "bench_rope.RopeTraining", (tokens, 8, 128, _BF16)


def cases() -> list[CaseId]:
    suites = load_suites(_FOLDER)
    return [suites[name].case_id(params) for name, params in sorted(_sizes())]


def run(patterns: list[str]) -> bool:
    wanted, suites = matcher(patterns), load_suites(_FOLDER)
    chosen = [(case, suites[case.suite].timeout) for case in cases() if wanted(str(case))]
    short = []
    with _runner({}) as runner:
        conditions = runner.start()
        compiling = is_cpu(conditions.device)
        print("No GPU: compiling for sm_90." if compiling else tables.describe(conditions))
        jobs = [job for own in chosen for job in precompile_jobs(*own)]
        if not compiling and (workers := workers_for(len(jobs))):
            precompile_cases(jobs, _runner, workers, partial(print, file=sys.stderr))
        for case, limit in chosen:
            if compiling:
                fine, text = judge_code(runner.trace(case, timeout_seconds=limit))
            else:
                measured = runner.measure(case, timeout_seconds=limit, effort=_EFFORT)
                fine, text = judge_speed(measured)
            short += [(case, limit)] * (not fine)
            print(f"{' ' if fine else '!'} {case}: {text}", flush=True)
        for case, limit in [] if compiling else short:  # Last, since tracing slows a process.
            print(case)
            trace = runner.trace(case, timeout_seconds=limit)
            for kernel in trace.kernels:
                print(f"{1e6 * (kernel.seconds or 0):10.1f} µs  {kernel.name[:80]}", flush=True)
    print(f"{len(short)} of {len(chosen)} cases fall short.")
    return bool(chosen) and not short


def _runner(variables: Mapping[str, str]) -> CaseRunner:
    return CaseRunner(_FOLDER, environ={**os.environ, **variables})


def judge_speed(measurement: Measurement) -> tuple[bool, str]:
    if measurement.status != "ok":
        return False, f"{measurement.status}: {measurement.reason}"
    others = [EAGER, *derive.peers(measurement)]
    lead, peer = min((median(derive.speedup(measurement, name)), name) for name in others)
    absent = "".join(f"; no {name} ({why})" for name, why in measurement.absent_peers.items())
    microseconds = 1e6 * median(derive.latency(measurement))
    return lead >= _LEAST_LEAD, f"{microseconds:.1f} µs, {lead:.2f}× {peer}{absent}"


def judge_code(trace: Trace) -> tuple[bool, str]:
    if trace.status != "ok":
        return False, f"{trace.status}: {trace.reason}"
    faults = []
    for kernel in trace.kernels:
        if kernel.binary and kernel.binary.spilled_bytes:
            faults.append(f"{kernel.name} spills {kernel.binary.spilled_bytes} B")
        if kernel.binary and kernel.binary.serialised:
            faults.append(f"{kernel.name} has its wgmma instructions serialised")
    return not faults, "; ".join(faults) or ", ".join(kernel.name for kernel in trace.kernels)
