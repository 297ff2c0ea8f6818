"""What `asv run` shows as it goes: a bar on a terminal, a line for each case, and a summary."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from asv.console import log
from tqdm import tqdm

from ..report import tables
from ..report.heartbeat import Heartbeat
from ..report.markup import plain
from ..schema.records import Measurement
from ..schema.units import counted

_BAR = "{desc} {n}/{total} |{bar:20}| {elapsed} so far, {remaining} left{postfix}"


class Progress(logging.Handler):
    """It listens to asv's log, to know how long that has been silent."""

    def __init__(self) -> None:
        super().__init__()
        self._heartbeat = Heartbeat(self._beat)
        self._bar: Any = None
        self._started = time.monotonic()
        self._statuses = Counter[str]()
        self._commits: list[str] = []
        self._said: set[str] = set()
        self._has_copied = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        logging.getLogger().addHandler(self)
        try:
            with self._heartbeat:
                yield
        finally:
            logging.getLogger().removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._heartbeat.heard()
        if self._bar is None:
            self._heartbeat.doing(str(record.msg).strip().partition("\n")[0])

    @contextmanager
    def stage(self, title: str, cases: int, steps: int = 0) -> Iterator[None]:
        """Count the steps, by default one for each case. Without a terminal there is no bar."""
        self.say(f"{title} {counted(cases, 'case')}")
        self._bar = tqdm(
            desc=title,
            total=steps or cases,
            file=sys.stdout,
            disable=None,
            leave=False,
            bar_format=_BAR,
            dynamic_ncols=True,
            smoothing=0,
        )
        try:
            yield
        finally:
            self._bar.close()
            self._bar = None

    def doing(self, activity: str, anew: bool = True) -> None:
        self._heartbeat.doing(activity, anew)
        self._bar.set_postfix_str(plain(activity))

    def step(self) -> None:
        self._bar.update()

    def say(self, text: str, write: Callable[[str], None] = log.info) -> None:
        with tqdm.external_write_mode():
            write(plain(text))
            log.flush()

    def once(self, text: str, write: Callable[[str], None] = log.info) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text, write)

    def measured(self, measurement: Measurement, commit: str | None, count: str = "") -> None:
        """A reason that many cases share is spelt out for the first."""
        self._statuses[measurement.status] += 1
        if commit and commit not in self._commits:
            self._commits.append(commit)
        text = tables.progress(measurement)
        if measurement.status in ("wrong", "failed") and text in self._said:
            text = f"{measurement.status}, as above"
        self._said.add(text)
        write = log.error if measurement.status in ("wrong", "failed") else log.info
        self.say(f"{count} {measurement.case} {text}".strip(), write)

    def copied(self, commit: str, origin: str, count: int) -> None:
        self._has_copied = True
        self.say(
            f"The same package as {origin}: copied its results for {counted(count, 'case')}. "
            f"`asv run {commit[:8]}^!` now measures them anew."
        )

    def summarise(self, base: str | None) -> None:
        """`base` is a branch that the measured commit can be compared with."""
        if self._statuses:
            self._say_tally()
        if base and (self._statuses or self._has_copied):
            self.say(f"To see what moved: asv compare {base} HEAD")

    def _say_tally(self) -> None:
        tally = ", ".join(f"{count} {status}" for status, count in self._statuses.most_common())
        seconds = time.monotonic() - self._started
        where = (
            self._commits[0][:8]
            if len(self._commits) == 1
            else counted(len(self._commits), "commit")
        )
        at = f" at {where}" if self._commits else ""
        self.say(
            f"Measured {counted(self._statuses.total(), 'case')}{at} in {seconds:.0f} s: {tally}."
        )

    def _beat(self, text: str) -> None:
        if self._bar is not None and not self._bar.disable:
            self._bar.refresh()
        else:
            self.say(text)
