"""`asv compare` and `asv continuous`, with our verdict and an exit code that means something."""

import argparse
import itertools
import math
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asv.commands import make_argparser
from asv.commands.compare import Compare
from asv.commands.continuous import Continuous
from asv.commands.run import Run
from asv.console import log
from asv.environment import get_environments
from asv.repo import get_repo

from ...report.markup import plain
from ...schema.errors import UserError
from ...store.git import Repository
from ...store.results import NoResults, Result, Results, SeriesId, read_results
from .. import storage
from ..machine import machine_name
from ..patching import wrap_classmethod

_CANNOT_JUDGE = 2
_SOME_FAILED = 2
_TABLE_OPTIONS = ("factor", "split", "only_changed", "sort", "use_stats")


@dataclass(frozen=True)
class _Table:
    """asv's options for a comparison."""

    factor: float | None = None
    split: bool = False
    only_changed: bool = True
    sort: str = "default"
    use_stats: bool = True


def install() -> None:
    wrap_classmethod(Compare, "run", _compare, exit_code=_CANNOT_JUDGE)
    wrap_classmethod(Continuous, "run", _continuous, exit_code=_CANNOT_JUDGE)
    for command in (Compare, Continuous):
        wrap_classmethod(command, "run_from_conf_args", _as_typed, exit_code=_CANNOT_JUDGE)


def _as_typed(
    stock: Callable[..., Any], conf: Any, args: argparse.Namespace, **options: Any
) -> Any:
    """asv has read the command line before it loads us, and cannot tell a default from a choice."""
    parser, commands = make_argparser()
    if name := next((word for word in sys.argv[1:] if word in ("compare", "continuous")), None):
        commands.choices[name].set_defaults(factor=None, only_changed=True)
        commands.choices[name].conflict_handler = "resolve"
        machines = commands.choices[name].add_argument_group()
        machines.add_argument("--machine", "-m", action="append", default=[])
        typed = parser.parse_args()
        if len(named := list(dict.fromkeys(typed.machine))) > (2 if name == "compare" else 1):
            raise UserError(f"-m is given as {' and '.join(named)}, which is too many for {name}.")
        args.machine = tuple(named) if len(named) == 2 else args.machine
        args.factor, args.only_changed = typed.factor, typed.only_changed
    if args.factor is not None and not 1 <= args.factor < math.inf:
        raise UserError(f"--factor is {args.factor:g}; expected 1 or more, as 1.05 for 5%")
    return stock(conf, args, **options)


def _compare(
    stock: Callable[..., Any],
    conf: Any,
    hash_1: str,
    hash_2: str,
    machine: str | tuple[str, str] | None = None,
    env_spec: list[str] | None = None,
    **options: Any,
) -> int:
    """Two machines, or two environments that the commits do not share, are base's and head's."""
    folder = Path(conf.results_dir)
    names = machine if isinstance(machine, tuple) else (machine, machine)
    first, second = (machine_name(name, folder) for name in names)
    stored = {path.stem.partition("-")[2] for path in folder.glob("*/*-*.json")}
    environments = [
        name
        for spec in env_spec or ()
        for name in (
            [spec]
            if spec in stored
            else [own.name for own in get_environments(conf, [spec], verbose=False)] or [spec]
        )
    ]
    return _judge(conf, (hash_1, hash_2), (first, second), environments, _Table(**options))


def _continuous(
    stock: Callable[..., Any],
    conf: Any,
    branch: str | None = None,
    base: str | None = None,
    **options: Any,
) -> int:
    """Unlike asv's own, it goes on to the verdict when a case has failed."""
    table = _Table(**{name: options.pop(name) for name in _TABLE_OPTIONS if name in options})
    repo, ran = get_repo(conf), dict[str, Any]()
    repo.pull()
    head = branch or repo.get_branch_name(conf.branches[0])
    revisions = base or f"{head}^", head
    commits = [Repository(Path(repo._path)).commit(revision) for revision in reversed(revisions)]
    # It reads back what its run stored, so the scratch folder has to outlast that run.
    with storage.discarding(conf, bool(options.get("quick"))):
        if Run.run(conf, range_spec=commits, copying=False, _returns=ran, **options) not in (
            None,
            0,
            _SOME_FAILED,
        ):
            return _CANNOT_JUDGE
        log.flush()
        print()
        environments = [environment.name for environment in ran["environments"]]
        machine, wanted = ran["machine_params"]["machine"], _selected(ran["benchmarks"])
        return _judge(conf, revisions, (machine, machine), environments, table, wanted)


