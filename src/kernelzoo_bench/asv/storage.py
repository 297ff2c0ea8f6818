"""Keep stored results whole: atomic writes, one writer at a time, and runs that leave no trace."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from asv import util
from asv.console import log
from asv.results import Results

from ..store.atomic import replacement_for
from ..store.lock import run_lock
from .patching import replaced

_SCRATCH_PREFIX = "kernelzoo-unsaved-"
_stock_write_json = util.write_json
_stock_load_data = Results.load_data


def install() -> None:
    util.write_json = _write_json
    Results.load_data = _load_data


def _write_json(path: str, *args: Any, **options: Any) -> None:
    # The folder is there by then. asv fails to make it if another job is first.
    with replacement_for(Path(path)) as unfinished:
        _stock_write_json(unfinished, *args, **options)


def _load_data(results: Any, results_dir: str) -> None:
    """Set a damaged file aside, where asv would refuse to measure that commit ever again."""
    path = Path(results_dir, results._filename)
    try:
        json.loads(path.read_bytes())
    except FileNotFoundError:
        return
    except ValueError:
        descriptor, kept = tempfile.mkstemp(".damaged", f"{path.name}.", path.parent)
        os.close(descriptor)
        path.replace(kept)
        log.warning(f"{path} is not valid JSON. It is kept as {Path(kept).name} and rebuilt.")
    _stock_load_data(results, results_dir)


def log_now(text: str) -> None:
    log.info(text)
    log.flush()


def exclusive(conf: Any) -> AbstractContextManager[None]:
    """Wait for other asv commands here. Two runs would swap the package under each other."""
    return run_lock(Path(conf.env_dir), log_now)


@contextmanager
def discarding(conf: Any, discard: bool) -> Iterator[None]:
    """If `discard`, send everything that is stored to a folder that is then removed."""
    if not discard or Path(conf.results_dir).name.startswith(_SCRATCH_PREFIX):
        yield
        return
    with (
        tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX) as scratch,
        replaced(conf, "results_dir", scratch),
    ):
        yield
