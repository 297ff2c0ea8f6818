"""The options that several commands share: the project, its cases, and counts."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ..suite.project import Project
from ..suite.selection import CaseRequest

if TYPE_CHECKING:
    from ..asv.project import AsvProject


_CASE_PATTERNS = "only cases whose name matches, as in bench_norm.RMSNorm(512, 4096, 'bfloat16')"


def add_selection(parser: argparse.ArgumentParser, builds: bool = True) -> None:
    add_patterns(parser)
    add_case_arguments(parser, builds)


def add_patterns(parser: argparse.ArgumentParser, text: str = _CASE_PATTERNS) -> None:
    parser.add_argument("-b", "--bench", metavar="REGEX", action="append", default=[], help=text)


def add_case_arguments(parser: argparse.ArgumentParser, builds: bool = True) -> None:
    parser.add_argument(
        "-p",
        "--param",
        metavar="NAME=V1,V2",
        action="append",
        default=[],
        help="use these values for a parameter, as in -p rows=3,300 -p width=2880",
    )
    parser.add_argument("--dtype", metavar="D1,D2", help="short for -p dtype=D1,D2")
    parser.add_argument(
        "--benchmarks",
        metavar="DIR",
        type=Path,
        help="the folder of cases (default: that of ./asv.conf.json, or kernelzoo's)",
    )
    if not builds:
        return
    parser.add_argument(
        "--build",
        metavar="SOURCE",
        type=_kernel_source,
        help="use this `kernels` build in place of the package: a folder, or OWNER/NAME[@VERSION]",
    )
    parser.add_argument(
        "--hub-peer",
        metavar="SOURCE",
        type=_kernel_source,
        action="append",
        default=[],
        help="add such a build as a peer, as in --hub-peer kernels-community/liger-kernels@1",
    )


def _kernel_source(text: str) -> str:
    from ..suite.hub import check_source

    try:
        check_source(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", type=Path, help="default: ./asv.conf.json")


def at_least(least: int, most: int | None = None) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= (most or int(text))):
            limit = f"from {least} to {most}" if most else f"of {least} or more"
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {limit}")
        return int(text)

    return whole_number


def load_project(config: Path | None) -> "AsvProject":
    """Also checks its settings, so that a mistake stops the command before any work."""
    from ..asv import project  # Imports asv, which `--help` should not wait for.

    loaded = project.load_project(config)
    loaded.policy, loaded.waivers  # noqa: B018
    return loaded


def case_request(arguments: argparse.Namespace, project: Project | None = None) -> CaseRequest:
    """Without a `project`, it takes the one in the current folder, if there is one."""
    if project is None and Path("asv.conf.json").exists():
        from ..asv.project import load_project

        project = load_project(None)
    patterns = getattr(arguments, "bench", [])
    return CaseRequest(patterns, arguments.param, arguments.dtype, arguments.benchmarks, project)
