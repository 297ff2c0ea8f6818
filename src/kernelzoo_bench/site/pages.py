"""Write a site's pages, data, feed and badges."""

import importlib.util
import shutil
import uuid
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..regression.history.alarms import Incident, worst_first
from ..regression.history.health import NO_RESULTS, STATES, Health
from ..regression.history.source import Loaded
from ..report import markup
from ..schema import units
from ..store.digests import digest
from . import names, payload
from .folder import MARK, SiteError
from .views import View

CLASSIC_PAGE = "asv.html"
_MOST_ENTRIES = 100
_BADGE_COLOURS = {"failing": "#c62828", "regressed": "#c62828", "suspected": "#a15c00"}
_GOOD, _NEUTRAL = "#1a7f37", "#656d76"


def write_pages(loaded: Loaded, views: list[View], folder: Path) -> None:
    templates = _templates()
    speaking = [v for v in views if v.track.branch is views[0].track.branch and not v.track.retired]
    lead = min(speaking, key=_authority, default=None)
    common = {"source": loaded.source, "views": views}

    def write(path: str, text: str) -> None:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(names.writable(text), encoding="utf-8")

    def render(path: str, template: str, **context: Any) -> None:
        root = "../" * path.count("/")
        write(path, templates.get_template(template).render(common | context, root=root))

    by_op = defaultdict(list)
    for view in views:
        data = payload.OpData(view, [other for other in views if view.is_kin(other)])
        write(f"data/{view.id}.js", payload.script(view.id, payload.commits(view)))
        for name, op in view.ops.items():
            by_op[name].append(view)
            key = f"{view.id}/{names.slug(name)}"
            write(f"data/{key}.js", payload.script(key, data.of(op)))
    for name, own in by_op.items():
        render(f"ops/{names.slug(name)}.html", "op.html", name=name, views=own)
    health = lead.health if lead else NO_RESULTS
    badges = _badges(health, views)
    for path, (label, text, colour) in badges.items():
        render(path, "badge.svg", label=label, text=text, colour=colour)
    render("changes.html", "changes.html")
    render("compare.html", "compare.html")
    render("badges.html", "badges.html", badges=badges)
    render("regressions.xml", "feed.xml", entries=_entries(views))
    render("index.html", "index.html", lead=lead, health=health, notes=loaded.notes)
    _copy_assets(folder)


def _authority(view: View) -> tuple[bool, int]:
    """A CPU's good news says nothing of the kernels."""
    return view.track.on_cpu and not view.health.alarming, [*STATES].index(view.health.state)


def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__name__.rpartition(".")[0]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals.update(mark=MARK, classic_page=CLASSIC_PAGE, counted=units.counted, urn=_urn)
    templates.filters.update(
        slug=names.slug,
        query=lambda values: urlencode(values, errors="replace"),
        label=markup.label,
        basis=markup.basis,
        worst_first=worst_first,
        percent=units.percent,
        seconds=units.seconds,
        size=units.size,
        day=lambda ms: datetime.fromtimestamp(ms / 1000, UTC).strftime("%Y-%m-%d"),
        moment=lambda ms: datetime.fromtimestamp(ms / 1000, UTC).isoformat(timespec="seconds"),
    )
    return templates


def _urn(*parts: str) -> str:
    return uuid.uuid5(uuid.NAMESPACE_URL, digest(*parts)).urn


def _entries(views: list[View]) -> list[tuple[float, View, list[Incident]]]:
    """One for each bad commit on a machine, so that a reader is told of it once."""
    entries: dict[tuple[str, ...], tuple[float, View, list[Incident]]] = {}
    for view in views:
        track = view.track
        for incident in view.incidents:
            told = incident.stands or incident.finding.outcome == "recovered"
            if told and incident.lead.evidence not in ("newest", "merged"):
                commit, results = incident.span.commits[-1], track.results.results
                first = min(track.branch.first_from(commit, results), len(results) - 1)
                new: Any = (results[first].date_ms, view, [])
                entry = entries.setdefault((track.machine, track.environment, commit), new)
                if entry[1] is view:
                    entry[2].append(incident)
    return sorted(entries.values(), key=lambda entry: -entry[0])[:_MOST_ENTRIES]


def _badges(overall: Health, views: list[View]) -> dict[str, tuple[str, str, str]]:
    def of(health: Health) -> tuple[str, str]:
        colour = _GOOD if health.state == "healthy" else _BADGE_COLOURS.get(health.state, _NEUTRAL)
        return health.word.lower(), colour

    badges = {"badges/health.svg": ("benchmarks", *of(overall))}
    for view in views:  # A machine's first track is its newest, on the first branch.
        machine = view.track.machine
        folder = f"badges/{names.slug(machine)}"
        if f"{folder}/health.svg" in badges:
            continue
        badges[f"{folder}/health.svg"] = (machine, *of(view.health))
        for family in view.families:
            if spread := family.summary.over_peer or family.summary.over_eager:
                rival = "fastest peer" if family.summary.over_peer else "eager"
                colour = _GOOD if spread.mean >= 1 else _BADGE_COLOURS["suspected"]
                text = f"{spread.mean:.2f}× {rival}"
                path = f"{folder}/speedup-{names.slug(family.name)}.svg"
                badges[path] = (f"{family.name} on {machine}", text, colour)
    return badges


def _copy_assets(folder: Path) -> None:
    plotly = importlib.util.find_spec("plotly")
    if not (plotly and plotly.origin):
        raise SiteError("plotly is not installed, and the charts need its script")
    (folder / "assets").mkdir()
    for file in Path(__file__).with_name("static").iterdir():
        (folder / "assets" / file.name).write_text(
            f"/* {MARK} */\n{file.read_text(encoding='utf-8')}", encoding="utf-8"
        )
    (folder / "vendor").mkdir()
    script = Path(plotly.origin).with_name("package_data") / "plotly.min.js"
    shutil.copyfile(script, folder / "vendor" / script.name)
    (folder / ".nojekyll").touch()  # Or GitHub Pages drops the files whose names start with _.
