"""Copies of a repository's files, as a commit or the working tree has them.

`git archive` would drop what is marked `export-ignore`, and knows nothing of submodules.
"""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .git import GitError, Repository

_SUBMODULE = "160000"


@dataclass(frozen=True)
class Copied:
    """A repository or one of its submodules, and where its files went."""

    repository: Repository
    commit: str | None
    folder: Path


def copy_commit(
    repository: Repository, commit: str, folder: Path, paths: Sequence[str] = ()
) -> list[Copied]:
    """With `paths`, only what lies in or leads to them."""
    folder.mkdir(parents=True, exist_ok=True)
    listed = repository.git("ls-tree", "-r", "-z", "--full-tree", commit).split("\0")
    entries = [
        (*about.split(), name) for about, _, name in (e.partition("\t") for e in listed if e)
    ]
    entries = [entry for entry in entries if not paths or _touches(entry[3], paths)]
    files = "".join(f"{name}\0" for mode, _, _, name in entries if mode != _SUBMODULE)
    with tempfile.TemporaryDirectory() as scratch:
        at = {
            "GIT_DIR": repository.git("rev-parse", "--absolute-git-dir"),
            "GIT_WORK_TREE": str(folder.resolve()),
            "GIT_INDEX_FILE": str(Path(scratch, "index")),
        }
        whole = ("-c", "core.sparseCheckout=false", "-c", "core.symlinks=true")
        for command, text in (
            (("read-tree", commit), ""),
            (("checkout-index", "-z", "--stdin"), files),
        ):
            Repository(folder).git(*whole, *command, text=text, timeout_seconds=None, **at)
    copied = [Copied(repository, commit, folder)]
    for mode, _, pinned, name in entries:
        if mode == _SUBMODULE:
            copied += copy_commit(
                _submodule(repository, commit, name, pinned), pinned, folder / name
            )
    return copied


def copy_working_tree(
    repository: Repository, folder: Path, without: Sequence[Path]
) -> list[Copied]:
    """Copy what git tracks or would add, with the changes that are not committed."""
    copied = [Copied(repository, repository.find("HEAD"), folder)]
    listed = repository.git("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in dict.fromkeys(filter(None, listed.split("\0"))):
        source, target = repository.path / name, folder / name
        if any(source.is_relative_to(own) for own in without):
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink() or source.is_file():
            shutil.copy2(source, target, follow_symlinks=False)
        elif (source / ".git").exists():
            copied += copy_working_tree(Repository(source), target, without)
        elif source.is_dir():
            raise GitError(
                f"The submodule {name} is empty. Run: git submodule update --init --recursive"
            )
    return copied


def attach_git(copies: Sequence[Copied]) -> None:
    """Make each copy a clone at its commit, for builds that ask git for a version."""
    for copy in copies:
        if copy.commit:
            with tempfile.TemporaryDirectory(dir=copy.folder.parent) as scratch:
                source = copy.repository.git("rev-parse", "--absolute-git-dir")
                copy.repository.git(
                    "clone", "--quiet", "--shared", "--no-checkout", "--", source, scratch
                )
                Path(scratch, ".git").rename(copy.folder / ".git")
            Repository(copy.folder).git("reset", "--quiet", copy.commit, "--")


def links_in(folder: Path) -> Iterator[Path]:
    yield from (path for path in (folder, *folder.rglob("*")) if path.is_symlink())


def _touches(name: str, paths: Sequence[str]) -> bool:
    return any(f"{name}/".startswith(f"{path}/") or path.startswith(f"{name}/") for path in paths)


def _submodule(repository: Repository, commit: str, path: str, pinned: str) -> Repository:
    """An old commit's submodule may have moved, or be gone from the working tree."""
    kept = Path(
        repository.git("rev-parse", "--path-format=absolute", "--git-common-dir"), "modules"
    )
    try:
        listed = repository.git(
            "config", "--blob", f"{commit}:.gitmodules", "--get-regexp", r"\.path$"
        )
    except GitError:
        listed = ""
    keys = (
        line.removesuffix(f" {path}") for line in listed.splitlines() if line.endswith(f" {path}")
    )
    places = [repository.path / path] * (repository.path / path / ".git").exists()
    places += [kept / key.removeprefix("submodule.").removesuffix(".path") for key in keys]
    for place in places:
        if place.is_dir() and Repository(place).find(pinned):
            return Repository(place)
    raise GitError(
        f"Commit {commit[:8]} needs the submodule {path} at {pinned[:8]}, which this clone lacks. "
        "Run: git submodule update --init --recursive && git submodule foreach git fetch"
    )
