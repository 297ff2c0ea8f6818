"""The two things that a check compares, each installed into a folder of its own."""

import compileall
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..schema.comparisons import Version
from .building import virtualenvs
from .building.install import Installed, Installer
from .project import Project


@dataclass(frozen=True)
class Side:
    version: Version
    package: str
    installed: Installed
    python: Path | None = None
    """That of its own environment, if it has one."""


def prepare_side(
    project: Project,
    revision: str | None,
    scratch: Path,
    say: Callable[[str], None],
    requirements: Sequence[str] | None = None,
) -> Side:
    """A `revision` of None stands for the working tree. `requirements` give it an environment."""
    repository, python, layers = project.repository, None, []
    commit = None if revision is None else repository.commit(revision)
    if requirements is not None:
        environment = virtualenvs.with_requirements(requirements, project.env_dir / "pinned", say)
        python, layers = environment / "bin/python", [virtualenvs.site_packages(environment)]
    root = Path(tempfile.mkdtemp(dir=scratch))
    installed = Installer(project, say, layers).install(commit, root)
    compileall.compile_dir(root, quiet=2)  # Once, and not in each process that starts with it.
    name = (revision or "working tree") + f" with {', '.join(requirements or ())}" * bool(
        requirements
    )
    version = Version(name, commit, repository.subject(commit) if commit else "")
    return Side(version, project.package, installed, python)


@dataclass(frozen=True)
class WorkerConfig:
    """What a check's worker needs to import one side and its cases."""

    side: Side
    benchmark_dir: Path
    any_size: bool
