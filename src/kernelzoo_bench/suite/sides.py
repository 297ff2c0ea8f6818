"""The two things that a check compares, each copied to a folder of its own."""

import compileall
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ..schema.comparisons import Version
from ..store.git import Repository, empty_package
from ..store.packages import folder_digest


@dataclass(frozen=True)
class Side:
    version: Version
    package: Path
    """Its parent holds nothing else, and goes first on `sys.path`."""
    digest: str


def copy_side(
    repository: Repository, folders: list[str], revision: str | None, scratch: Path
) -> Side:
    """A `revision` of None stands for the working tree."""
    root, unpacked = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
    if revision is None:
        version, source = Version("working tree"), repository.snapshot(folders, unpacked)
    else:
        commit = repository.commit(revision)
        version = Version(revision, commit, repository.subject(commit))
        source = repository.extract(folders, commit, unpacked) or empty_package(unpacked)
    package = source.rename(root / Path(folders[0]).name)
    compileall.compile_dir(package, quiet=2)  # Once, and not in each process that starts with it.
    return Side(version, package, folder_digest(package))


@dataclass(frozen=True)
class WorkerConfig:
    """What a check's worker needs to import one side and its cases."""

    side: Side
    benchmark_dir: Path
    any_size: bool
