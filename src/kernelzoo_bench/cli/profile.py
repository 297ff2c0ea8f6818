"""`kernelzoo profile`."""

import argparse
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ..history import profiles
from ..history.records import EAGER, OURS, CaseId
from . import selection, trace_files
from .errors import UsageError

if TYPE_CHECKING:
    from ..case import Case, Function
    from ..suites import Suite
    from ..workload import Workload

SUMMARY = "Trace a case with torch's profiler, and list its top kernels."

_OPTIONS = {
    "shapes": "record the operators' input shapes",
    "stacks": "record Python stacks",
    "memory": "record allocations",
}


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "case",
        metavar="CASE",
        help="a class such as GEGLUMLP, at its headline sizes, or a line of `bench --list`",
    )
    selection.add_case_arguments(parser)
    parser.add_argument(
        "-i",
        "--impl",
        metavar="NAME",
        action="append",
        help=f"{OURS} (the default), {EAGER} or a peer; may be repeated",
    )
    parser.add_argument("--compile", action="store_true", help="run it under torch.compile")
    parser.add_argument(
        "--trace-dir", metavar="DIR", type=Path, default=Path("traces"), help="default: traces"
    )
    for name, least, default, what in [
        ("wait", 0, 1, "calls before the profiler starts"),
        ("warmup", 1, 2, "calls that it traces and discards"),
        ("active", 1, 5, "calls that it records"),
        ("top", 1, 20, "rows in a table"),
    ]:
        text = f"{what} (default: {default})"
        parser.add_argument(
            f"--{name}", metavar="N", type=_count(least), default=default, help=text
        )
    for name, text in _OPTIONS.items():
        parser.add_argument(f"--{name}", action="store_true", help=text)
    parser.add_argument("--tensorboard", action="store_true", help="also write a TensorBoard run")
    parser.add_argument("-v", "--verbose", action="store_true", help="show a failure's traceback")
    parser.set_defaults(run=run)


def _count(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"got {text}; expected {least} or more")
        return int(text)

    return count


def run(arguments: argparse.Namespace) -> int:
    suite, case_ids = selection.select_one_suite(arguments, arguments.case)
    from ..measure.ranks import run_ranks  # Imports torch, which `--help` should not wait for.

    by_ranks = defaultdict(list)
    for case_id in case_ids:
        with _blame(case_id, arguments):
            by_ranks[getattr(_declare(suite, case_id, arguments), "ranks", 0)].append(case_id)
    for ranks, members in by_ranks.items():
        if ranks:
            with _blame(suite.suite_name(), arguments):
                run_ranks(ranks, _profile_each, members, arguments)
        else:
            _profile_each(members, arguments)
    return 0


@contextmanager
def _blame(what: object, arguments: argparse.Namespace) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        if arguments.verbose:
            traceback.print_exc()
        raise UsageError(f"could not profile {what}: {type(error).__name__}: {error}") from None


def _names(arguments: argparse.Namespace) -> list[str]:
    from ..hub.loading import peer_name

    return list(dict.fromkeys([*(arguments.impl or [OURS]), *map(peer_name, arguments.hub_peer)]))


def _declare(suite: "Suite", case_id: CaseId, arguments: argparse.Namespace) -> "Case | Workload":
    from ..case import Case
    from ..hub import loading

    if arguments.build:
        loading.stand_in("kernelzoo", arguments.build)
    case = suite().case(*case_id.params.values())
    if isinstance(case, Case):
        case = loading.with_hub_peers(case, arguments.hub_peer)
    elif arguments.compile or arguments.hub_peer:
        raise UsageError(f"{case_id} is a whole step; expected no --compile or --hub-peer")
    known = _implementations(case)
    for name in _names(arguments):
        if name not in known:
            raise UsageError(f"--impl is {name!r}; expected one of {', '.join(known)}")
    return case


def _profile_each(case_ids: list[CaseId], arguments: argparse.Namespace) -> None:
    """Takes only what can be pickled, since it also runs in each rank of a group."""
    suite, _ = selection.select_one_suite(arguments, arguments.case)
    for case_id in case_ids:
        with _blame(case_id, arguments):
            case = _declare(suite, case_id, arguments)
            for name in _names(arguments):
                _profile(case_id, case, name, _implementations(case)[name](), arguments)


def _implementations(case: "Case | Workload") -> dict[str, Callable[[], "Function"]]:
    if getattr(case, "ranks", 0):  # The others would see only one rank's share.
        return {OURS: lambda: case.ours}
    return {OURS: lambda: case.ours, EAGER: lambda: case.reference, **case.peers}


def _profile(
    case_id: CaseId,
    case: "Case | Workload",
    name: str,
    function: "Function",
    arguments: argparse.Namespace,
) -> None:
    import torch
    import torch.distributed as dist

    from ..measure import host, tracing

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    device = torch.device("cuda" if gpu else "cpu")
    if not (gpu or case.suits_a_cpu):
        print(f"{case_id} is large for a CPU; -p gives smaller sizes.", file=sys.stderr)
    if arguments.compile:
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)
    options = {option: getattr(arguments, option) for option in _OPTIONS}
    recording = tracing.Recording(arguments.wait, arguments.warmup, arguments.active, **options)
    modes = [
        name,
        *([f"build={arguments.build}"] if arguments.build and name == OURS else []),
        "compiled" if arguments.compile else "uncompiled",
        device.type,
        *([dist.get_backend(), f"rank={dist.get_rank()}"] if dist.is_initialized() else []),
        *(option for option, wanted in options.items() if wanted),
    ]
    arguments.trace_dir.mkdir(parents=True, exist_ok=True)
    table = trace_files.claim(arguments.trace_dir, case_id, modes)
    chrome_trace = table.with_suffix(".json")
    try:
        profile = tracing.trace(
            f"{case_id} {name}", case, function, device, recording, chrome_trace
        )
    except BaseException:
        table.unlink()
        raise
    text = (
        f"{case_id}: {', '.join(modes)}\n{host.device_name(gpu)}, torch {torch.__version__}; "
        f"means of {profile.calls} calls\n\n{profiles.as_text(profile, arguments.top)}\n"
    )
    print(text)
    table.write_text(text, encoding="utf-8")
    extra = [trace_files.copy_for_tensorboard(chrome_trace)] if arguments.tensorboard else []
    print(*(f"Wrote {path}" for path in (chrome_trace, table, *extra)), "", sep="\n")
