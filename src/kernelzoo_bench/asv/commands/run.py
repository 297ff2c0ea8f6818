"""`asv run` and `asv continuous`: which commits are measured, and what is stored."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import asv.commands.run
from asv import util
from asv.commands.continuous import Continuous
from asv.console import log
from asv.environment import get_environments, is_existing_only
from asv.repo import get_repo
from asv.results import iter_results_for_machine

from ...store.journal import Journal
from .. import storage
from ..environment import package_dirs
from ..machine import machine_name
from ..measuring.commit_run import CommitRunner
from ..patching import replaced, wrap_classmethod
from . import branches


def install() -> None:
    wrap_classmethod(asv.commands.run.Run, "run", _run)
    wrap_classmethod(Continuous, "run", _continuous)


def _run(stock: Callable[..., Any], conf: Any, range_spec: Any = None, **options: Any) -> Any:
    if options.get("set_commit_hash"):
        raise util.UserError(
            "--set-commit-hash would store whatever is installed under that commit's name. "
            "Commit the code and use `asv run`, or measure it unstored with `kernelzoo bench`."
        )
    environments = list(get_environments(conf, options.get("env_spec"), verbose=False))
    no_commit = is_existing_only(environments)
    unsaved = bool(no_commit or options.get("quick") or options.get("dry_run"))
    # asv itself would skip a whole benchmark that has any result, with the cases that it lacks.
    skipping = options.pop("skip_successful", False) or range_spec in (None, "NEW")
    runner = CommitRunner(
        conf,
        only_missing=options.pop("only_missing", skipping),
        only_routine=not options.get("bench"),
    )
    with storage.exclusive(conf):
        if not no_commit:
            conf.branches = branches.followed(conf)
            if range_spec is None:
                range_spec = _tips(conf)
            elif range_spec == "NEW":
                names = {environment.name for environment in environments}
                range_spec = _new_commits(conf, machine_name(options.get("machine")), names)
                if not range_spec:
                    log.info("No new commits: this machine has measured the tip of each branch.")
                    return 0
        with (
            storage.discarding(conf, unsaved),
            replaced(asv.commands.run, "run_benchmarks", runner),
        ):
            return stock(conf, range_spec, **options)


def _continuous(stock: Callable[..., Any], conf: Any, **options: Any) -> Any:
    # It reads back what its run stored, so the scratch folder has to outlast that run.
    with storage.discarding(conf, bool(options.get("quick"))):
        return stock(conf, **options)


def _tips(conf: Any) -> list[str]:
    repo = get_repo(conf)
    repo.pull()
    names = list(conf.branches)
    if repo.dvcs == "git" and repo.is_local_repo(conf.repo):
        names.insert(0, "HEAD")
        status = ["status", "--porcelain", "--untracked-files=no", "--", *package_dirs(conf)]
        if repo._run_git(status).strip():
            log.warning("Uncommitted changes are not measured; `kernelzoo bench` does that.")
    return list(dict.fromkeys(map(repo.get_hash_from_name, names)))


def _new_commits(conf: Any, machine: str, environments: set[str]) -> list[str]:
    """As asv's NEW, but another machine's results and a killed run's do not count as done."""
    started, finished = set(), Counter[str]()
    for result in iter_results_for_machine(conf.results_dir, machine):
        if result.env_name in environments:
            journal = Journal.beside(Path(conf.results_dir, result._filename))
            started.add(result.commit_hash)
            finished[result.commit_hash] += not journal.read().pending
    done = {commit for commit, count in finished.items() if count == len(environments)}
    repo = get_repo(conf)
    repo.pull()
    new = {*repo.get_new_branch_commits(conf.branches, done), *(started - done)}
    return [commit for commit in repo.get_new_branch_commits(conf.branches, []) if commit in new]
