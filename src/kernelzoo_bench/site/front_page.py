"""The front page: each machine's latest figures. It needs no server, network or script."""

from dataclasses import dataclass, replace
from statistics import geometric_mean, median

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..history import figures
from ..history.journal import Contents, Journal
from ..history.records import NOT_REQUESTED, Measurement
from ..history.tables import Table, describe, tables

CLASSIC_PAGE = "asv.html"
_RECENT_COMMITS = 10


@dataclass(frozen=True)
class MeasuredCommit:
    machine: str
    environment: str
    commit: str
    subject: str
    journal: Journal


@dataclass(frozen=True)
class _Section:
    latest: MeasuredCommit
    conditions: str
    doubts: list[str]
    tables: list[Table]
    history: Table


def render(project: str, commits: list[MeasuredCommit]) -> str:
    """Render the page from `commits`, newest first."""
    series: dict[tuple[str, str], list[MeasuredCommit]] = {}
    for commit in commits:
        series.setdefault((commit.machine, commit.environment), []).append(commit)
    gpus_first = sorted(series, key=lambda key: (key[0].startswith("cpu-"), key))
    templates = Environment(
        loader=PackageLoader(__name__.rpartition(".")[0]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return templates.get_template("index.html").render(
        project=project,
        classic_page=CLASSIC_PAGE,
        sections=[_section(series[key][:_RECENT_COMMITS]) for key in gpus_first],
    )


def _section(commits: list[MeasuredCommit]) -> _Section:
    journals = [commit.journal.read() for commit in commits]
    conditions, measurements = journals[0].conditions, list(journals[0].cases.values())
    latest = _latest_tables(commits, journals)
    suites = [table.title for table in latest]
    history = Table(
        title="Recent commits: speedup over the fastest peer (or eager), geometric mean",
        header=["commit", *[suite.rpartition(".")[2] for suite in suites]],
        rows=[
            [
                f"{commit.commit[:8]} {commit.subject}",
                *[_standing([m for m in j.cases.values() if m.case.suite == s]) for s in suites],
            ]
            for commit, j in zip(commits, journals, strict=True)
        ],
        notes=[],
    )
    return _Section(
        latest=commits[0],
        conditions=describe(conditions) if conditions else "",
        doubts=figures.doubts(conditions, measurements) if conditions else [],
        tables=latest,
        history=history,
    )


def _latest_tables(commits: list[MeasuredCommit], journals: list[Contents]) -> list[Table]:
    """Take each suite from the newest commit that has it, since a run may cover only some."""
    found: dict[str, Table] = {}
    for commit, journal in zip(commits, journals, strict=True):
        for table in tables([m for m in journal.cases.values() if m.reason != NOT_REQUESTED]):
            notes = []
            if commit is not commits[0]:
                notes = [f"Last measured at commit {commit.commit[:8]}."]
                if journal.conditions:
                    own = [m for m in journal.cases.values() if m.case.suite == table.title]
                    notes += figures.doubts(journal.conditions, own)
            found.setdefault(table.title, replace(table, notes=[*notes, *table.notes]))
    return list(found.values())


def _standing(measurements: list[Measurement]) -> str:
    if bad := sum(m.status in ("wrong", "failed") for m in measurements):
        return f"{bad} failed"
    timed = [m for m in measurements if m.status == "ok"]
    if not timed:
        return ""
    if all(map(figures.peers, timed)):
        return f"{geometric_mean(median(figures.speedup_vs_peer(m)) for m in timed):.2f}×"
    return f"{geometric_mean(median(figures.speedup(m)) for m in timed):.2f}× (eager)"
