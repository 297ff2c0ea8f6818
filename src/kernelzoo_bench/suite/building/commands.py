"""Run a project's build and install commands, and collect what they install."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ...schema.errors import UserError
from ...workers.tether import die_with
from . import layout, virtualenvs

Expand = Callable[
    [str, Mapping[str, str]], tuple[list[str], dict[str, str], set[int] | None, str | None]
]
"""From one of asv's commands and its variables to its words, environment, exit codes and folder."""

_BUILD = "python -m pip wheel --wheel-dir {build_cache_dir} {build_dir}"
_INSTALL = "in-dir={env_dir} python -m pip install {wheel_file}"
_ALREADY_HERE = re.compile(r"(?i)\s*(torch|triton)(?![\w.-])")
_LAST_LINES = 20


class BuildError(UserError):
    """The commit does not build. `output` has the last lines that it printed."""

    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(f"{reason}\n{output}".strip())
        self.reason, self.output = reason, output


@dataclass(frozen=True)
class Recipe:
    """What asv's config says of building."""

    expand: Expand
    build: Sequence[str] | None = None
    install: Sequence[str] | None = None
    timeout_seconds: float = 600
    variables: Mapping[str, str] = field(default_factory=dict)
    """asv's, in lower case and without `ASV_`, that are the same for every commit."""


@dataclass(frozen=True)
class Build:
    recipe: Recipe
    source: Path
    commit: str
    scratch: Path
    log: Path
    layers: Sequence[Path]
    """Folders of pinned packages to build against."""
    environ: Mapping[str, str]

    def run(self, root: Path) -> None:
        """Move what was installed into `root`."""
        recipe, environment = self.recipe, self.scratch / "env"
        (self.scratch / "wheels").mkdir()
        virtualenvs.create(environment, self.layers)
        pip = environment / "bin/pip"
        pip.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m pip "$@"\n')
        pip.chmod(0o755)
        self.log.write_bytes(b"")
        if tools := self._build_requirements():
            self._call(["python", "-m", "pip", "install", "--", *tools], {}, {0}, self.scratch)
        for command in [_BUILD] if recipe.build is None else recipe.build:
            self._command(command, installing=False)
        packages = virtualenvs.site_packages(environment)
        there = set(packages.iterdir())
        for command in [_INSTALL] if recipe.install is None else recipe.install:
            self._command(command, installing=True)
        for path in set(packages.iterdir()) - there:
            if path.suffix == ".egg-link" or "editable" in path.name:
                raise UserError(
                    '"install_command" makes an editable install. Install a wheel instead.'
                )
            shutil.move(path, root)

    def _build_requirements(self) -> list[str]:
        """The build is not isolated, so that it is against the torch that will load it."""
        system = layout.toml(layout.reader(self.source), "pyproject.toml").get("build-system", {})
        wanted = system.get("requires", ["setuptools"] * (self.source / "setup.py").exists())
        return [own for own in wanted if not _ALREADY_HERE.match(own)]

    def _command(self, command: str, installing: bool) -> None:
        wheels = self.scratch / "wheels"
        variables = {**self.recipe.variables, "commit": self.commit, "build_dir": str(self.source)}
        variables |= {"env_dir": str(self.scratch / "env"), "build_cache_dir": str(wheels)}
        if len(found := list(wheels.glob("*.whl"))) == 1:
            variables["wheel_file"] = str(found[0])
        words, own, codes, folder = self.recipe.expand(command, variables)
        environ = {f"ASV_{name.upper()}": value for name, value in variables.items()}
        if installing or "wheel" in words[:4]:  # Its dependencies are the host's.
            environ |= {"PIP_NO_DEPS": "1", "PIP_IGNORE_INSTALLED": "1"}
        self._call(words, environ | own, codes, Path(folder or self.source))

    def _call(
        self, words: list[str], variables: Mapping[str, str], codes: set[int] | None, folder: Path
    ) -> None:
        path = [self.scratch / "env/bin", Path(sys.executable).parent, os.environ.get("PATH", "")]
        environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        # pip reads this one backwards: 0 turns isolation off.
        environ |= {"PIP_NO_BUILD_ISOLATION": "0", "PIP_USER": "false", "ASV": "true"}
        environ |= {"PATH": os.pathsep.join(map(str, path)), "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        text, limit = shlex.join(words), self.recipe.timeout_seconds
        with self.log.open("ab", buffering=0) as log:
            log.write(f"$ {text}\n".encode())
            try:
                process = subprocess.Popen(
                    words,
                    cwd=folder,
                    env={**environ, **self.environ, **variables},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=0,
                    preexec_fn=partial(die_with, os.getpid()),
                )
            except OSError as error:
                raise UserError(f"Could not run {text}: {error.strerror}") from None
            try:
                code = process.wait(limit)
            except subprocess.TimeoutExpired:
                raise UserError(
                    f'The build took over {limit:g} s. Raise "install_timeout".'
                ) from None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if codes is not None and code not in codes:
            raise self._failure(code)

    def _failure(self, code: int) -> BuildError:
        """pip's own remarks come last, so the compiler's first error is looked for too."""
        lines = [line.rstrip()[:300] for line in self.log.read_text(errors="replace").splitlines()]
        lines = list(filter(None, lines))
        errors = [line.strip() for line in lines if re.search(r"[:(]\d+\)?:( fatal)? error", line)]
        last = lines[-_LAST_LINES:]
        shown = [error for error in errors[:3] if error not in map(str.strip, last)] + last
        reason = f"the build failed ({errors[0] if errors else f'exit code {code}'})"
        return BuildError(reason, "\n".join([*shown, f"The whole log is {self.log}"]))
