"""Look for cliffs at sizes that the tracked cases do not have."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from statistics import median

from kernelzoo_bench.cli.selection import matcher
from kernelzoo_bench.history import figures, tables
from kernelzoo_bench.history.records import EAGER, CaseId, Measurement, Param, is_cpu
from kernelzoo_bench.history.traces import Trace
from kernelzoo_bench.measure.ahead import Errand, compile_ahead, workers_for
from kernelzoo_bench.measure.effort import Effort
from kernelzoo_bench.measure.supervisor import Supervisor
from kernelzoo_bench.suites import load_suites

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
    for tokens, classes in product(_TOKENS, _VOCABULARIES):
        yield "bench_loss.CrossEntropyKernels", (tokens, classes, _BF16)
        yield "bench_loss.LinearCrossEntropy", (tokens, _WIDTHS[0], classes, _BF16)
    for tokens, layer, quantization in product(_TOKENS, _EXPERTS, ("none", "token")):
        yield "bench_moe.WideMoE", (tokens, *layer, "uniform", quantization)
    for tokens in _TOKENS:
        yield "bench_rope.RopeTraining", (tokens, 8, 128, _BF16)


def cases() -> list[CaseId]:
    suites = load_suites(_FOLDER)
    return [suites[name].case_id(params) for name, params in sorted(_sizes())]


def run(patterns: list[str]) -> bool:
    wanted, suites = matcher(patterns), load_suites(_FOLDER)
    chosen = [Errand(case, suites[case.suite].timeout) for case in cases() if wanted(str(case))]
    short = []
    with _supervisor({}) as supervisor:
        conditions = supervisor.start()
        compiling = is_cpu(conditions.device)
        print("No GPU: compiling for sm_90." if compiling else tables.describe(conditions))
        if not compiling and (workers := workers_for(len(chosen))):
            compile_ahead(chosen, _supervisor, workers, partial(print, file=sys.stderr))
        for errand in chosen:
            case, limit = errand.case, errand.timeout_seconds
            if compiling:
                fine, text = judge_code(supervisor.trace(case, timeout_seconds=limit))
            else:
                measured = supervisor.measure(case, timeout_seconds=limit, effort=_EFFORT)
                fine, text = judge_speed(measured)
            short += [errand] * (not fine)
            print(f"{' ' if fine else '!'} {case}: {text}", flush=True)
        for errand in [] if compiling else short:  # Tracing comes last, since it slows a process.
            print(errand.case)
            trace = supervisor.trace(errand.case, timeout_seconds=errand.timeout_seconds)
            for kernel in trace.kernels:
                print(f"{1e6 * (kernel.seconds or 0):10.1f} µs  {kernel.name[:80]}", flush=True)
    print(f"{len(short)} of {len(chosen)} cases fall short.")
    return bool(chosen) and not short


def _supervisor(variables: Mapping[str, str]) -> Supervisor:
    return Supervisor(_FOLDER, environ={**os.environ, **variables})


def judge_speed(measurement: Measurement) -> tuple[bool, str]:
    if measurement.status != "ok":
        return False, f"{measurement.status}: {measurement.reason}"
    rivals = [EAGER, *figures.peers(measurement)]
    lead, rival = min((median(figures.speedup(measurement, name)), name) for name in rivals)
    absent = "".join(f"; no {name} ({why})" for name, why in measurement.absent_peers.items())
    microseconds = 1e6 * median(figures.latency(measurement))
    return lead >= _LEAST_LEAD, f"{microseconds:.1f} µs, {lead:.2f}× {rival}{absent}"


def judge_code(trace: Trace) -> tuple[bool, str]:
    if trace.status != "ok":
        return False, f"{trace.status}: {trace.reason}"
    faults = []
    for kernel in trace.kernels:
        if kernel.binary and kernel.binary.spilled_bytes:
            faults.append(f"{kernel.name} spills {kernel.binary.spilled_bytes} B")
        if kernel.binary and kernel.binary.serialised:
            faults.append(f"{kernel.name} has its products serialised")
    return not faults, "; ".join(faults) or ", ".join(kernel.name for kernel in trace.kernels)
