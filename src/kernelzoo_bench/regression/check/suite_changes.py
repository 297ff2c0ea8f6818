"""What a change did to the benchmarks. Both sides run today's, so a check would not show it."""

import ast
from contextlib import suppress
from pathlib import Path

from ...store.git import GitError, Repository

_MOST_NAMES = 5


def notes_on_benchmarks(repository: Repository, folder: Path, base: str) -> list[str]:
    if not folder.is_relative_to(repository.path):
        return []
    listed = repository.git(
        "diff",
        "--name-only",
        "--no-renames",
        "--relative",
        "-z",
        "--diff-filter=MD",
        base,
        "--",
        str(folder),
    )
    files = [name for name in listed.split("\0") if name.endswith(".py")]
    removed = []
    for name in files:
        path = repository.path / name
        module = ".".join(path.relative_to(folder).with_suffix("").parts)
        with suppress(GitError, SyntaxError, ValueError):
            old = _classes(repository.git("show", f"{base}:./{name}"))
            new = _classes(path.read_bytes()) if path.is_file() else []
            removed += [f"{module}.{own}" for own in old if own not in new]
    notes = [f"Removed since base, and so not checked: {_listed(removed)}."] * bool(removed)
    changed = (
        f"The benchmarks differ from base's in {_listed(files)}. Both sides ran today's cases."
    )
    return notes + [changed] * bool(files)


def _classes(source: str | bytes) -> list[str]:
    found = (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef))
    return [node.name for node in found if node.bases and not node.name.startswith("_")]


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    return ", ".join(names[:_MOST_NAMES]) + more
