"""Which of a case's peers run."""

import os
from collections.abc import Collection

from ..schema.errors import UserError

VARIABLE = "KERNELZOO_PEERS"
_CHOICES = ("usual", "all", "none")
_NONE_ASKED = f"{VARIABLE} is none"
_TUNES = f"it tunes for minutes, and so runs on request: set {VARIABLE}=all"


def choice() -> str:
    given = os.environ.get(VARIABLE, "").strip().lower() or "usual"
    if given not in _CHOICES:
        raise UserError(f"{VARIABLE} is {given!r}; expected one of {', '.join(_CHOICES)}")
    return given


def left_out(peers: Collection[str], tuning: Collection[str] = ()) -> dict[str, str]:
    """Return the reason for each peer that is not to run."""
    match choice():
        case "none":
            return dict.fromkeys(peers, _NONE_ASKED)
        case "usual":
            return {name: _TUNES for name in peers if name in tuning}
    return {}


def would_now_run(reason: str) -> bool:
    """Whether a peer that an earlier run left out for `reason` is asked for now."""
    return reason in {"none": (), "usual": (_NONE_ASKED,), "all": (_NONE_ASKED, _TUNES)}[choice()]
