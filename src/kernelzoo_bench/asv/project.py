"""What `kernelzoo`'s own commands need from an asv project's config."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asv import util
from asv.config import Config, _get_config_path
from asv.console import log

from ..revisions import Repository
from . import storage
from .environment import package_dirs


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

    @property
    def package(self) -> str:
        return Path(self.package_dirs[0]).name

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Wait for any other run or check here, which would share the GPU."""
        with storage.exclusive(self, say=lambda text: print(text, file=sys.stderr, flush=True)):
            yield


def load_project(path: Path | None) -> Project:
    try:
        file = Path(path or _get_config_path()).resolve()
        with redirect_stdout(sys.stderr):  # asv logs its warnings among the results.
            conf = Config.load(str(file))
            log.flush()
    except util.UserError as error:
        hint = "" if path else " Run this beside an asv.conf.json, or name one with --config."
        raise ProjectError(f"{error}{'' if Path('asv.conf.json').exists() else hint}") from None
    root = file.parent
    return Project(
        config_file=file,
        repository=Repository((root / conf.repo).resolve()),
        package_dirs=package_dirs(conf),
        benchmark_dir=root / conf.benchmark_dir,
        results_dir=root / conf.results_dir,
        env_dir=root / conf.env_dir,
        check_settings=getattr(conf, "check", {}),
    )
