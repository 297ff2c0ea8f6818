"""Which cases a command is asked for."""

import argparse
import ast
import importlib.util
import itertools
import os
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..history.records import CaseId, Param
from .errors import UsageError

if TYPE_CHECKING:
    from ..asv.project import Project
    from ..suites import Suite

_DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Selection:
    folder: Path
    cases: list[CaseId]
    timeout_seconds: dict[str, float]
    """By suite."""
    own_sizes: bool


def add_arguments(parser: argparse.ArgumentParser, builds: bool = True) -> None:
    add_patterns(parser)
    add_case_arguments(parser, builds)


def add_patterns(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-b",
        "--bench",
        metavar="REGEX",
        action="append",
        default=[],
        help="only cases whose name matches, as in bench_norm.RMSNorm(512, 4096, 'bfloat16')",
    )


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
    from ..hub.loading import check_source

    try:
        check_source(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def matcher(texts: list[str]) -> Callable[[str], bool]:
    """Return a test for the names that `-b` selects."""
    try:
        patterns = [re.compile(text) for text in texts]
    except re.error as error:
        raise UsageError(f"-b {error.pattern!r} is not a regular expression: {error}") from None
    return lambda name: not patterns or any(pattern.search(name) for pattern in patterns)


def select(arguments: argparse.Namespace) -> Selection:
    wanted = matcher(arguments.bench)
    given = _given(arguments)
    folder, suites = _load(arguments)
    cases = [
        case
        for suite in suites.values()
        for case in _cases(suite, suite.params, given)
        if wanted(str(case))
    ]
    if not cases:
        raise UsageError(f"no case matches; the suites in {folder} are: {', '.join(suites)}")
    _check_known(given, cases)
    timeouts = {name: suite.timeout for name, suite in suites.items()}
    return Selection(folder, cases, timeouts, own_sizes=bool(given.keys() - {"dtype"}))


def select_one_suite(arguments: argparse.Namespace, text: str) -> tuple["Suite", list[CaseId]]:
    """Read a class's name, with or without its module and its parameters in brackets."""
    given = _given(arguments)
    folder, suites = _load(arguments)
    name, bracket, values = (part.strip() for part in text.partition("("))
    found = [name] if name in suites else [full for full in suites if full.endswith(f".{name}")]
    if len(found) != 1:
        known = ", ".join(found or suites)
        raise UsageError(f"CASE is {text!r}; expected one of these from {folder}: {known}")
    suite = suites[found[0]]
    if bracket:
        try:
            listed = [[str(value)] for value in ast.literal_eval(f"[{values.removesuffix(')')}]")]
            given = dict(zip(suite.param_names, listed, strict=True)) | given
        except (SyntaxError, ValueError, TypeError):
            example = suite.case_id([axis[0] for axis in suite.params])
            raise UsageError(f"CASE is {text!r}; expected values as in {example}") from None
    cases = _cases(suite, [axis[-1:] for axis in suite.headline or suite.params], given)
    _check_known(given, cases)
    return suite, cases


def _load(arguments: argparse.Namespace) -> tuple[Path, dict[str, "Suite"]]:
    project = _project(arguments)
    folder = arguments.benchmarks or _default_folder(project)
    if project and project.import_path and str(project.import_path) not in sys.path:
        # Here and in every process that measures, so that the package need not be installed.
        sys.path.insert(0, str(project.import_path))
        paths = [str(project.import_path), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    from ..suites import load_suites  # Imports torch, which `--help` should not wait for.

    try:
        return folder, load_suites(folder)
    except Exception as error:
        detail = error if isinstance(error, FileNotFoundError) else traceback.format_exc(-1)
        raise UsageError(f"could not load the benchmarks: {detail}") from None


def _cases(
    suite: "Suite", defaults: Sequence[Sequence[Param]], given: dict[str, list[str]]
) -> list[CaseId]:
    axes = [
        [_parse(name, text, default[0]) for text in given[name]] if name in given else default
        for name, default in zip(suite.param_names, defaults, strict=True)
    ]
    return [suite.case_id(params) for params in dict.fromkeys(itertools.product(*axes))]


def _check_known(given: dict[str, list[str]], cases: list[CaseId]) -> None:
    known = list(dict.fromkeys(name for case in cases for name in case.params))
    for name in given:
        if name not in known:
            raise UsageError(f"no selected case has a parameter {name!r}; they have {known}")


def _project(arguments: argparse.Namespace) -> "Project | None":
    config = getattr(arguments, "config", None)
    if not (config or Path("asv.conf.json").exists()):
        return None
    from ..asv.project import ProjectError, load_project

    try:
        return load_project(config)
    except ProjectError as error:
        raise UsageError(str(error)) from None


def _default_folder(project: "Project | None") -> Path:
    if project and project.benchmark_dir.is_dir():
        return project.benchmark_dir
    checkout = Path(__file__).parents[3] / "benchmarks"
    if (checkout.parent / "asv.conf.json").exists():
        return checkout
    packaged = importlib.util.find_spec("kernelzoo_benchmarks")
    if packaged is None or packaged.origin is None:
        raise UsageError("found no benchmarks; name their folder with --benchmarks")
    return Path(packaged.origin).parent


def _given(arguments: argparse.Namespace) -> dict[str, list[str]]:
    given: dict[str, list[str]] = {}
    for assignment in [
        *arguments.param,
        *([f"dtype={arguments.dtype}"] if arguments.dtype else []),
    ]:
        name, _, values = assignment.partition("=")
        texts = [text.strip() for text in values.split(",")]
        if not (name and all(texts)):
            raise UsageError(f"-p {assignment!r} is not of the form NAME=V1,V2")
        given.setdefault(name.strip(), []).extend(texts)
    return given


def _parse(name: str, text: str, like: Param) -> Param:
    """Read `text` as a value of the same kind as a declared one."""
    if name == "dtype":
        from ..case import dtype_named

        text = _DTYPE_ALIASES.get(text, text.removeprefix("torch."))
        try:
            dtype_named(text)
        except ValueError as error:
            raise UsageError(str(error)) from None
    if isinstance(like, str):
        return text
    try:
        if isinstance(like, bool):
            return bool(["false", "true"].index(text.lower()))
        value = type(like)(text)
    except ValueError:
        raise UsageError(f"{name} is {text!r}; expected a value like {like!r}") from None
    if isinstance(value, int) and value < 0 <= like:
        raise UsageError(f"{name} is {value}; expected 0 or more")
    return value
