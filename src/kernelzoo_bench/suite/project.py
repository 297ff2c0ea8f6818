"""A tracked project: its repository, its folders and its settings."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import json5

from ..measure.host import require_gpu
from ..schema.errors import UserError
from ..store.git import GitError, Repository
from ..store.lock import run_lock
from ..store.packages import uses_triton
from .policy import Acceptance, Policy
from .waivers import Waivers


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

    @property
    def check_settings(self) -> Any:
        return self.settings.get("check", {})

    @property
    def package(self) -> str:
        return Path(self.package_dirs[0]).name

    @property
    def uses_triton(self) -> bool:
        return any(uses_triton(self.repository.path / folder) for folder in self.package_dirs)

    @property
    def import_path(self) -> Path | None:
        """The folder from which `import` finds the working tree's package."""
        folders = (self.repository.path / folder for folder in self.package_dirs)
        return next((f.parent for f in folders if (f / "__init__.py").is_file()), None)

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
            return Waivers.from_settings(self.settings, self.repository, cache(self.accepted_at))
        except ValueError as error:
            raise UserError(f"{self.config_file}: {error}") from None

    def check_device(self) -> None:
        """Call this before measuring."""
        if self.settings.get("require_gpu"):
            require_gpu()

    def exclusive(self) -> AbstractContextManager[None]:
        """Wait for any other run or check here, which would share the GPU."""
        return run_lock(self.env_dir, lambda text: print(text, file=sys.stderr, flush=True))
