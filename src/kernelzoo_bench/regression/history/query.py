"""`kernelzoo history`: what a branch's stored results have to report, on each machine."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from ...schema.errors import UserError
from ...schema.timing_warnings import caveats
from ...schema.units import counted
from ...store.git import GitError
from ...store.results import NoResults, SeriesId
from . import alarms
from .alarms import Alarm, Incident
from .source import Loaded, Source, load
from .tracks import Track


@dataclass(frozen=True)
class TrackReport:
    track: Track
    alarms: list[Alarm]
    incidents: list[Incident]
    judged: int
    too_short: int
    removed: int
    """How many benchmarks have results, and are no longer in the suite as they were."""


@dataclass(frozen=True)
class HistoryReport:
    tracks: list[TrackReport]
    notes: list[str]

    @property
    def alarms(self) -> list[Alarm]:
        return [alarm for own in self.tracks for alarm in own.alarms]

    @property
    def exit_code(self) -> int:
        if any(alarm.stands for alarm in self.alarms):
            return 1
        return 0 if any(own.judged for own in self.tracks) else 2

    @property
    def summary(self) -> str:
        counts = Counter(alarm.effect.outcome for alarm in self.alarms).most_common()
        tally = ", ".join(f"{count} {outcome}" for outcome, count in counts) or "no steps"
        text = f"Judged {sum(own.judged for own in self.tracks)} series: {tally}."
        if short := sum(own.too_short for own in self.tracks):
            text += f" {short} more have too few points."
        return text


def query_history(
    source: Source,
    *,
    wanted: Callable[[str], bool],
    machine: str | None,
    branch: str | None,
    since: str | None,
    derived: bool,
) -> HistoryReport:
    loaded = load(replace(source, tips=_tip(source, branch)))
    if not (loaded.results.results or loaded.results.skipped):
        raise NoResults.at(source.results_dir)
    known = sorted({result.machine for result in loaded.results.results})
    if machine and machine not in known:
        raise UserError(f"-m is {machine!r}; expected one of {', '.join(known)}")
    is_later = _after(since, loaded) if since else lambda commit: True
    reports = [
        _report(replace(track, derived=derived), source, wanted, is_later)
        for track in loaded.tracks
        if machine in (None, track.machine)
    ]
    newest = (m for own in reports for m in own.track.newest.journal.cases.values())
    notes = [*caveats(newest), *loaded.notes]
    if removed := sum(report.removed for report in reports):
        notes.append(f"No longer measured: {counted(removed, 'benchmark')}, removed or changed.")
    return HistoryReport(reports, notes)


def _report(
    track: Track, source: Source, wanted: Callable[[str], bool], is_later: Callable[[str], bool]
) -> TrackReport:
    def chosen(key: SeriesId) -> bool:
        return wanted(key.name) or ("kernel_case" in track.trends[key].traits and wanted(key.case))

    found = [
        alarm
        for alarm in alarms.find_alarms(track, source.waivers, track.derived)
        if (chosen(alarm.series) if alarm.series else wanted(alarm.effect.case))
        and is_later(alarm.commits[-1])
    ]
    trends = [trend for key, trend in track.trends.items() if chosen(key)]
    trends = [trend for trend in trends if track.derived or not trend.derived]
    judged = sum(trend.long_enough and trend.has_direction for trend in trends)
    short = sum(not trend.long_enough for trend in trends)
    removed = {t.key.benchmark for t in trends if not track.results.is_current(t.key)}
    return TrackReport(track, found, alarms.incidents(found, track), judged, short, len(removed))


def _tip(source: Source, branch: str | None) -> dict[str, str]:
    repository = source.repository
    try:
        if not repository:
            raise GitError("there is no repository")
        tip = repository.commit(branch or "HEAD")
        return {branch or repository.git("rev-parse", "--abbrev-ref", "HEAD"): tip}
    except GitError as error:
        if branch:
            raise UserError(f"--branch: {error}") from None
        return {}


def _after(since: str, loaded: Loaded) -> Callable[[str], bool]:
    repository = loaded.source.repository
    if repository and any(track.branch.name for track in loaded.tracks):
        try:
            earlier = repository.ancestors(repository.commit(since))
        except GitError as error:
            raise UserError(f"--since: {error}") from None
        return lambda commit: commit not in earlier
    dates = {result.commit: result.date_ms for result in loaded.results.results}
    matching = [commit for commit in dates if commit.startswith(since)]
    if len(matching) != 1:
        raise UserError(f"--since is {since!r}; expected the hash of one measured commit")
    return lambda commit: dates.get(commit, 0) > dates[matching[0]]
