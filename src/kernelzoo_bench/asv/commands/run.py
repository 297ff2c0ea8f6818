"""`asv run`: which commits are measured, and what is stored."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import asv.commands.run
from asv import util
from asv.console import log
from asv.environment import get_environments, is_existing_only
from asv.repo import get_repo
from asv.results import iter_results_for_machine

from ...store.journal import Journal
from ...store.results import damaged_commits
from .. import storage
from ..machine import machine_name
from ..measuring.commit_run import CommitRunner
from ..patching import replaced, wrap_classmethod
from ..progress import Progress
from ..project import project_of_loaded
from . import branches

_NOT_RUN = 1


def install() -> None:
    wrap_classmethod(asv.commands.run.Run, "run", _run)


def _run(stock: Callable[..., Any], conf: Any, range_spec: Any = None, **options: Any) -> Any:
    if options.get("set_commit_hash"):
        raise util.UserError(
            "--set-commit-hash would store whatever is installed under that commit's name. "
            "Commit the code and use `asv run`, or measure it unstored with `kernelzoo bench`."
        )
    project_of_loaded(conf).check_device()
    machine = options["machine"] = machine_name(options.get("machine"), Path(conf.results_dir))
    environments = list(get_environments(conf, options.get("env_spec"), verbose=False))
    no_commit = is_existing_only(environments)
    unsaved = bool(no_commit or options.get("quick") or options.get("dry_run"))
    # asv itself would skip a whole benchmark that has any result, with the cases that it lacks.
    skipping = options.pop("skip_successful", False) or range_spec in (None, "NEW")
    progress, ran = Progress(), options.setdefault("_returns", {})
    runner = CommitRunner(
        conf,
        progress,
        only_missing=options.pop("only_missing", skipping),
        only_routine=not options.get("bench"),
        copying=options.pop("copying", True) and not options.get("append_samples"),
    )
    stock_count = log.set_nitems

    def count_benchmarks(count: int) -> None:
        """asv's percentage would stand still while the cases are measured."""
        if not any(benchmark.get("kernel_case") for benchmark in ran["benchmarks"].values()):
            stock_count(count)

    queue, base = None, None
    with storage.exclusive(conf), progress.listening():
        if not no_commit:
            conf.branches = branches.followed(conf)
            if range_spec is None:
                range_spec = _tips(conf)
                base = conf.branches[0] if len(range_spec) > 1 and not unsaved else None
            elif range_spec == "NEW":
                queue = Path(conf.env_dir, f"new-{machine}.txt")
                range_spec = _new_commits(conf, machine, {own.name for own in environments}, queue)
                if not range_spec:
                    log.info("No new commits: this machine has measured the tip of each branch.")
                    return 0
                if not unsaved:  # Once the tip is measured, it hides the commits before it.
                    queue.write_text("\n".join(range_spec))
        with (
            storage.discarding(conf, unsaved),
            replaced(asv.commands.run, "run_benchmarks", runner),
            replaced(log, "set_nitems", count_benchmarks),
        ):
            code = stock(conf, range_spec, **options)
        if queue and not unsaved and code != _NOT_RUN:
            queue.unlink()
        progress.summarise(base)
    return code


def _tips(conf: Any) -> list[str]:
    repo = get_repo(conf)
    repo.pull()
    names = list(conf.branches)
    if repo.dvcs == "git" and repo.is_local_repo(conf.repo):
        names.insert(0, "HEAD")
        status = [
            "status",
            "--porcelain",
            "--untracked-files=no",
            "--",
            *project_of_loaded(conf).source_paths,
        ]
        if repo._run_git(status).strip():
            log.warning("Uncommitted changes are not measured; `kernelzoo bench` does that.")
    return list(dict.fromkeys(map(repo.get_hash_from_name, names)))


def _new_commits(conf: Any, machine: str, environments: set[str], queue: Path) -> list[str]:
    """As asv's NEW, but another machine's results and a killed run's do not count as done.

    `queue` lists the commits that such a run had set out to measure.
    """
    started, finished = set(), Counter[str]()
    for result in iter_results_for_machine(conf.results_dir, machine):
        if result.env_name in environments:
            journal = Journal.beside(Path(conf.results_dir, result._filename))
            started.add(result.commit_hash)
            finished[result.commit_hash] += not journal.read().pending
    done = {commit for commit, count in finished.items() if count == len(environments)}
    repo = get_repo(conf)
    repo.pull()
    queued = queue.read_text().split() if queue.exists() else []
    new = {*repo.get_new_branch_commits(conf.branches, done), *(started - done), *queued}
    damaged = damaged_commits(Path(conf.results_dir, machine))
    every = repo.get_new_branch_commits(conf.branches, [])
    return [commit for commit in every if commit in new or commit[:8] in damaged]