def _selected(benchmarks: Any) -> Callable[[SeriesId], bool]:
    chosen = {
        (name, params)
        for name, benchmark in benchmarks.items()
        for selection in [benchmarks.benchmark_selection.get(name)]
        for index, params in enumerate(itertools.product(*benchmark["params"]))
        if selection is None or index in selection
    }
    return lambda key: (key.benchmark, key.params) in chosen


def _judge(
    conf: Any,
    revisions: tuple[str, str],
    machines: tuple[str, str],
    environments: list[str],
    table: _Table,
    wanted: Callable[[SeriesId], bool] = lambda key: True,
) -> int:
    # These bring NumPy, which no other asv command should wait for.
    from ...regression.history.comparison import Options, compare_stored
    from ...report.comparison import listing, summary
    from ..project import project_of_loaded
    from ..sources import source_of

    project = project_of_loaded(conf)
    source = source_of(project)
    try:
        results = read_results(source.results_dir, machines=machines)
    except NoResults:
        results = Results()
    sides = [
        _results_of(own, results, project.repository, source.results_dir, machine)
        for own, machine in zip(revisions, machines, strict=True)
    ]
    pairs = _paired(environments, *sides)
    options = Options(table.factor, table.use_stats, wanted)
    comparison = compare_stored(source, results, pairs, options)
    names = {
        side[0].commit: revision
        for side, revision in zip(sides, revisions, strict=True)
        if not side[0].commit.startswith(revision)
    }
    log.flush()
    print(summary(comparison, names))
    if table.split or not table.only_changed:
        print(f"\n{listing(comparison, table.sort, table.split)}")
    elif comparison.rows:
        print("--no-only-changed lists every benchmark.")
    return comparison.exit_code


def _results_of(
    revision: str, results: Results, repository: Repository, folder: Path, machine: str
) -> list[Result]:
    commit = repository.find(revision)  # Or the hash of a measured commit that this clone lacks.
    start = commit or revision
    filled = {result for series in results.series.values() for result in series}
    own = [
        r
        for r in results.results
        if r.machine == machine and r.commit.startswith(start) and (r in filled or r.journal.cases)
    ]
    if len({result.commit for result in own}) > 1:
        raise UserError(f"{revision!r} is the start of several measured commits.")
    if own:
        return own
    stored = {
        path.parent.name for path in folder.glob("*/*-*.json") if path.name.startswith(start[:8])
    }
    others = [f"-m {shlex.quote(name)}" for name in sorted(stored - {machine})]
    if commit is None and not stored:
        raise UserError(f"{revision!r} is not a commit of this repository.")
    lines = [
        f"{revision} has no results on {machine}. "
        f"Measure it with: asv run {shlex.quote(revision + '^!')}",
        *(f"Skipped {text}" for text in results.skipped if start[:8] in text),
        *[f"Or compare another machine's results: {' or '.join(others)}"] * bool(others),
    ]
    raise UserError(plain("\n".join(lines)))


def _paired(
    wanted: list[str], before: list[Result], after: list[Result]
) -> list[tuple[Result, Result]]:
    """Return the results of both sides in each environment that they share."""
    first, second = ({result.environment: result for result in side} for side in (before, after))
    shared = sorted(name for name in first.keys() & second.keys() if not wanted or name in wanted)
    two_machines = before[0].machine != after[0].machine
    asked = len(wanted) == 2 and (two_machines or not shared or before[0].commit == after[0].commit)
    if asked and wanted[0] in first and wanted[1] in second:
        return [(first[wanted[0]], second[wanted[1]])]
    if two_machines and not wanted and len(first) == len(second) == 1:
        return [(before[0], after[0])]
    if not shared:
        commits = [side[0].commit[:8] for side in (before, after)]
        raise UserError(
            f"{commits[0]} was measured in {', '.join(first)} and {commits[1]} in "
            f"{', '.join(second)}, so a difference could be the environment's. "
            f"Measure both in this one with: asv continuous {commits[0]} {commits[1]}\n"
            f"Or compare the environments with: -E {next(iter(first))} -E {next(iter(second))}"
        )
    return [(first[name], second[name]) for name in shared]
