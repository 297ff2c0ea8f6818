"""Builds, kept by the content of their sources.

A build copies most of a package's Python files unchanged. Those are left out of the key and laid
over a kept build, so a commit that changes only them compiles nothing.
"""

import json
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from ...store.digests import digest
from ...store.packages import file_digest

_BUILD_FILES = re.compile(
    r"setup\.py|pyproject\.toml|CMakeLists\.txt|.*\.cmake|meson\.build|Makefile"
)


@dataclass(frozen=True)
class Sources:
    tree: Path
    package: Path | None
    inert: Sequence[str]
    """Patterns of the paths that no build depends on."""
    inputs: Sequence[str]
    """Patterns of those that it does depend on, whatever else is true of them."""

    @cached_property
    def _files(self) -> list[Path]:
        every = (p for p in sorted(self.tree.rglob("*")) if p.is_file() or p.is_symlink())
        return [
            path
            for path in every
            if self._is_input(path) or self._within(path) or not self._matches(path, self.inert)
        ]

    @cached_property
    def python(self) -> dict[str, Path]:
        """The package's files that are taken to be only copied, by their paths once installed."""
        scripts = "".join(
            p.read_text(errors="replace")
            for p in self._files
            if _BUILD_FILES.fullmatch(p.name) and p.is_file()
        )
        return {
            str(path.relative_to(self.package.parent)): path
            for path in self._files
            if self.package and self._within(path) and path.suffix == ".py" and path.is_file()
            # A build that names a file may run it, to generate code.
            if path.name not in scripts and not self._is_input(path)
        }

    def key(self, *setting: str) -> str:
        copied = set(self.python.values())
        parts = [*setting, *sorted({str(Path(name).parent) for name in self.python})]
        for path in self._files:
            if path not in copied:
                content = file_digest(path) if path.is_file() else str(path.readlink())
                parts.append(f"{path.relative_to(self.tree)} {content}")
        return digest(*parts)[:16]

    def _within(self, path: Path) -> bool:
        return self.package is not None and path.is_relative_to(self.package)

    def _is_input(self, path: Path) -> bool:
        return self._matches(path, self.inputs)

    def _matches(self, path: Path, patterns: Sequence[str]) -> bool:
        name = str(path.relative_to(self.tree))
        return any(fnmatch(name, own) or name.startswith(f"{own}/") for own in patterns)


@dataclass(frozen=True)
class BuildCache:
    folder: Path
    size: int

    def install(
        self, sources: Sources, key: str, root: Path, build: Callable[[Path], None]
    ) -> bool:
        """Fill `root`, and return whether `build` had to be called for that."""
        entry = self.folder / key
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            copied = _reusable(entry, sources)
            if fresh := copied is None:
                shutil.rmtree(entry, ignore_errors=True)
                (entry / "root").mkdir(parents=True)
                try:
                    _fill(entry, sources, build)
                except BaseException:
                    shutil.rmtree(entry)
                    raise
            shutil.copytree(entry / "root", root, dirs_exist_ok=True)
            entry.touch()
        if copied is not None:
            _lay_over(root, sources, copied)
        self._prune()
        return fresh

    def _prune(self) -> None:
        entries = sorted(
            (p for p in self.folder.iterdir() if p.is_dir()), key=lambda p: -p.stat().st_mtime
        )
        for entry in entries[self.size :]:
            try:
                with FileLock(entry.with_suffix(".lock"), blocking=False):
                    shutil.rmtree(entry, ignore_errors=True)
                    entry.with_suffix(".log").unlink(missing_ok=True)
            except Timeout:
                continue  # Another job is using it.


def _fill(entry: Path, sources: Sources, build: Callable[[Path], None]) -> None:
    before = {name: file_digest(path) for name, path in sources.python.items()}
    build(root := entry / "root")
    for caches in list(root.rglob("__pycache__")):
        shutil.rmtree(caches)

    def only_copied(name: str) -> bool:
        installed = root / name
        compiled = any(installed.parent.glob(f"{installed.stem}.*so"))  # As by Cython or mypyc.
        return installed.is_file() and file_digest(installed) == before[name] and not compiled

    copied = list(filter(only_copied, before))
    others = {name: own for name, own in before.items() if name not in copied}
    (entry / "files.json").write_text(json.dumps({"copied": copied, "others": others}))


def _reusable(entry: Path, sources: Sources) -> list[str] | None:
    """Return the Python files that the kept build only copied, or None if it will not do."""
    try:
        files = json.loads((entry / "files.json").read_text())
    except (OSError, ValueError):
        return None
    now, others = sources.python, files["others"]
    same = all(name in now and file_digest(now[name]) == own for name, own in others.items())
    # If it compiled or left out some files, it might do that to a new one.
    unknown = others and now.keys() - {*files["copied"], *others}
    return (
        [*files["copied"], *(now.keys() - {*files["copied"], *others})]
        if same and not unknown
        else None
    )


def _lay_over(root: Path, sources: Sources, copied: list[str]) -> None:
    for name in copied:
        (root / name).unlink(missing_ok=True)
        if name in sources.python:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(sources.python[name], root / name)
