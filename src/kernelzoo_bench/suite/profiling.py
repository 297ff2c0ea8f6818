"""Profile cases in this process, or in a group of ranks, and write their traces."""

import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from ..case import Case, Function
from ..inspect import profiler, trace_files
from ..measure import host
from ..schema.errors import UserError
from ..schema.profiles import Profile, Recording
from ..schema.records import EAGER, OURS, CaseId
from ..workers.ranks import run_ranks
from ..workload import Workload
from . import hub
from .discovery import Suite, declare, load_suites
from .hub import peer_name


@dataclass(frozen=True, kw_only=True)
class ProfileRequest:
    """It is pickled for each rank of a group."""

    folder: Path
    implementations: Sequence[str] | None
    hub_peers: Sequence[str]
    build: str | None
    compile: bool
    recording: Recording
    trace_dir: Path
    tensorboard: bool
    verbose: bool
    render: Callable[[Profile], str]


def profile_cases(suite: Suite, case_ids: list[CaseId], request: ProfileRequest) -> None:
    by_ranks = defaultdict(list)
    for case_id in case_ids:
        with _blame(case_id, request):
            by_ranks[getattr(_declare(suite, case_id, request), "ranks", 0)].append(case_id)
    for ranks, members in by_ranks.items():
        if ranks:
            with _blame(suite.suite_name(), request):
                run_ranks(ranks, _profile_each, members, request)
        else:
            _profile_each(members, request)


@contextmanager
def _blame(what: object, request: ProfileRequest) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if request.verbose:
            traceback.print_exc()
        raise UserError(f"could not profile {what}: {type(error).__name__}: {error}") from None


def _names(request: ProfileRequest) -> list[str]:
    return list(
        dict.fromkeys([*(request.implementations or [OURS]), *map(peer_name, request.hub_peers)])
    )


def _declare(suite: Suite, case_id: CaseId, request: ProfileRequest) -> Case | Workload:
    if request.build:
        hub.substitute("kernelzoo", request.build)
    case = declare(suite, case_id)
    if isinstance(case, Case):
        case = hub.with_hub_peers(case, request.hub_peers)
    elif request.compile or request.hub_peers:
        raise UserError(f"{case_id} is a whole step; expected no --compile or --hub-peer")
    known = _implementations(case)
    for name in _names(request):
        if name not in known:
            raise UserError(f"--impl is {name!r}; expected one of {', '.join(known)}")
    return case


def _profile_each(case_ids: list[CaseId], request: ProfileRequest) -> None:
    suite = load_suites(request.folder)[case_ids[0].suite]
    for case_id in case_ids:
        with _blame(case_id, request):
            case = _declare(suite, case_id, request)
            for name in _names(request):
                _profile(case_id, case, name, _implementations(case)[name](), request)


def _implementations(case: Case | Workload) -> dict[str, Callable[[], Function]]:
    if getattr(case, "ranks", 0):  # The others would see only one rank's share.
        return {OURS: lambda: case.ours}
    reference = case.reference
    return {
        OURS: lambda: case.ours,
        **({EAGER: lambda: reference} if reference else {}),
        **case.peers,
    }


def _profile(
    case_id: CaseId,
    case: Case | Workload,
    name: str,
    function: Function,
    request: ProfileRequest,
) -> None:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    device = torch.device("cuda" if gpu else "cpu")
    if not (gpu or case.suits_a_cpu):
        print(f"{case_id} is large for a CPU; -p gives smaller sizes.", file=sys.stderr)
    if request.compile:
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)
    recording = request.recording
    modes = [
        name,
        *([f"build={request.build}"] if request.build and name == OURS else []),
        "compiled" if request.compile else "uncompiled",
        device.type,
        *([dist.get_backend(), f"rank={dist.get_rank()}"] if dist.is_initialized() else []),
        *(option for option in ("shapes", "stacks", "memory") if getattr(recording, option)),
    ]
    request.trace_dir.mkdir(parents=True, exist_ok=True)
    table = trace_files.claim(request.trace_dir, case_id, modes)
    chrome_trace = table.with_suffix(".json")
    try:
        profile = profiler.trace(
            f"{case_id} {name}", case, function, device, recording, chrome_trace
        )
    except BaseException:
        table.unlink()
        raise
    text = (
        f"{case_id}: {', '.join(modes)}\n{host.device_name(gpu)}, torch {torch.__version__}; "
        f"means of {profile.calls} calls\n\n{request.render(profile)}\n"
    )
    print(text)
    table.write_text(text, encoding="utf-8")
    extra = [trace_files.copy_for_tensorboard(chrome_trace)] if request.tensorboard else []
    print(*(f"Wrote {path}" for path in (chrome_trace, table, *extra)), "", sep="\n")
