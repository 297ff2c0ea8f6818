"""What `kernelzoo`'s own commands need from an asv project's config."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import json5
from asv import util
from asv.config import Config, _get_config_path
from asv.console import log
from asv.environment import get_environments

from ..history.policy import Acceptance, Policy
from ..measure.host import uses_triton
from ..revisions import GitError, Repository
from . import storage
from .config import PLUGIN
from .environment import package_dirs
from .machine import machine_name


class ProjectError(Exception):
    pass


@dataclass(frozen=True)
class Project:
    config_file: Path
    repository: Repository
    package_dirs: list[str]
    benchmark_dir: Path
    results_dir: Path
    env_dir: Path
    check_settings: Any
    """The config's "check", as it was written."""
    html_dir: Path
    conf: Any
    """asv's own."""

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

    @property
    def environment_names(self) -> set[str]:
        return {own.name for own in get_environments(self.conf, None, verbose=False)}

    def machine(self) -> str:
        """Name this one, as a run would."""
        try:
            return machine_name()
        except util.UserError as error:
            raise ProjectError(str(error)) from None

    def check_plugin(self) -> None:
        if PLUGIN not in self.conf.plugins:
            raise ProjectError(f'{self.config_file} needs "plugins": ["{PLUGIN}"]')

    @property
    def branch_names(self) -> list[str]:
        """asv's null stands for the default branch."""
        usual = (
            "main"
            if self.repository.find("main") or self.repository.find("origin/main")
            else "master"
        )
        return [usual if name is None else str(name) for name in self.conf.branches or [None]]

    def accepted_at(self, commit: str) -> tuple[Acceptance, ...]:
        """Return the regressions that this commit's config accepts."""
        try:
            path = self.config_file.relative_to(self.repository.path)
            text = self.repository.git("show", "--end-of-options", f"{commit}:./{path}")
            return Policy.from_settings(json5.loads(text).get("check", {})).accept
        except (GitError, ValueError, AttributeError):
            return ()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Wait for any other run or check here, which would share the GPU."""
        with storage.exclusive(self, say=lambda text: print(text, file=sys.stderr, flush=True)):
            yield


@cache  # So that a command says the config's warnings once.
def _load(file: Path, _contents: bytes) -> Any:
    with redirect_stdout(sys.stderr):  # asv logs its warnings among the results.
        conf = Config.load(str(file))
        log.flush()
    return conf


def load_project(path: Path | None) -> Project:
    try:
        file = Path(path or _get_config_path()).resolve()
        conf = _load(file, file.read_bytes() if file.is_file() else b"")
    except util.UserError as error:
        hint = "" if path else " Run this beside an asv.conf.json, or name one with --config."
        raise ProjectError(f"{error}{'' if Path('asv.conf.json').exists() else hint}") from None
    return project_of(conf, file)


def project_of(conf: Any, file: Path) -> Project:
    root = file.parent
    # asv mirrors a repository that is not a folder here.
    local = root / conf.repo if (root / conf.repo).is_dir() else root / conf.project
    return Project(
        config_file=file,
        repository=Repository(local.resolve()),
        package_dirs=package_dirs(conf),
        benchmark_dir=root / conf.benchmark_dir,
        results_dir=root / conf.results_dir,
        env_dir=root / conf.env_dir,
        check_settings=getattr(conf, "check", {}),
        html_dir=root / conf.html_dir,
        conf=conf,
    )
