"""Replace a file in one step, so that no reader and no crash finds half of it."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacement_for(path: Path) -> Iterator[Path]:
    """Yield a file to write. It takes the place of `path` unless the block raises."""
    unfinished = path.with_name(f".{uuid.uuid4().hex}.tmp")  # Nodes share process ids.
    unfinished.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield unfinished
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
