"""The process that holds the GPU. It reads requests and writes replies, one JSON object a line."""

import gc
import json
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..case import Case, Unavailable
from ..history.records import CaseId, Measurement
from ..history.traces import Trace
from ..hub import loading
from ..suites import Suite, load_suites
from . import harness, process, workloads
from .effort import Effort
from .failures import summary
from .gpu import Gpu
from .rehearsal import rehearse
from .tether import die_with
from .waiting import waited_samples

if TYPE_CHECKING:
    from .tracer import Compiler, Tracer


def main(parent: str, benchmark_dir: str, package: str, build: str | None = None) -> None:
    die_with(int(parent))
    # Kernels and compilers print, so replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    def send(**reply: object) -> None:
        print(json.dumps(reply), file=replies)

    suites = load_suites(Path(benchmark_dir))
    try:
        # `kernels` names a build's module after its id, which tells one build from another.
        built = {"build": loading.stand_in(package, build).__name__} if build else {}
    except Unavailable as error:
        sys.exit(str(error))
    device, card, conditions = process.start(package)
    conditions = replace(conditions, versions=conditions.versions | built)
    gc.freeze()  # The collections after each case and at exit need not visit what is imported.
    send(conditions=asdict(conditions))
    for line in sys.stdin:
        request = json.loads(line)
        case_id = CaseId(**request["case"])
        result: Measurement | Trace
        if request["task"] == "trace":
            result = _trace(suites[case_id.suite], case_id, device)
        elif request["task"] == "rehearse":
            result = _rehearse(suites[case_id.suite], case_id, device, request["peers"])
        else:
            result = _attempt(suites[case_id.suite], case_id, device, request, send)
            if card and result.status == "ok":
                result = replace(result, card=card.state(own_processes=1))
        healthy = process.clean_up(device)
        send(result=asdict(result), healthy=healthy)
        if not healthy:
            os._exit(1)


def _attempt(
    suite: Suite,
    case_id: CaseId,
    device: torch.device,
    request: dict[str, Any],
    send: Callable[..., None],
) -> Measurement:
    try:
        try:
            case = process.declared(suite, case_id, device, request["any_size"])
        except Unavailable as error:
            return Measurement(case_id, "skipped", str(error))
        measure: Callable[..., Measurement] = workloads.measure
        if isinstance(case, Case):
            case, measure = loading.with_hub_peers(case, request["hub_peers"]), harness.measure
        with _nvtx_range(str(case_id), device):
            result = measure(
                case_id,
                case,
                device,
                effort=Effort(**request["effort"]),
                without=request["without"],
                announce=lambda stage: send(stage=stage, peer=stage in case.peers),
            )
        if request["waited"] and result.status == "ok":
            send(stage="time_call", peer=False)
            result = replace(result, waited_seconds=harness.short(waited_samples(case)))
        return result
    except Exception as error:
        traceback.print_exc()
        return Measurement(case_id, "failed", summary(error))


def _rehearse(suite: Suite, case_id: CaseId, device: torch.device, peers: bool) -> Measurement:
    try:
        with suppress(Unavailable):
            rehearse(process.declared(suite, case_id, device, any_size=False), device, peers)
    except Exception as error:
        return Measurement(case_id, "failed", summary(error))
    return Measurement(case_id, "skipped")


def _trace(suite: Suite, case_id: CaseId, device: torch.device) -> Trace:
    try:
        return _tracer(device).trace(suite, case_id)
    except Exception as error:
        traceback.print_exc()
        return Trace(case_id, "failed", summary(error))


@cache
def _tracer(device: torch.device) -> "Tracer | Compiler":
    from .tracer import Compiler, Tracer  # Imports Triton, which most runs on a CPU do without.

    return Tracer(device) if device.type == "cuda" else Compiler(Gpu())


def _nvtx_range(name: str, device: torch.device) -> Any:
    # torch treats the name as a format string.
    return torch.cuda.nvtx.range("{}", name) if device.type == "cuda" else nullcontext()


if __name__ == "__main__":
    main(*sys.argv[1:])
