"""Where a profile's files go."""

import hashlib
import itertools
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from ..schema.records import CaseId

# File systems allow 255 bytes, and a number and a suffix follow.
_LONGEST_STEM = 240
_KEPT_END = 60


def claim(folder: Path, case: CaseId, modes: Iterable[str]) -> Path:
    """Create an empty `.txt` file that names the case and the modes. A repeat gets a number."""
    words = [case.suite, *(f"{name}={value}" for name, value in case.params.items()), *modes]
    stem = ",".join(quote(word, safe="=") for word in words)
    if len(stem) > _LONGEST_STEM:
        digest = hashlib.sha256(stem.encode()).hexdigest()[:8]
        stem = f"{stem[: _LONGEST_STEM - _KEPT_END - 10]}~{digest}~{stem[-_KEPT_END:]}"
    for number in itertools.count(1):
        table = folder / f"{stem}{f',{number}' if number > 1 else ''}.txt"
        if not table.with_suffix(".json").exists():
            try:
                table.touch(exist_ok=False)
            except FileExistsError:
                continue
            break
    return table


def copy_for_tensorboard(chrome_trace: Path) -> Path:
    """TensorBoard reads the same format, from a folder for each run and under this name."""
    run = chrome_trace.parent / "tensorboard" / chrome_trace.stem
    run.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(chrome_trace, run / f"kernelzoo.{time.time_ns()}.pt.trace.json"))
