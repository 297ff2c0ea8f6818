"""One pass over the followed branches: fetch, measure, triage, publish."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..asv.commands.publish import publish
from ..asv.project import AsvProject
from ..asv.sources import source_of
from ..regression.history.source import load
from ..regression.history.steps import Change
from ..regression.history.tracks import Track
from ..regression.triage.suspects import ends, open_suspects
from ..regression.triage.triage import NotMeasured, Triage
from ..report import markup
from ..site.folder import SiteError
from ..site.views import View
from ..store.checkpoint import Checkpoint
from ..store.git import GitError
from ..store.watch_log import WatchLog
from . import commits
from .alerts import NAME as ALERTS
from .alerts import Alerts, Webhook
from .idle import Busy, IdlePolicy
from .measurer import Measurer
from .stopping import Stopping


@dataclass(frozen=True)
class Settings:
    patterns: Sequence[str]
    idle_policy: IdlePolicy
    most_commits: int
    webhook: Webhook | None = None


class Watcher:
    def __init__(self, project: AsvProject, settings: Settings, say: Callable[[str], None]) -> None:
        self._project, self._settings, self._say = project, settings, say
        self._machine = project.machine()
        self._log = WatchLog.of(project.results_dir, self._machine)
        self._measurer = Measurer(project, project.env_dir, settings.idle_policy, say)
        self._checkpoint = Checkpoint(project.env_dir / "watch")
        self._triage = Triage(project, self._measurer, self._checkpoint, say)
        webhook, file = settings.webhook, self._log.path.with_name(ALERTS)
        self._alerts = Alerts(webhook, file, say) if webhook else None
        self.address = ""
        """Where it serves the site, for links if the config names no other place."""
        self._published: object = None
        self._said: set[object] = set()
        self._regressed = self._unfinished = False

    def run_forever(self, interval_seconds: int) -> None:
        """It ends only by a `KeyboardInterrupt`."""
        stopping = Stopping()
        try:
            self.run_pass(refetch=True)  # What fails at once is a mistake in the set-up.
            while True:
                stopping.check()
                time.sleep(interval_seconds)
                try:
                    self.run_pass(refetch=True)
                except (GitError, SiteError, OSError) as error:
                    stopping.check()
                    self._say(f"{error}. Trying again in {interval_seconds} s")
        finally:
            stopping.check()

    def run_pass(self, refetch: bool) -> int:
        """Return an exit code. With `refetch`, a commit that comes meanwhile jumps the queue."""
        self._unfinished = False
        tips, tried = self._look(), set[str]()
        try:
            while True:
                waiting = commits.pending(self._project.repository, tips, self._log)
                waiting = [commit for commit in waiting if commit not in tried]
                # A tip goes before any triage, since it may already have the fix.
                if not (waiting and waiting[0] in tips.values()):
                    self._report(tips)
                if not waiting:
                    break
                tried.add(waiting[0])
                self._measure(waiting[0], len(waiting) - 1)
                tips = self._look() if refetch else tips
        except Busy as error:
            self._trouble(f"Stopping for now, since {error}")
        return 1 if self._regressed else 2 if self._unfinished else 0

    def _look(self) -> dict[str, str]:
        project = self._project
        try:
            commits.fetch(project)
        except GitError as error:
            self._trouble(f"Could not fetch, and going on with what is here: {error}")
        tips = commits.tips(project)
        commits.queue_new(
            project.repository, tips, self._log, self._settings.most_commits, self._say
        )
        folder, tip = project.benchmark_dir.resolve(), next(iter(tips.values()))
        if folder.is_relative_to(project.repository.path) and tip not in self._said:
            self._said.add(tip)
            if project.repository.git("diff", "--name-only", tip, "--", str(folder)):
                self._say(f"The benchmarks in {folder} differ from {tip[:8]}'s, and are what runs")
        return tips

    def _measure(self, commit: str, more: int) -> None:
        subject = self._project.repository.subject(commit)
        self._say(
            f'Measuring {commit[:8]} "{subject}"' + (f", with {more} to follow" if more else "")
        )
        try:
            measured = self._measurer.complete(commit, self._settings.patterns)
        except NotMeasured as error:
            self._log.add_failure(commit, str(error))
            attempts = len(self._log.read().failures[commit])
            when = "at the next pass" if attempts < commits.EAGER_ATTEMPTS else "in an hour"
            # An old commit that can never be measured must not fail every pass for good.
            say = self._trouble if attempts <= commits.EAGER_ATTEMPTS else self._say
            say(f"{commit[:8]} could not be measured: {error}")
            self._say(f"Trying it again {when}; see {self._measurer.log_file(commit)}")
        else:
            self._log.add_measured(commit)
            self._say(f"{commit[:8]} {measured.summary}")

    def _report(self, tips: Mapping[str, str]) -> None:
        if self._published != self._state(tips):
            self._investigate_and_publish(tips)
        if self._alerts:
            self._alerts.deliver()

    def _investigate_and_publish(self, tips: Mapping[str, str]) -> None:
        source = source_of(self._project, tips)
        hopeless: set[tuple[str, ...]] = set()
        while True:
            cases = [
                (track, group)
                for track in filter(self._is_ours, load(source).tracks)
                for group in open_suspects(track, source.waivers)
                if _ends(group) not in hopeless
            ]
            if not cases:
                break
            if not self._investigate(*cases[0]):
                hopeless.add(_ends(cases[0][1]))
        published = publish(source, self._project.html_dir, self._project.conf)
        self._published = None if hopeless else self._state(tips)
        views = [view for view in published.views if self._is_ours(view.track)]
        self._tell(views, published.notes)
        if self._alerts:
            here = self.address or f"{self._project.html_dir.resolve().as_uri()}/"
            self._alerts.note(views, source.site_url or here)

    def _investigate(self, track: Track, suspects: list[Change]) -> bool:
        try:
            triage_records = self._triage.investigate(track, suspects)
        except NotMeasured as error:
            self._trouble(f"Could not measure that again: {error}")
            return False
        for record in triage_records:
            self._log.add_triage(record)
            verdicts = [triaged.verdict for triaged in record.results]
            counts = ", ".join(f"{verdicts.count(v)} {v}" for v in dict.fromkeys(verdicts))
            cases = list(dict.fromkeys(triaged.case for triaged in record.results))
            metrics = sorted({triaged.metric or "result" for triaged in record.results})
            where = cases[0] if len(cases) == 1 else f"{len(cases)} cases"
            self._say(f"{counts}: {', '.join(metrics)} of {where}")
        self._checkpoint.clear()
        return True

    def _tell(self, views: list[View], notes: list[str]) -> None:
        unresolved = [
            (v, i) for v in views for i in v.incidents if i.stands and i.lead.evidence != "newest"
        ]
        self._regressed = bool(unresolved)
        texts = [*notes]
        for view, incident in unresolved:
            where = "\n    ".join(markup.span_lines(incident.span, view.track.branch))
            texts.append(f"{markup.plain_finding(incident.finding)}\n    {where}")
        for text in dict.fromkeys(texts):
            if text not in self._said:
                self._said.add(text)
                self._say(text)
        states = ", ".join(
            f"{view.track.branch.name}: {view.health.word.lower()}" for view in views
        )
        self._say(f"Published {self._project.html_dir / 'index.html'} ({states or 'no results'})")

    def _is_ours(self, track: Track) -> bool:
        here = (
            track.machine == self._machine and track.environment in self._project.environment_names
        )
        return here and bool(track.branch.name)

    def _state(self, tips: Mapping[str, str]) -> object:
        """What the site depends on. Results can also come from a back-fill, or another machine."""
        files = self._project.results_dir.glob("*/*.json*")
        return dict(tips), {path: path.stat().st_mtime_ns for path in files if path.exists()}

    def _trouble(self, text: str) -> None:
        self._unfinished = True
        self._say(text)


def _ends(suspects: list[Change]) -> tuple[str, ...]:
    return suspects[0].first_after.environment, *ends(suspects)
