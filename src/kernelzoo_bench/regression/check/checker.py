"""Checks between any two versions of one project, on one selection of its benchmarks."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ...schema import units
from ...schema.comparisons import Comparison, Version
from ...schema.metrics import DEVICE_TIME, metric_named
from ...schema.records import CaseId
from ...suite.policy import Policy
from ...suite.project import Project
from ...suite.sides import WorkerConfig, prepare_side
from ...suite.waivers import Waivers
from .. import causes
from .pool import CheckPool
from .result import CheckResult
from .sampling import check
from .suite_changes import notes_on_benchmarks


@dataclass(frozen=True)
class Checker:
    project: Project
    policy: Policy
    benchmark_dir: Path
    timeout_seconds: Mapping[str, float]
    any_size: bool
    say: Callable[[str], None]
    say_output: Callable[[str], None]
    requirements: tuple[Sequence[str], Sequence[str]] = ((), ())
    """What pip installs for base, and for head."""

    def __call__(self, base: str, head: str | None, cases: Sequence[CaseId]) -> CheckResult:
        """A `head` of None stands for the working tree."""
        project, pinned = self.project, any(self.requirements)
        with tempfile.TemporaryDirectory(prefix="kernelzoo-check-") as scratch:
            old, new = (
                WorkerConfig(
                    # Either both sides start their workers afresh or neither does.
                    prepare_side(
                        project, revision, Path(scratch), self.say, pins if pinned else None
                    ),
                    self.benchmark_dir.resolve(),
                    self.any_size,
                )
                for revision, pins in zip((base, head), self.requirements, strict=True)
            )
            self.say(f"Comparing {new.side.version} with {old.side.version}")
            base_commit = old.side.version.commit or base
            policy, notes = self._policy_after(base_commit)
            notes += notes_on_benchmarks(project.repository, old.benchmark_dir, base_commit)
            head_commit = new.side.version.commit or project.repository.commit("HEAD")
            if same := old.side.installed.digest == new.side.installed.digest:
                notes.append(f"Both sides have the same {project.package} package.")
            pool = CheckPool((old, new), self.timeout_seconds, self.say, self.say_output)
            checked = check(pool, cases, policy, self.say)
        upgrades = causes.upgrades(*pool.versions)
        if pinned:
            notes.append(f"From base to head: {upgrades or 'no library that is recorded differs'}.")
        elif project.settings.get("matrix"):
            notes.append(
                'The config\'s "matrix" is not used; --base-with and --head-with pin packages.'
            )
        return CheckResult(
            old.side.version,
            new.side.version,
            checked.conditions,
            policy,
            [self._waived(c, new.side.version) for c in checked.comparisons],
            checked.pairs,
            notes,
            with_itself=same and base_commit == head_commit and not pinned,
        )

    def _waived(self, comparison: Comparison, head: Version) -> Comparison:
        """Apply the settings that asv has for its own list of regressions."""
        suite, _, params = str(comparison.case).partition("(")
        judgements = []
        for judgement in comparison.judgements:
            method = metric_named(judgement.metric).benchmark or DEVICE_TIME.benchmark
            name = f"{suite}.{method}({params}".removesuffix("()")
            reason = judgement.fails and self._waivers.ignoring(
                name, head.name, head.commit or "", judgement.ratio
            )
            judgements.append(replace(judgement, accepted=reason) if reason else judgement)
        return replace(comparison, judgements=judgements)

    @cached_property
    def _waivers(self) -> Waivers:
        return self.project.waivers

    def _policy_after(self, base: str) -> tuple[Policy, list[str]]:
        """An acceptance that base has already was for an earlier change, and excuses no other."""
        spent = self.project.accepted_at(base)
        fresh = tuple(entry for entry in self.policy.accept if entry not in spent)
        stale = units.counted(len(self.policy.accept) - len(fresh), "acceptance")
        note = f"Ignored: {stale} that base's config has already, and that can be removed."
        return replace(self.policy, accept=fresh), [note] if fresh != self.policy.accept else []
