"""The process that holds the GPU. It reads requests and writes replies, one JSON object a line."""

import gc
import json
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from ..case import Case, Unavailable
from ..history.records import CaseId, Conditions, Measurement
from ..hub import loading
from ..suites import Suite, load_suites
from . import harness, host, workloads
from .card import Card, cards
from .effort import Effort
from .tether import die_with
from .timers import steady_cpu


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
    device, card, conditions = _start(package)
    conditions = replace(conditions, versions=conditions.versions | built)
    send(conditions=asdict(conditions))
    for line in sys.stdin:
        request = json.loads(line)
        case_id = CaseId(**request["case"])
        measurement = _attempt(suites[case_id.suite], case_id, device, request, send)
        if card and measurement.status == "ok":
            measurement = replace(measurement, card=card.state(own_processes=1))
        healthy = _clean_up(device)
        send(measurement=asdict(measurement), healthy=healthy)
        if not healthy:
            os._exit(1)


def _start(package: str) -> tuple[torch.device, Card | None, Conditions]:
    untouched = {card.uuid: (card, card.state(own_processes=0)) for card in cards()}
    conditions = Conditions(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        device=host.device_name(None),
        processor=host.processor(),
        versions=host.library_versions(),
        package_digest=host.package_digest(package),
    )
    if not torch.cuda.is_available():
        steady_cpu()
        return torch.device("cpu"), None, conditions
    # Graphs cannot be captured on the default stream, and autograd wants one stream throughout.
    torch.cuda.set_stream(torch.cuda.Stream())
    properties = torch.cuda.get_device_properties()
    versions = conditions.versions | {"cuda": str(torch.version.cuda)}
    conditions = replace(conditions, device=properties.name, versions=versions)
    card, state = untouched.get(str(properties.uuid), (None, None))
    if card:
        conditions = replace(
            conditions,
            driver=card.driver,
            max_sm_clock_mhz=card.max_sm_clock_mhz,
            power_limit_watts=card.power_limit_watts,
            card=state,
        )
    return torch.device("cuda", torch.cuda.current_device()), card, conditions


def _attempt(
    suite: Suite,
    case_id: CaseId,
    device: torch.device,
    request: dict[str, Any],
    send: Callable[..., None],
) -> Measurement:
    try:
        try:
            case = suite().case(*case_id.params.values())
        except Unavailable as error:
            return Measurement(case_id, "skipped", str(error))
        measure: Callable[..., Measurement] = workloads.measure
        if isinstance(case, Case):
            case, measure = loading.with_hub_peers(case, request["hub_peers"]), harness.measure
        if isinstance(case, Case) and case.ranks:
            reason = "it needs a process group, which only `kernelzoo profile` starts"
            return Measurement(case_id, "skipped", reason)
        if device.type == "cpu" and not case.suits_a_cpu and not request["any_size"]:
            return Measurement(case_id, "skipped", "too large for a CPU run")
        with _nvtx_range(str(case_id), device):
            return measure(
                case_id,
                case,
                device,
                effort=Effort(**request["effort"]),
                without=request["without"],
                announce=lambda stage: send(stage=stage, peer=stage in case.peers),
            )
    except Exception as error:
        traceback.print_exc()
        return Measurement(case_id, "failed", harness.summary(error))


def _nvtx_range(name: str, device: torch.device) -> Any:
    # torch treats the name as a format string.
    return torch.cuda.nvtx.range("{}", name) if device.type == "cuda" else nullcontext()


def _clean_up(device: torch.device) -> bool:
    """Free the last case's memory, and return whether the device can still be used."""
    gc.collect()
    if device.type != "cuda":
        return True
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        # A failed capture leaves torch's generator unusable, and only a draw shows it.
        torch.rand(1, device=device).item()
    except RuntimeError:
        return False
    return True


if __name__ == "__main__":
    main(*sys.argv[1:])
