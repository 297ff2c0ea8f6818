"""Set up `kernelzoo check` or `kernelzoo bisect`: select the cases, and take the project's lock."""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ...schema.records import CaseId
from ...suite.project import Project
from ...suite.selection import CaseRequest, select
from .checker import Checker
from .pool import preload_workers


@contextmanager
def checking(
    project: Project,
    request: CaseRequest,
    revisions: Sequence[str | None],
    say: Callable[[str], None],
    verbose: bool,
    requirements: tuple[Sequence[str], Sequence[str]] = ((), ()),
) -> Iterator[tuple[Checker, list[CaseId]]]:
    """A mistyped revision is refused first. None stands for the working tree."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the copies are removed.
    for revision in revisions:
        if revision is not None:
            project.repository.commit(revision)
    project.check_device()
    preload_workers(project.uses_triton)  # Their imports run beside this process's.
    chosen = select(replace(request, folder=request.folder or project.benchmark_dir))
    say_output = say if verbose else lambda output: None
    timeouts, any_size = chosen.timeout_seconds, chosen.own_sizes
    checker = Checker(
        project, project.policy, chosen.folder, timeouts, any_size, say, say_output, requirements
    )
    with project.exclusive():
        yield checker, chosen.cases
