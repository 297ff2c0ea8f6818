"""Which of a case's peers run."""

import os
from collections.abc import Collection

from ..schema.errors import UserError

VARIABLE = "KERNELZOO_PEERS"
_CHOICES = ("usual", "all", "none")


def choice() -> str:
    given = os.environ.get(VARIABLE, "").strip().lower() or "usual"
    if given not in _CHOICES:
        raise UserError(f"{VARIABLE} is {given!r}; expected one of {', '.join(_CHOICES)}")
    return given


def left_out(peers: Collection[str], tuning: Collection[str] = ()) -> dict[str, str]:
    """Return the reason for each peer that is not to run."""
    match choice():
        case "none":
            return dict.fromkeys(peers, f"{VARIABLE} is none")
        case "usual":
            reason = f"it tunes for minutes, and so runs on request: set {VARIABLE}=all"
            return {name: reason for name in peers if name in tuning}
    return {}
