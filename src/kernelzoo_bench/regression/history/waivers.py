"""The regressions that a project's config has waved through."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ...suite.policy import Acceptance
from .tracks import Branch


@dataclass(frozen=True)
class Waivers:
    thresholds: Mapping[str, float] = field(default_factory=dict)
    """asv's `regressions_thresholds`."""
    first_commits: Mapping[str, str | None] = field(default_factory=dict)
    """asv's `regressions_first_commits`, as whole hashes."""
    accepted_at: Callable[[str], Sequence[Acceptance]] = lambda commit: ()
    """What a commit's own config accepts."""

    def ignoring(self, name: str, branch: Branch, commit: str, ratio: float | None) -> str | None:
        """Return the setting that ignores a step of the benchmark `name` at `commit`, if any."""
        name = f"{name}@{branch.name}" if branch.name else name
        for pattern, first in self.first_commits.items():
            covered = first is None or branch.place[commit] <= branch.place.get(first, -1)
            if covered and re.match(pattern, name):
                return 'ignored by "regressions_first_commits"'
        for pattern, threshold in self.thresholds.items():
            if ratio and abs(ratio - 1) < threshold and re.match(pattern, name):
                return 'below its "regressions_thresholds" entry'
        return None

    def accepting(
        self, case: str, metric: str, ratio: float | None, good: str, bad: str
    ) -> str | None:
        """An acceptance that `good` has already was for an earlier change, as in a check."""
        for entry in self.accepted_at(bad):
            if entry.covers(case, metric, ratio) and entry not in self.accepted_at(good):
                return entry.reason
        return None
