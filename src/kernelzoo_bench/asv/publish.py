"""`asv publish`: built aside and swapped in, with a front page."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from asv import util
from asv.commands.publish import Publish
from asv.repo import get_repo
from asv.results import iter_results

from ..history.journal import Journal
from ..site.front_page import CLASSIC_PAGE, MeasuredCommit, render
from . import branches, storage
from .patching import replaced, wrap_classmethod


def install() -> None:
    wrap_classmethod(Publish, "run", _publish)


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
