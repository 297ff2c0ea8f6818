"""A commit whose package is identical to a measured one takes over that one's measurements."""

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ...measure import host, peer_choice
from ...schema import derive
from ...schema.records import (
    NOT_REQUESTED,
    REQUEST_VARIABLE,
    CaseId,
    Conditions,
    Measurement,
    is_cpu,
)
from ...store.journal import Journal
from ...store.packages import benchmarks_digest

# The environment's name has these, and it may pin others than this process has.
_IN_THE_NAME = ("python", "torch", "triton")


def copy_identical(
    journal: Journal,
    package_digest: str,
    benchmark_dir: Path,
    cases: Mapping[str, CaseId],
    waited: Collection[str],
) -> Iterator[tuple[str, Measurement]]:
    """Add to `journal` those of `cases` that this package has had measured at other commits.

    Yield each, with that commit. A case that `journal` has already is being measured again on
    purpose. Those in `waited` also need the samples of `time_call`.
    """
    own = journal.read().cases
    wanted = {n: case for n, case in cases.items() if n not in own or own[n].case != case}
    libraries = {n: v for n, v in host.library_versions().items() if n not in _IN_THE_NAME}
    code = package_digest, benchmarks_digest(benchmark_dir)
    written: Conditions | None = None
    for other in journal.kin(mentioning=package_digest) if wanted else ():
        contents = other.read()
        for name, case in list(wanted.items()):
            measurement, run = contents.cases.get(name), contents.measured_under.get(name)
            if not (measurement and run and measurement.case == case):
                continue
            same = (run.package_digest, run.benchmarks_digest) == code
            same &= libraries.items() <= run.versions.items()
            if same and _will_do(measurement, run, name in waited):
                origin = run.copied_from or other.commit
                if (run := replace(run, copied_from=origin)) != written:
                    journal.add_run(written := run)
                journal.add_case(measurement)
                if name in contents.traces:
                    journal.add_trace(contents.traces[name])
                del wanted[name]
                yield origin, measurement
        if not wanted:
            return


def _will_do(measurement: Measurement, run: Conditions, waited: bool) -> bool:
    """Whether it has all that this run asks for. What went wrong is worth another try."""
    if measurement.reason == NOT_REQUESTED:
        return os.environ.get(REQUEST_VARIABLE) != "1"
    if measurement.status != "ok":  # A GPU may also have been short of memory that day.
        return measurement.lacks_its_op or (measurement.status == "skipped" and is_cpu(run.device))
    return (
        derive.is_sound(measurement)
        and not measurement.disturbed
        and not (waited and not measurement.waited_seconds)
        and not any(map(peer_choice.would_now_run, measurement.absent_peers.values()))
    )
