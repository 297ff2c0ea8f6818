"""One pass over the followed branches: fetch, measure, inquire, publish."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..asv.project import Project
from ..asv.publish import publish
from ..asv.sources import source_of
from ..history import markup
from ..history.changes import Change
from ..history.tracks import Track
from ..history.watch_log import WatchLog
from ..revisions import GitError
from ..site.source import load
from ..site.views import View
from . import commits
from .idle import Busy, Manners
from .inquirer import Inquirer
from .measurer import Measurer, NotMeasured
from .memo import Memo
from .suspects import open_suspects


@dataclass(frozen=True)
class Settings:
    patterns: Sequence[str]
    manners: Manners
    most_commits: int


class Watcher:
    def __init__(self, project: Project, settings: Settings, say: Callable[[str], None]) -> None:
        self._project, self._settings, self._say = project, settings, say
        self._machine = project.machine()
        self._log = WatchLog.of(project.results_dir, self._machine)
        self._measurer = Measurer(project, project.env_dir, settings.manners, say)
        self._memo = Memo(project.env_dir / "watch")
        self._inquirer = Inquirer(project, self._measurer, self._memo, say)
        self._published: object = None
        self._said: set[object] = set()
        self._regressed = self._unfinished = False

    def run_pass(self, refetch: bool) -> int:
        """Return an exit code. With `refetch`, a commit that comes meanwhile jumps the queue."""
        self._unfinished = False
        tips, tried = self._look(), set[str]()
        try:
            while True:
                waiting = commits.pending(self._project.repository, tips, self._log.read())
                waiting = [commit for commit in waiting if commit not in tried]
                # A tip goes before any inquiry, since it may already have the fix.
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
        if self._published == self._state(tips):
            return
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
            if not self._inquire(*cases[0]):
                hopeless.add(_ends(cases[0][1]))
        published = publish(source, self._project.html_dir, self._project.conf)
        self._published = None if hopeless else self._state(tips)
        self._tell([view for view in published.views if self._is_ours(view.track)], published.notes)

    def _inquire(self, track: Track, suspects: list[Change]) -> bool:
        try:
            inquiries = self._inquirer.inquire(track, suspects)
        except NotMeasured as error:
            self._trouble(f"Could not measure that again: {error}")
            return False
        for inquiry in inquiries:
            self._log.add_inquiry(inquiry)
            verdicts = [ruling.verdict for ruling in inquiry.rulings]
            counts = ", ".join(f"{verdicts.count(v)} {v}" for v in dict.fromkeys(verdicts))
            cases = list(dict.fromkeys(ruling.case for ruling in inquiry.rulings))
            figures = sorted({ruling.figure or "result" for ruling in inquiry.rulings})
            where = cases[0] if len(cases) == 1 else f"{len(cases)} cases"
            self._say(f"{counts}: {', '.join(figures)} of {where}")
        self._memo.clear()
        return True

    def _tell(self, views: list[View], notes: list[str]) -> None:
        standing = [
            (v, i) for v in views for i in v.incidents if i.stands and i.evidence != "newest"
        ]
        self._regressed = bool(standing)
        texts = [*notes]
        for view, incident in standing:
            commit = incident.commits[-1]
            where = f'{commit[:8]} "{view.track.branch.subjects[commit]}"'
            texts.append(f"At {where}: {markup.plain_finding(incident.finding)}")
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
    first = suspects[0]
    return first.first_after.environment, first.last_before.commit, first.first_after.commit
