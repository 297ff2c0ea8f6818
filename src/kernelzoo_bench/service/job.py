"""What one job of a back-fill does, wherever it runs."""

import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..asv.project import load_project
from .idle import Busy, Manners
from .measurer import Measured, Measurer, NotMeasured


@dataclass(frozen=True)
class Job:
    """It stores into the project's own results. Each commit has its own files there."""

    config_file: Path
    env_dir: Path
    """Its own, since an environment holds one commit. A second job there waits for the first."""
    commit: str
    patterns: Sequence[str]
    manners: Manners
    gpu: str | None = None
    """For CUDA_VISIBLE_DEVICES, unless a scheduler sets that."""
    driver: int | None = None
    """The process to end with, if that is on this machine."""

    def __call__(self) -> Measured | str:
        """Return why, if nothing came of it."""
        if self.gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = self.gpu
        if self.driver:
            threading.Thread(target=_end_with, args=(self.driver,), daemon=True).start()
        measurer = Measurer(load_project(self.config_file), self.env_dir, self.manners, print)
        try:
            return measurer.complete(self.commit, self.patterns)
        except (NotMeasured, Busy) as error:
            return f"{error} (see {measurer.log_file(self.commit)})"


def _end_with(process: int) -> None:
    """Or the next back-fill would put a second job on this GPU. The driver is not our parent."""
    try:
        while Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z":
            time.sleep(0.2)
    finally:
        os._exit(1)
