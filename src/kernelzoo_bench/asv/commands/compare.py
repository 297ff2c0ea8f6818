"""`asv compare`: this machine's results of two commits, with an exit code that means something."""

import shlex
from collections.abc import Callable, Iterator
from typing import Any

from asv import util
from asv.commands.compare import Compare
from asv.console import log
from asv.environment import get_environments
from asv.machine import iter_machine_files
from asv.repo import NoSuchNameError, get_repo
from asv.results import iter_results_for_machine_and_hash

from ..machine import machine_name
from ..patching import wrap_classmethod
from .comparison_table import print_table

_CANNOT_JUDGE = 2


def install() -> None:
    wrap_classmethod(Compare, "run", _compare)
    Compare.print_table = staticmethod(print_table)


def _compare(
    stock: Callable[..., Any],
    conf: Any,
    hash_1: str,
    hash_2: str,
    machine: str | None = None,
    env_spec: list[str] | None = None,
    **options: Any,
) -> int:
    repo = get_repo(conf)
    try:
        name = machine_name(machine)
        sides = [_results(conf, repo, name, revision) for revision in (hash_1, hash_2)]
        before, after = _paired(conf, name, env_spec, *sides)
        commits = [side[0].commit_hash for side in (before, after)]
        print(f"Machine: {name} ({before[0].params.get('device', 'device not recorded')})")
        worsened, _ = print_table(
            conf,
            hash_1=commits[0],
            hash_2=commits[1],
            resultset_1=_rows(before),
            resultset_2=_rows(after),
            commit_names={commit: repo.get_name_from_hash(commit) for commit in commits},
            **options,
        )
    except util.UserError as error:
        log.error(str(error))
        return _CANNOT_JUDGE
    return int(worsened)


def _results(conf: Any, repo: Any, machine: str, revision: str) -> list[Any]:
    try:
        commit = repo.get_hash_from_name(revision)
    except (NoSuchNameError, util.ProcessError):
        commit = None  # It may still be the hash of a measured commit that this clone lacks.

    def on(name: str) -> list[Any]:
        found = iter_results_for_machine_and_hash(conf.results_dir, name, commit or revision)
        return [result for result in found if result.get_all_result_keys()]

    if results := on(machine):
        return results
    known = [util.load_json(path)["machine"] for path in iter_machine_files(conf.results_dir)]
    others = [f"-m {name}" for name in sorted(known) if on(name)]
    if commit is None and not others:
        raise util.UserError(f"{revision!r} is not a commit of this repository.")
    raise util.UserError(
        f"{revision} has no results on {machine}. "
        f"Measure it with: asv run {shlex.quote(revision + '^!')}"
        + (f"\nOr compare another machine's results: {' or '.join(others)}" if others else "")
    )


def _paired(
    conf: Any, machine: str, env_spec: list[str] | None, before: list[Any], after: list[Any]
) -> tuple[list[Any], list[Any]]:
    """Return the results of both sides in the environments that they share, in the same order."""
    first, second = ({result.env_name: result for result in side} for side in (before, after))
    shared = sorted(first.keys() & second.keys())
    if env_spec:
        asked = {*env_spec, *(env.name for env in get_environments(conf, env_spec, verbose=False))}
        shared = [name for name in shared if name in asked]
    if not shared:
        commits = [side[0].commit_hash[:8] for side in (before, after)]
        raise util.UserError(
            f"On {machine}, {commits[0]} was measured in {', '.join(first)} and {commits[1]} in "
            f"{', '.join(second)}, so a difference could be the environment's. "
            f"Measure both in this one with: asv continuous {commits[0]} {commits[1]}"
        )
    return [first[name] for name in shared], [second[name] for name in shared]


def _rows(results: list[Any]) -> Iterator[tuple[Any, ...]]:
    """Yield results in the form that `asv continuous` hands to `print_table`."""
    for result in results:
        for key in result.get_all_result_keys():
            params = result.get_result_params(key)
            yield (
                key,
                params,
                result.get_result_value(key, params),
                result.get_result_stats(key, params),
                result.get_result_samples(key, params),
                result.benchmark_version.get(key),
                result.params["machine"],
                result.env_name,
            )
