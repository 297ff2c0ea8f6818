"""The regressions that a project's config has waved through."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ..store.git import Repository
from .policy import Acceptance

AcceptedAt = Callable[[str], Sequence[Acceptance]]


@dataclass(frozen=True)
class Waivers:
    thresholds: Mapping[str, float] = field(default_factory=dict)
    """asv's `regressions_thresholds`."""
    first_commits: Mapping[str, Container[str] | None] = field(default_factory=dict)
    """asv's `regressions_first_commits`: the commits up to each one, or None for all."""
    accepted_at: AcceptedAt = lambda commit: ()
    """What a commit's own config accepts."""
    accepted_now: Sequence[Acceptance] = ()
    """What the working tree's config accepts, perhaps only since the regression was measured."""

    @classmethod
    def from_settings(
        cls,
        settings: Mapping[str, Any],
        repository: Repository,
        accepted_at: AcceptedAt,
        accepted_now: Sequence[Acceptance] = (),
    ) -> Self:
        """Raises `ValueError`."""
        thresholds, first_commits = (
            dict(settings.get(f"regressions_{name}", {}))
            for name in ("thresholds", "first_commits")
        )
        for pattern in (*thresholds, *first_commits):
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
        for pattern, threshold in thresholds.items():
            try:
                thresholds[pattern] = float(threshold)
            except (TypeError, ValueError):
                raise ValueError(
                    f'Non-float threshold in "regressions_thresholds": {threshold!r}'
                ) from None
        for pattern, revision in first_commits.items():
            commit = revision and repository.find(str(revision))
            if revision and not commit:
                raise ValueError(
                    f'"regressions_first_commits" names {revision!r}, which is not a commit'
                )
            first_commits[pattern] = repository.ancestors(commit) if commit else None
        return cls(thresholds, first_commits, accepted_at, accepted_now)

    def ignoring(self, name: str, branch: str, commit: str, ratio: float | None) -> str | None:
        """Return the setting that ignores a step of the benchmark `name` at `commit`, if any."""
        name = f"{name}@{branch}" if branch else name
        for pattern, earlier in self.first_commits.items():
            if (earlier is None or commit in earlier) and re.match(pattern, name):
                return 'ignored by "regressions_first_commits"'
        for pattern, threshold in self.thresholds.items():
            if ratio and abs(ratio - 1) < threshold and re.match(pattern, name):
                return 'below its "regressions_thresholds" entry'
        return None

    def accepting(
        self, case: str, metric: str, ratio: float | None, good: str, bad: str
    ) -> str | None:
        """An acceptance that `good` has already was for an earlier change, as in a check."""
        for entry in (*self.accepted_at(bad), *self.accepted_now):
            if entry.covers(case, metric, ratio) and entry not in self.accepted_at(good):
                return entry.reason
        return None
