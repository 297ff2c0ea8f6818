"""Which cases a command is asked for."""

import argparse
import importlib.util
import itertools
import re
import traceback
from dataclasses import dataclass
from pathlib import Path

from ..history.records import CaseId, Param
from .errors import UsageError

_DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Selection:
    folder: Path
    cases: list[CaseId]
    timeout_seconds: dict[str, float]
    """By suite."""
    own_sizes: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-b",
        "--bench",
        metavar="REGEX",
        action="append",
        default=[],
        help="only cases whose name matches, as in bench_norm.RMSNorm(512, 4096, 'bfloat16')",
    )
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
        help="the folder of cases (default: ./benchmarks beside an asv.conf.json, or kernelzoo's)",
    )


def select(arguments: argparse.Namespace) -> Selection:
    try:
        patterns = [re.compile(pattern) for pattern in arguments.bench]
    except re.error as error:
        raise UsageError(f"-b {error.pattern!r} is not a regular expression: {error}") from None
    given = _given([*arguments.param, *([f"dtype={arguments.dtype}"] if arguments.dtype else [])])
    folder = arguments.benchmarks or _default_folder()
    from ..suites import load_suites  # Imports torch, which `--help` should not wait for.

    try:
        suites = load_suites(folder)
    except Exception as error:
        detail = error if isinstance(error, FileNotFoundError) else traceback.format_exc(-1)
        raise UsageError(f"could not load the benchmarks: {detail}") from None
    cases: list[CaseId] = []
    for suite in suites.values():
        axes = [
            [_parse(name, text, declared[0]) for text in given[name]] if name in given else declared
            for name, declared in zip(suite.param_names, suite.params, strict=True)
        ]
        named = map(suite.case_id, dict.fromkeys(itertools.product(*axes)))
        cases += [c for c in named if not patterns or any(p.search(str(c)) for p in patterns)]
    if not cases:
        raise UsageError(f"no case matches; the suites in {folder} are: {', '.join(suites)}")
    known = list(dict.fromkeys(name for case in cases for name in case.params))
    for name in given:
        if name not in known:
            raise UsageError(f"no selected case has a parameter {name!r}; they have {known}")
    timeouts = {name: suite.timeout for name, suite in suites.items()}
    return Selection(folder, cases, timeouts, own_sizes=bool(given.keys() - {"dtype"}))


def _default_folder() -> Path:
    if Path("asv.conf.json").exists() and Path("benchmarks").is_dir():
        return Path("benchmarks")
    checkout = Path(__file__).parents[3] / "benchmarks"
    if (checkout.parent / "asv.conf.json").exists():
        return checkout
    packaged = importlib.util.find_spec("kernelzoo_benchmarks")
    if packaged is None or packaged.origin is None:
        raise UsageError("found no benchmarks; name their folder with --benchmarks")
    return Path(packaged.origin).parent


def _given(assignments: list[str]) -> dict[str, list[str]]:
    given: dict[str, list[str]] = {}
    for assignment in assignments:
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
