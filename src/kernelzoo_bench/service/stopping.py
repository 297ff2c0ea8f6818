"""Stop on SIGTERM or SIGINT, even where the interrupt itself gets lost.

Python raises it wherever the program happens to be. A finaliser drops it, and a library's clean-up
can replace it with an error of its own, which a service would log and survive.
"""

import signal


class Stopping:
    def __init__(self) -> None:
        self._asked = False
        signal.signal(signal.SIGTERM, self._interrupt)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # It may be ignored.
            signal.signal(signal.SIGINT, self._interrupt)

    def check(self) -> None:
        """Raise the interrupt again, if there has been one."""
        if self._asked:
            raise KeyboardInterrupt

    def _interrupt(self, *arguments: object) -> None:
        self._asked = True
        self.check()
