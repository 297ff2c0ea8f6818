"""What `patch` did to a model, and what really runs."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.nn import Module

from .classes import PARTS, part_of, unpatch


@dataclass(frozen=True)
class Patch:
    """Modules go by their names in `named_modules`. The root's is empty."""

    model: Module = field(repr=False)
    replaced: dict[str, str]
    """The part of each patched module: "norm", "layer", "mlp", "experts", "rope", "loss" or
    "fp8"."""
    skipped: dict[str, str]
    """For each module that was asked for and left as it was: why."""

    @property
    def limited(self) -> dict[str, str]:
        """For each patched module that now runs with less fusion than it could: why."""
        parts = {name: (module, part_of(module)) for name, module in self.model.named_modules()}
        found = {name: PARTS[part].limit(module) for name, (module, part) in parts.items() if part}
        return {name: reason for name, reason in found.items() if reason}

    def undo(self) -> None:
        unpatch(self.model)

    def __str__(self) -> str:
        counts = ", ".join(f"{n} {part}" for part, n in Counter(self.replaced.values()).items())
        first = f"{type(self.model).__name__}: replaced {counts or 'nothing'}"
        return "\n".join(
            [first, *_lines("skipped", self.skipped), *_lines("limited", self.limited)]
        )


def warn_of(what: str, reasons: dict[str, str]) -> None:
    """Give the caller of a public function one warning, with the first module's reason."""
    if reasons:
        (name, reason), *others = reasons.items()
        more = f" and {len(others)} more" if others else ""
        warnings.warn(f"{what} {name or 'the root'}{more}: {reason}", stacklevel=3)


def _lines(verb: str, reasons: dict[str, str]) -> Iterator[str]:
    """Modules with one reason, whose names differ only in their numbers, share a line."""
    groups = defaultdict(list)
    for name, reason in reasons.items():
        groups[re.sub(r"\b\d+\b", "*", name), reason].append(name)
    for (shape, reason), names in groups.items():
        subject = f"{shape} ({len(names)})" if len(names) > 1 else names[0] or "the root"
        yield f"{verb} {subject}: {reason}"
