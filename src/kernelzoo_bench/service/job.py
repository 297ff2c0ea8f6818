"""What one job of a back-fill does, wherever it runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..asv.project import load_project
from ..regression.triage.triage import NotMeasured
from .idle import Busy, IdlePolicy
from .measurer import Measured, Measurer


@dataclass(frozen=True)
class BackfillJob:
    """It stores into the project's own results. Each commit has its own files there."""

    config_file: Path
    env_dir: Path
    """Its own, since an environment holds one commit. A second job there waits for the first."""
    commit: str
    patterns: Sequence[str]
    idle_policy: IdlePolicy

    def __call__(self) -> Measured | str:
        """Return why, if nothing came of it."""
        measurer = Measurer(load_project(self.config_file), self.env_dir, self.idle_policy, print)
        try:
            return measurer.complete(self.commit, self.patterns)
        except (NotMeasured, Busy) as error:
            return f"{error} (see {measurer.log_file(self.commit)})"
