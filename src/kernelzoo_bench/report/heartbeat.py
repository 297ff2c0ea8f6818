"""Say that work is still going on, whenever nothing else has been said for a while."""

import threading
import time
from collections.abc import Callable
from typing import Self

QUIET_SECONDS = 25.0


class Heartbeat:
    def __init__(self, say: Callable[[str], None], quiet_seconds: float | None = None) -> None:
        self._say, self._quiet_seconds = say, quiet_seconds or QUIET_SECONDS
        self._activity = "starting"
        self._since = self._heard = time.monotonic()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def heard(self) -> None:
        """Call this when something was printed."""
        self._heard = time.monotonic()

    def doing(self, activity: str, anew: bool = True) -> None:
        """Unless `anew`, it is more of the same work, and the seconds go on counting."""
        if threading.current_thread() is not self._thread:
            self._activity, self._since = activity, time.monotonic() if anew else self._since

    def _beat(self) -> None:
        while not self._done.wait(self._heard + self._quiet_seconds - time.monotonic()):
            if (now := time.monotonic()) >= self._heard + self._quiet_seconds:
                self.heard()
                self._say(f"Still at it after {now - self._since:.0f} s: {self._activity}")
