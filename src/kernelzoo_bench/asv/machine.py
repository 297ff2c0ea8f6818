"""Name the machine after what is measured on, so that history follows the card, not the host."""

import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from asv import util
from asv.machine import Machine, MachineCollection

from ..measure.host import measured_device
from ..schema.records import is_cpu
from .patching import wrap_classmethod

_OVERRIDE = "KERNELZOO_MACHINE"


def machine_name(given: str | None = None, results_dir: Path | None = None) -> str:
    """A machine that stock asv has stored results for in `results_dir` keeps its name."""
    name = given or os.environ.get(_OVERRIDE)
    if not name and results_dir and (inherited := _inherited_name(results_dir)):
        return inherited
    if not name:
        device = re.sub(r"\((R|TM)\)", "", measured_device()).replace("CPU:", "cpu")
        return "-".join(re.findall(r"[A-Za-z0-9.]+", device))
    if not (re.fullmatch(r"\w[\w.+-]*", name) or (results_dir and _stored(results_dir / name))):
        raise util.UserError(
            f"The machine name {name!r} names a folder; use letters, digits and . _ + - only."
        )
    return name


def _stored(folder: Path) -> dict[str, Any]:
    try:
        return {k: v for k, v in util.load_json(folder / "machine.json").items() if k != "version"}
    except (OSError, util.UserError, AttributeError):
        return {}


def _inherited_name(results_dir: Path) -> str | None:
    try:
        name = str(MachineCollection.load(Machine.get_unique_machine_name())["machine"])
    except (util.UserError, KeyError):
        return None
    stored = _stored(results_dir / name)
    return name if stored and stored.get("device") in (None, measured_device()) else None


class _Machine(Machine):  # type: ignore[misc]
    """Every field here becomes part of each graph's key, so facts about the host stay out."""

    def __init__(self, name: str) -> None:
        self.machine = name
        self.device = measured_device()
        self.arch = platform.machine()

    def save(self, results_dir: str) -> None:
        folder = Path(results_dir, self.machine)
        stored = _stored(folder)
        known = stored.get("device", self.device)
        if known != self.device:
            raise util.UserError(
                f"{folder} holds results of {known}, and this is {self.device}. "
                f"Choose another name with -m or {_OVERRIDE}, or give none."
            )
        for name, value in stored.items():  # What stock asv recorded stays in the graphs' keys.
            setattr(self, name, getattr(self, name, value))
        super().save(results_dir)
        if is_cpu(self.device) and not stored:
            (folder / ".gitignore").write_text("*\n")


def _load(stock: Callable[..., Any], **options: Any) -> Any:
    if not options.get("interactive"):  # `asv machine`, which edits asv's own file.
        return stock(**options)
    return _Machine(options.get("machine_name") or machine_name())


def install() -> None:
    wrap_classmethod(Machine, "load", _load)
