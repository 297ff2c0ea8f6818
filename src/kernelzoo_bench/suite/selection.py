"""Which cases a command is asked for."""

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

from ..schema.errors import UserError
from ..schema.records import CaseId, Param
from .building import layout
from .building.install import Installer
from .project import Project

if TYPE_CHECKING:
    from .discovery import Suite

_DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class CaseRequest:
    """The options that choose cases, as the user gave them."""

    patterns: Sequence[str]
    params: Sequence[str]
    """Each is NAME=V1,V2."""
    dtype: str | None
    folder: Path | None
    project: Project | None


@dataclass(frozen=True)
class Selection:
    folder: Path
    cases: list[CaseId]
    timeout_seconds: dict[str, float]
    """By suite."""
    own_sizes: bool


def matcher(texts: Sequence[str]) -> Callable[[str], bool]:
    """Return a test for the names that `-b` selects."""
    try:
        patterns = [re.compile(text) for text in texts]
    except re.error as error:
        raise UserError(f"-b {error.pattern!r} is not a regular expression: {error}") from None
    return lambda name: not patterns or any(pattern.search(name) for pattern in patterns)


def select(request: CaseRequest) -> Selection:
    wanted = matcher(request.patterns)
    given = _given(request)
    folder, suites = _load(request)
    cases = [
        case
        for suite in suites.values()
        for case in _cases(suite, suite.params, given)
        if wanted(str(case))
    ]
    if not cases:
        raise UserError(f"no case matches; the suites in {folder} are: {', '.join(suites)}")
    _check_known(given, cases)
    timeouts = {name: suite.timeout for name, suite in suites.items()}
    return Selection(folder, cases, timeouts, own_sizes=bool(given.keys() - {"dtype"}))


def select_one_suite(request: CaseRequest, text: str) -> tuple[Path, "Suite", list[CaseId]]:
    """Read a class's name, with or without its module and its parameters in brackets."""
    given = _given(request)
    folder, suites = _load(request)
    name, bracket, values = (part.strip() for part in text.partition("("))
    found = [name] if name in suites else [full for full in suites if full.endswith(f".{name}")]
    if len(found) != 1:
        known = ", ".join(found or suites)
        raise UserError(f"CASE is {text!r}; expected one of these from {folder}: {known}")
    suite = suites[found[0]]
    if bracket:
        try:
            listed = [[str(value)] for value in ast.literal_eval(f"[{values.removesuffix(')')}]")]
            given = dict(zip(suite.param_names, listed, strict=True)) | given
        except (SyntaxError, ValueError, TypeError):
            example = suite.case_id([axis[0] for axis in suite.params])
            raise UserError(f"CASE is {text!r}; expected values as in {example}") from None
    cases = _cases(suite, [axis[-1:] for axis in suite.headline or suite.params], given)
    _check_known(given, cases)
    return folder, suite, cases


def _load(request: CaseRequest) -> tuple[Path, dict[str, "Suite"]]:
    project = request.project
    folder = request.folder or _default_folder(project)
    if project and (place := _working_tree(project)) and str(place) not in sys.path:
        # Here and in every process that measures, so that the package need not be installed.
        sys.path.insert(0, str(place))
        paths = [str(place), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    from .discovery import load_suites  # Imports torch, which `--help` should not wait for.

    try:
        return folder, load_suites(folder)
    except Exception as error:
        detail = error if isinstance(error, FileNotFoundError) else traceback.format_exc(-1)
        raise UserError(f"could not load the benchmarks: {detail}") from None


def _working_tree(project: Project) -> Path | None:
    """Return the folder from which `import` finds the package as it is now."""
    tree = project.repository.path
    package = layout.package_in(tree, project.package_dirs)
    as_it_lies = not (package and package.parent.name == layout.HUB_FOLDER)
    if not (tree / ".git").exists() or (as_it_lies and not project.why_build(None)):
        return package and package.parent
    installer = Installer(project, lambda text: print(text, file=sys.stderr, flush=True))
    return installer.install(None, project.env_dir.resolve() / "working-tree").root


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
            raise UserError(f"no selected case has a parameter {name!r}; they have {known}")


def _default_folder(project: Project | None) -> Path:
    if project and project.benchmark_dir.is_dir():
        return project.benchmark_dir
    checkout = Path(__file__).parents[3] / "benchmarks"
    if (checkout.parent / "asv.conf.json").exists():
        return checkout
    packaged = importlib.util.find_spec("kernelzoo_benchmarks")
    if packaged is None or packaged.origin is None:
        raise UserError("found no benchmarks; name their folder with --benchmarks")
    return Path(packaged.origin).parent


def _given(request: CaseRequest) -> dict[str, list[str]]:
    given: dict[str, list[str]] = {}
    for assignment in [
        *request.params,
        *([f"dtype={request.dtype}"] if request.dtype else []),
    ]:
        name, _, values = assignment.partition("=")
        texts = [text.strip() for text in values.split(",")]
        if not (name and all(texts)):
            raise UserError(f"-p {assignment!r} is not of the form NAME=V1,V2")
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
            raise UserError(str(error)) from None
    if isinstance(like, str):
        return text
    try:
        if isinstance(like, bool):
            return bool(["false", "true"].index(text.lower()))
        value = type(like)(text)
    except ValueError:
        raise UserError(f"{name} is {text!r}; expected a value like {like!r}") from None
    if isinstance(value, int) and value < 0 <= like:
        raise UserError(f"{name} is {value}; expected 0 or more")
    return value
