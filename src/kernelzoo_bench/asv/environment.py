"""The `layered` environment: a virtualenv that holds one commit's package and sees the host's.

torch is not reinstalled, so unless the project has to be built it takes a second. Only the
package comes from the commit: the harness and the benchmarks are always today's.
"""

import logging
import os
import shutil
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from asv import util
from asv.console import log
from asv.environment import Environment, EnvironmentUnavailable
from asv.runner import BENCHMARK_RUN_SCRIPT

from ..measure.host import installed_version
from ..report.markup import plain
from ..schema.errors import UserError
from ..store.packages import own_extensions, uses_triton
from ..suite.building import virtualenvs
from ..suite.building.install import Installer

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


class Layered(Environment):  # type: ignore[misc]
    tool_name = "layered"
    matches_python_fallback = False

    def __init__(
        self, conf: Any, python: str, requirements: dict[str, str], tagged_env_vars: dict[Any, str]
    ) -> None:
        if python != _PYTHON:
            raise EnvironmentUnavailable(
                f"A layered environment shares the packages of this Python, {_PYTHON}. "
                f"To measure on {python}, run asv from that one."
            )
        self._pins = {name.removeprefix("pip+"): pin for name, pin in requirements.items()}
        # Requirements name the result files and split the graphs. A pinned torch brings its Triton.
        layered_on = () if self._pins.get("torch") else ("torch", "triton")
        key = {name: installed_version(name) or "" for name in (*layered_on, *self._pins)}
        key |= {name: pin for name, pin in self._pins.items() if pin}
        self._python, self._requirements = python, key
        super().__init__(conf, python, key, tagged_env_vars)
        self._conf, self._commit_root = conf, Path(self._path, "commit")
        self.package_digest: str | None = None
        """A hash of what was installed, for the worker's imports to be checked against."""
        self.uses_triton = False
        self.package_variables: dict[str, str] = {}

    @cached_property
    def _installer(self) -> Installer:
        from .project import project_of_loaded  # It imports this module.

        pinned = [virtualenvs.site_packages(Path(self._path))]
        return Installer(project_of_loaded(self._conf), _say, pinned, self.build_env_vars)

    @property
    def package(self) -> str:
        return self._installer.project.package

    @property
    def installed_commit_hash(self) -> None:
        """With builds kept, installing is too cheap to trust what an earlier run left."""

    def check_presence(self) -> bool:
        present = Path(self._path, "asv-env-info.json").exists()
        if present and Path(self._path, "bin", "python").exists():
            virtualenvs.see_host_packages(Path(self._path), [self._commit_root])
            return True
        return False

    def _setup(self) -> None:
        log.info(f"Creating a virtualenv for {self.name}")
        virtualenvs.create(Path(self._path), [self._commit_root])
        wanted = [
            f"{name}=={pin}" if pin else name
            for name, pin in self._pins.items()
            if installed_version(name) is None or pin not in ("", installed_version(name))
        ]
        if wanted:
            log.info(f"Installing {', '.join(wanted)}")
            try:
                self.run(["-m", "pip", "install", *wanted], env=os.environ | self.build_env_vars)
            except util.ProcessError:
                raise util.UserError(
                    f"pip could not install {', '.join(wanted)}, which the matrix asks for."
                ) from None

    def install_project(self, conf: Any, repo: Any, commit_hash: str) -> None:
        # An earlier release put the package there, where it would come first.
        stale = virtualenvs.site_packages(Path(self._path)) / self.package
        if not any(stale.parent.glob(f"{self.package}-*.dist-info")):
            shutil.rmtree(stale, ignore_errors=True)
        try:
            installed = self._installer.install(commit_hash, self._commit_root)
        except UserError as error:
            raise util.UserError(str(error)) from None
        self.package_digest, self.uses_triton = installed.digest, uses_triton(installed.root)
        extensions = Path(self._path, "extensions")
        shutil.rmtree(extensions, ignore_errors=True)
        self.package_variables = own_extensions(installed.root, extensions)
        self.package_variables |= installed.provenance.variables
        self._set_commit_hash(commit_hash)

    def run(self, args: list[str], **options: Any) -> Any:
        if args[0] == BENCHMARK_RUN_SCRIPT:
            args = ["-P", "-m", "kernelzoo_bench.asv.measuring.tethered", str(os.getpid()), *args]
        options["env"] = {**options.get("env", os.environ), **self.package_variables}
        return self.run_executable("python", args, **options)


def _say(text: str) -> None:
    with log.set_level(logging.INFO):  # asv hides all but warnings while it installs.
        log.info(plain(text))
    log.flush()
