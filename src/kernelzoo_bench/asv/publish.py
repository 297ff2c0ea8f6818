"""`asv publish`: built aside and swapped in, with a front page, and with drops as regressions."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from asv import util
from asv.benchmarks import Benchmarks
from asv.commands.publish import Publish
from asv.plugins.regressions import Regressions
from asv.repo import get_repo
from asv.results import iter_results

from ..history.journal import Journal
from ..site.front_page import CLASSIC_PAGE, MeasuredCommit, render
from . import branches, storage
from .patching import replaced, wrap_classmethod


def install() -> None:
    wrap_classmethod(Publish, "run", _publish)
    wrap_classmethod(Regressions, "publish", _regressions)


def _publish(stock: Callable[..., Any], conf: Any, **options: Any) -> None:
    site = Path(conf.html_dir).resolve()
    new, old = site.with_name(f".{site.name}.new"), site.with_name(f".{site.name}.old")
    with storage.exclusive(conf, "publish"):
        if old.exists() and not site.exists():  # An earlier swap was killed half way.
            old.rename(site)
        _check_replaceable(site)
        conf.branches = branches.followed(conf)
        try:
            with replaced(conf, "html_dir", str(new)):
                stock(conf, **options)
            (new / "index.html").rename(new / CLASSIC_PAGE)
            page = render(conf.project, _measured_commits(conf, options.get("range_spec")))
            (new / "index.html").write_text(page, encoding="utf-8")
            shutil.rmtree(old, ignore_errors=True)
            if site.exists():
                site.rename(old)
            new.rename(site)
            shutil.rmtree(old, ignore_errors=True)
        finally:
            shutil.rmtree(new, ignore_errors=True)


def _check_replaceable(site: Path) -> None:
    if (
        site.exists()
        and not (site / "index.html").exists()
        and (site.is_file() or any(site.iterdir()))
    ):
        raise util.UserError(
            f"{site} is not a published site, and publishing would replace it. "
            "Name a new or empty folder."
        )


def _measured_commits(conf: Any, range_spec: str | None) -> list[MeasuredCommit]:
    """Return every result on a followed branch, newest first."""
    repo = get_repo(conf)
    followed = repo.get_new_branch_commits(conf.branches, [])
    wanted = set(followed if range_spec is None else repo.get_hashes_from_range(range_spec))
    results = [r for r in iter_results(conf.results_dir) if r.commit_hash in wanted]
    order = repo.get_revisions(wanted)
    results.sort(key=lambda result: -order[result.commit_hash])
    subjects = dict(
        line.partition(" ")[::2]
        for line in repo._run_git(["log", "--all", "--format=%H %s"]).split("\n")
    )
    return [
        MeasuredCommit(
            machine=result.params["machine"],
            environment=result.env_name,
            commit=result.commit_hash,
            subject=subjects.get(result.commit_hash, ""),
            journal=Journal.beside(Path(conf.results_dir, result._filename)),
        )
        for result in results
    ]


def _regressions(
    stock: Callable[..., Any], conf: Any, repo: Any, benchmarks: Benchmarks, *rest: Any
) -> None:
    stock_process = Regressions._process_regression

    def process(found: list[Any], *args: Any) -> None:
        """asv's detector only sees rises, so show it the reciprocal and translate its answer."""
        *context, (index, name, steps, threshold), graph = args
        if not benchmarks[name.partition("(")[0]].get("higher_is_better"):
            stock_process(found, *args)
            return
        inverted = [
            (left, right, 1 / value, 1 / value, error / value**2)
            for left, right, value, _, error in steps
            if value > 0
        ]
        drops: list[Any] = []
        stock_process(drops, *context, (index, name, inverted, threshold), graph)
        for *where, last, best, jumps in drops:
            found.append(
                [*where, 1 / last, 1 / best, [(a, b, 1 / v, 1 / w) for a, b, v, w in jumps]]
            )

    with replaced(Regressions, "_process_regression", staticmethod(process)):
        stock(conf, repo, benchmarks, *rest)
