"""What `kernelzoo`'s own commands need from an asv project's config."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from asv import util
from asv.config import _get_config_path
from asv.console import log
from asv.environment import get_environments

from ..schema.errors import UserError
from ..store.git import Repository
from ..suite.building import layout
from ..suite.building.commands import Recipe
from ..suite.project import Project
from . import environment  # noqa: F401  It registers the `layered` type with asv.
from .config import PLUGIN, load_for_command
from .machine import machine_name


@dataclass(frozen=True)
class AsvProject(Project):
    """A project, with what only asv can tell about it."""

    conf: Any
    """asv's own config."""

    @property
    def environment_names(self) -> set[str]:
        return {own.name for own in get_environments(self.conf, None, verbose=False)}

    def machine(self) -> str:
        """Name this one, as a run would."""
        try:
            return machine_name(None, self.results_dir)
        except util.UserError as error:
            raise UserError(str(error)) from None

    def check_plugin(self) -> None:
        if PLUGIN not in self.conf.plugins:
            raise UserError(f'{self.config_file} needs "plugins": ["{PLUGIN}"]')

    @property
    def branch_names(self) -> list[str]:
        """asv's null stands for the default branch."""
        usual = (
            "main"
            if self.repository.find("main") or self.repository.find("origin/main")
            else "master"
        )
        return [usual if name is None else str(name) for name in self.conf.branches or [None]]


@cache  # So that a command says the config's warnings once.
def _load(file: Path, _contents: bytes) -> Any:
    with redirect_stdout(sys.stderr):  # asv logs its warnings among the results.
        conf = load_for_command(file)
        log.flush()
    return conf


def load_project(path: Path | None) -> AsvProject:
    try:
        file = Path(path or _get_config_path()).resolve()
        conf = _load(file, file.read_bytes() if file.is_file() else b"")
    except util.UserError as error:
        hint = "" if path else " Run this beside an asv.conf.json, or name one with --config."
        raise UserError(f"{error}{'' if Path('asv.conf.json').exists() else hint}") from None
    return project_of(conf, file)


def project_of_loaded(conf: Any) -> AsvProject:
    """For a config that asv has loaded itself."""
    return project_of(conf, Path(getattr(conf, "file", "asv.conf.json")).resolve())


def project_of(conf: Any, file: Path) -> AsvProject:
    root = file.parent
    # asv mirrors a repository that is not a folder here.
    local = root / conf.repo if (root / conf.repo).is_dir() else root / conf.project
    return AsvProject(
        config_file=file,
        repository=Repository(local.resolve()),
        package_dirs=layout.candidates(
            conf.project, getattr(conf, "package_dir", None), conf.repo_subdir or ""
        ),
        benchmark_dir=root / conf.benchmark_dir,
        results_dir=root / conf.results_dir,
        env_dir=root / conf.env_dir,
        settings=vars(conf),
        html_dir=root / conf.html_dir,
        # Each job of a back-fill has an environment of its own, and they share their builds.
        builds_dir=root / getattr(conf, "shared_env_dir", conf.env_dir) / "builds",
        recipe=Recipe(
            _expand,
            _commands(conf.build_command),
            _commands(conf.install_command),
            conf.install_timeout,
            {
                "project": conf.project,
                "conf_dir": str(root),
                "env_name": "layered",
                "env_type": "layered",
            },
        ),
        conf=conf,
    )


def _commands(given: str | list[str] | None) -> list[str] | None:
    return [given] if isinstance(given, str) else given


def _expand(command: str, variables: Mapping[str, str]) -> Any:
    try:
        return util.interpolate_command(command, variables)
    except (util.UserError, ValueError, IndexError) as error:
        raise UserError(f"{command!r}: {str(error).partition(' Available:')[0]}") from None
