"""`kernelzoo backfill`."""

import argparse
import re
import shutil
from typing import TYPE_CHECKING

from ..history.markup import plain
from ..history.units import counted
from ..revisions import GitError
from . import unattended
from .errors import UsageError
from .unattended import at_least, say

if TYPE_CHECKING:
    from ..asv.project import Project

SUMMARY = "Measure a range of commits on many GPUs, through Slurm or on this machine."


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("range", metavar="RANGE", help="A..B, or one commit with all of its past")
    parser.add_argument(
        "--changed", action="store_true", help="only commits that change the package"
    )
    parser.add_argument("--steps", metavar="N", type=at_least(1), help="only N, evenly spread")
    parser.add_argument("--list", action="store_true", help="name the commits and measure nothing")
    parser.add_argument(
        "--executor", choices=("slurm", "local"), help="default: slurm where sbatch is on the PATH"
    )
    parser.add_argument(
        "--slurm",
        metavar="OPTION=VALUE",
        type=_sbatch_option,
        action="append",
        default=[],
        help="for sbatch, as in --slurm partition=h100",
    )
    parser.add_argument(
        "-j",
        "--jobs",
        metavar="N",
        type=at_least(1),
        help="at once (default: every GPU; Slurm: 32)",
    )
    parser.add_argument(
        "--retries", metavar="N", type=at_least(0), default=2, help="of a failed job (default: 2)"
    )
    parser.add_argument(
        "--timeout", metavar="MINUTES", type=at_least(2), default=60, help="of a job (default: 60)"
    )
    unattended.add_arguments(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    with unattended.project_for(arguments, "backfill") as project:
        commits = _commits(arguments, project)
        if arguments.list:
            for commit in commits:
                print(commit[:8], plain(project.repository.subject(commit)))
            return 0
        with project.exclusive():
            return _measure(arguments, project, commits)


def _measure(arguments: argparse.Namespace, project: "Project", commits: list[str]) -> int:
    from ..service import clusters
    from ..service.backfill import run_jobs
    from ..service.job import Job
    from ..service.memo import Memo

    executor = arguments.executor or (
        "slurm" if shutil.which("sbatch") or arguments.slurm else "local"
    )
    if arguments.slurm and executor != "slurm":
        raise UsageError("--slurm has no meaning with --executor local")
    folder, manners = project.env_dir / "backfill", unattended.manners(arguments)
    # Which machine a job lands on is not known here, so only an unfinished back-fill is trusted.
    finished = Memo(folder / "finished")
    request = [executor, *arguments.bench, *map(str, arguments.slurm)]
    jobs = [
        Job(project.config_file, folder / commit[:12], commit, arguments.bench, manners)
        for commit in commits
        if not finished.has(commit, *request)
    ]
    sizes = folder / "jobs", arguments.jobs, arguments.timeout
    try:
        cluster: clusters.Cluster = (
            clusters.Slurm(*sizes, dict(arguments.slurm))
            if executor == "slurm"
            else clusters.Local(*sizes)
        )
        say(f"Measuring {counted(len(jobs), 'commit')}, {len(cluster.slots)} at once ({executor})")
        outcomes = run_jobs(
            jobs,
            cluster,
            arguments.retries,
            say,
            lambda job: finished.keep(True, job.commit, *request),
        )
    except clusters.ClusterError as error:
        raise UsageError(plain(str(error))) from None
    finished.clear()
    lost = [commit[:8] for commit, own in outcomes.items() if isinstance(own, str)]
    broken = [c[:8] for c, own in outcomes.items() if not isinstance(own, str) and not own.clean]
    print(f"Measured {len(commits) - len(lost)} of {len(commits)}. `asv publish` shows them.")
    for text, own in (("With cases that fail or are wrong", broken), ("Not measured", lost)):
        if own:
            print(f"{text}: {' '.join(own)}")
    return 2 if lost else 1 if broken else 0


def _commits(arguments: argparse.Namespace, project: "Project") -> list[str]:
    """Newest first."""
    try:
        line = project.repository.line(arguments.range, project.package_dirs * arguments.changed)
    except GitError:
        raise UsageError(
            f"RANGE is {arguments.range!r}; expected commits, as in v1.0..main"
        ) from None
    if not line:
        raise UsageError(f"RANGE {arguments.range!r} has no commit to measure")
    count = min(arguments.steps or len(line), len(line))
    return [line[-1 - round(n * (len(line) - 1) / max(1, count - 1))] for n in range(count)]


def _sbatch_option(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"(?:--)?(\w[\w-]*)=([^\n\r]*)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form OPTION=VALUE")
    return match[1].replace("_", "-"), match[2]
