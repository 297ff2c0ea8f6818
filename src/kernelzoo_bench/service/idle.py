"""Wait until nobody else is using the card."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from ..measure.card import cards
from ..measure.host import visible_gpus
from ..schema.timing_warnings import other_users

_POLL_SECONDS = 1
# The driver goes on counting a process, and its load, for a moment after it has ended.
_LINGER_SECONDS = 3


class Busy(Exception):
    pass


def who_else() -> str | None:
    """Say who is on the card that would be measured on."""
    wanted = [uuid for _, uuid in visible_gpus()[:1]]
    own = [card for card in cards() if card.uuid in wanted] if wanted else []
    return other_users(own[0].state(own_processes=0)) if own else None


@dataclass(frozen=True)
class IdlePolicy:
    patience_seconds: float
    shares: bool = False
    """Measure beside whoever else is there."""

    def wait(self, say: Callable[[str], None]) -> bool:
        """Return whether someone was there, or raise `Busy` if they stay."""
        started, said = time.monotonic(), False
        while not self.shares and (who := who_else()):
            waited = time.monotonic() - started
            if waited >= max(self.patience_seconds, _LINGER_SECONDS):
                raise Busy(f"the GPU is still busy after {waited:.0f} s: {who}")
            if waited >= _LINGER_SECONDS and not said:
                say(f"Waiting for the GPU: {who}")
                said = True
            time.sleep(_POLL_SECONDS)
        return said
