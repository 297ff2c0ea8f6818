"""The `layered` environment: a virtualenv that holds one commit's package and sees the host's.

Nothing is built and torch is not reinstalled, so it needs no network and takes a second. Only
the package comes from the commit: the harness and the benchmarks are always today's.
"""

import os
import shutil
import site
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from asv import util
from asv.console import log
from asv.environment import Environment, EnvironmentUnavailable
from asv.runner import BENCHMARK_RUN_SCRIPT

from ..measure.host import installed_version
from ..store.git import GitError, Repository, empty_package, markers
from ..store.packages import folder_digest, own_extensions, uses_triton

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
        folders = {"base": self._path, "platbase": self._path}
        self._site_packages = Path(sysconfig.get_path("purelib", "venv", folders))
        self.package: str = Path(package_dirs(conf)[0]).name
        self.package_digest: str | None = None
        """A hash of the package as git holds it, for the worker's import to be checked against."""
        self.uses_triton = False
        self.package_variables: dict[str, str] = {}

    @property
    def installed_commit_hash(self) -> None:
        """Installing is too cheap to be worth trusting what an earlier run left."""

    def check_presence(self) -> bool:
        present = Path(self._path, "asv-env-info.json").exists()
        if present and Path(self._path, "bin", "python").exists():
            self._see_host_packages()
            return True
        return False

    def _setup(self) -> None:
        log.info(f"Creating a virtualenv for {self.name}")
        virtualenv = [sys.executable, "-m", "virtualenv", "--no-seed", "--no-periodic-update"]
        util.check_call([*virtualenv, self._path])
        self._see_host_packages()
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

    def _see_host_packages(self) -> None:
        # Not sys.path[0], which is the script's folder or the working one.
        standard = Path(sysconfig.get_path("stdlib"))
        sites = [*site.getsitepackages(), site.getusersitepackages()]
        folders = [
            str(Path(entry).resolve())
            for entry in (*sys.path[not sys.flags.safe_path :], str(Path(__file__).parents[2]))
            if Path(entry).is_dir() and (entry in sites or not Path(entry).is_relative_to(standard))
        ]
        lines = [f"import site; site.addsitedir({f!a})\n" for f in dict.fromkeys(folders)]
        (self._site_packages / "host-packages.pth").write_text("".join(lines))

    def install_project(self, conf: Any, repo: Any, commit_hash: str) -> None:
        target = self._site_packages / self.package
        with tempfile.TemporaryDirectory(dir=self._path) as scratch:
            source = _extract(conf, repo, commit_hash, Path(scratch))
            self.package_digest = folder_digest(source)
            self.uses_triton = uses_triton(source)
            shutil.rmtree(target, ignore_errors=True)
            source.rename(target)
        extensions = Path(self._path, "extensions")
        shutil.rmtree(extensions, ignore_errors=True)
        self.package_variables = own_extensions(target, extensions)
        self._set_commit_hash(commit_hash)

    def run(self, args: list[str], **options: Any) -> Any:
        if args[0] == BENCHMARK_RUN_SCRIPT:
            args = ["-P", "-m", "kernelzoo_bench.asv.measuring.tethered", str(os.getpid()), *args]
        options["env"] = {**options.get("env", os.environ), **self.package_variables}
        return self.run_executable("python", args, **options)


def package_dirs(conf: Any) -> list[str]:
    name = conf.project.replace("-", "_")
    folders = [conf.package_dir] if hasattr(conf, "package_dir") else [f"src/{name}", name]
    return [str(Path(conf.repo_subdir or "", folder)) for folder in folders]


def _extract(conf: Any, repo: Any, commit_hash: str, scratch: Path) -> Path:
    folders = package_dirs(conf)
    try:
        found = Repository(Path(repo._path)).extract(folders, commit_hash, scratch)
    except GitError as error:
        raise util.UserError(str(error)) from None
    if found is None:
        log.warning(f"Commit {commit_hash[:8]} has no {markers(folders)}.")
    return found or empty_package(scratch)
