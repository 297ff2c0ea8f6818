"""Keep the finished steps of a long job, so that a kill costs only the one under way."""

import pickle
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from .digests import digest

Value = TypeVar("Value")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    def has(self, *key: str) -> bool:
        return (self.folder / digest(*key)).exists()

    def keep(self, value: object, *key: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        unfinished = self.folder / "unfinished"
        unfinished.write_bytes(pickle.dumps(value))
        unfinished.replace(self.folder / digest(*key))

    def once(self, step: Callable[[], Value], *key: str) -> Value:
        value: Value
        with suppress(Exception):  # It is not there, or another release wrote it.
            value = pickle.loads((self.folder / digest(*key)).read_bytes())
            return value
        value = step()
        self.keep(value, *key)
        return value

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
