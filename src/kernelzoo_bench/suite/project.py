"""A tracked project: its repository, its folders and its settings."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import json5

from ..measure.host import require_gpu
from ..schema.errors import UserError
from ..store.checkout import links_in
from ..store.git import GitError, Repository
from ..store.lock import run_lock
from ..store.packages import uses_triton
from .building import layout
from .building.commands import Recipe
from .policy import Acceptance, Policy
from .waivers import Waivers

_INERT_FOLDERS = ("docs", "doc", "tests", "test", "examples", ".github")


@dataclass(frozen=True)
class Project:
    config_file: Path
    repository: Repository
    package_dirs: list[str]
    benchmark_dir: Path
    results_dir: Path
    env_dir: Path
    settings: Mapping[str, Any]
    """The whole config."""
    html_dir: Path
    builds_dir: Path
    recipe: Recipe

    @property
    def name(self) -> str:
        return str(self.settings["project"])

    @property
    def subdir(self) -> str:
        """The project's folder within the repository."""
        return self.settings.get("repo_subdir") or ""

    @property
    def check_settings(self) -> Any:
        return self.settings.get("check", {})

    @property
    def package(self) -> str:
        return Path(self.package_dirs[0]).name.removesuffix(".py")

    @property
    def uses_triton(self) -> bool:
        return any(uses_triton(self.repository.path / folder) for folder in self.package_dirs)

    def reader(self, commit: str | None) -> layout.Read:
        """Read the project's files as a commit has them, or with None as they are now."""
        if commit is None:
            return layout.reader(self.repository.path / self.subdir)
        listed = self.repository.git(
            "ls-tree", "--name-only", commit, "--", f"{self.subdir or '.'}/"
        )
        there = {Path(name).name for name in listed.splitlines()}

        @cache
        def read(name: str) -> str:
            path = Path(self.subdir, name)
            return self.repository.git("show", f"{commit}:{path}") if name in there else ""

        return read

    def why_build(self, commit: str | None) -> str:
        """Return why a commit has to be built, or nothing if copying its package will do."""
        if (chosen := self.settings.get("build")) is not None:
            return 'the config has "build": true' if chosen else ""
        if self.recipe.build or self.recipe.install:
            return "the config has its own commands"
        return layout.why_build(self.reader(commit))

    @property
    def inert_paths(self) -> list[str]:
        """Patterns of what no build depends on."""
        tree = self.repository.path
        ours = (self.config_file, self.benchmark_dir, self.results_dir, self.html_dir, self.env_dir)
        inside = (path.resolve() for path in ours if tree in path.resolve().parents)
        usual = (str(Path(self.subdir, name)) for name in _INERT_FOLDERS)
        return [*(str(path.relative_to(tree)) for path in inside), *usual, "*.md", "*.rst"]

    @cached_property
    def source_paths(self) -> list[str]:
        """What a commit must touch to change a result, as git's pathspecs."""
        tree = self.repository.path
        if self.why_build(None if (tree / ".git").exists() else self.repository.find("HEAD")):
            return [".", *(f":(exclude){pattern}" for pattern in self.inert_paths)]
        links = (link for place in self.package_dirs for link in links_in(tree / place))
        targets = (link.resolve() for link in links if tree in link.resolve().parents)
        return [*self.package_dirs, *(str(target.relative_to(tree)) for target in targets)]

    def accepted_at(self, commit: str) -> tuple[Acceptance, ...]:
        """Return the regressions that this commit's config accepts."""
        try:
            path = self.config_file.relative_to(self.repository.path)
            text = self.repository.git("show", "--end-of-options", f"{commit}:./{path}")
            return Policy.from_settings(json5.loads(text).get("check", {})).accept
        except (GitError, ValueError, AttributeError):
            return ()

    @property
    def policy(self) -> Policy:
        try:
            return Policy.from_settings(self.check_settings)
        except ValueError as error:
            raise UserError(f"{self.config_file}: {error}") from None

    @property
    def waivers(self) -> Waivers:
        try:
            return Waivers.from_settings(
                self.settings, self.repository, cache(self.accepted_at), self.policy.accept
            )
        except ValueError as error:
            raise UserError(f"{self.config_file}: {error}") from None

    def check_device(self) -> None:
        """Call this before measuring."""
        if self.settings.get("require_gpu"):
            require_gpu()

    def exclusive(self) -> AbstractContextManager[None]:
        """Wait for any other run or check here, which would share the GPU."""
        return run_lock(self.env_dir, lambda text: print(text, file=sys.stderr, flush=True))
