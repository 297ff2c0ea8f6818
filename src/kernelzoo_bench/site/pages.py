"""Write a site's pages, data, feed and badges."""

import hashlib
import importlib.util
import re
import shutil
import uuid
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..regression.history.alarms import worst_first
from ..regression.history.health import NO_RESULTS, STATES, Health
from ..regression.history.source import Loaded
from ..report import markup
from ..schema import derive, units
from ..store.digests import digest
from . import addresses, feed, names, op_tables, overview, payload, search
from .folder import MARK, SiteError
from .views import View

CLASSIC_PAGE = "asv.html"
_STATIC = Path(__file__).with_name("static")
_BADGE_COLOURS = {"failing": "#c62828", "regressed": "#c62828", "suspected": "#a15c00"}
_GOOD, _NEUTRAL = "#1a7f37", "#656d76"
# HTML needs none of these, and they are a tenth of the pages. Users' text is escaped by then.
_OPTIONAL_ENDS = re.compile(r"</t[dhr]>")


def write_pages(loaded: Loaded, views: list[View], folder: Path) -> None:
    templates = _templates()
    official = [view for view in views if view.configured]
    speaking = [
        v for v in official if v.track.branch is official[0].track.branch and not v.track.retired
    ]
    lead = min(speaking, key=_authority, default=None)
    contents = hashlib.sha256()

    def write(path: str, text: str) -> None:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(names.writable(text), encoding="utf-8")

    def render(path: str, template: str, **context: Any) -> None:
        root = "../" * path.count("/")
        text = templates.get_template(template).render(common | context, root=root)
        write(path, _OPTIONAL_ENDS.sub("", text))

    def write_data(view: View, key: str, data: object) -> None:
        write(f"data/{key}.js", text := payload.script(view, key, data))
        contents.update(text.encode())

    by_op = defaultdict(list)
    for view in views:
        data = payload.OpData(view, [other for other in views if view.is_kin(other)])
        write_data(view, view.id, payload.commits(view))
        for name, op in view.ops.items():
            by_op[name].append(view)
            write_data(view, f"{view.id}/{names.slug(name)}", data.of(op))
    for file in sorted(_STATIC.iterdir()):
        contents.update(file.read_bytes())
    measured = (m for view in views for m in view.measurements.values())
    common = {
        "source": loaded.source,
        "views": views,
        # In every address of a script or of data, so that no cached one outlives a change.
        "version": contents.hexdigest()[:8],
        "peers": sorted({peer for measurement in measured for peer in derive.peers(measurement)}),
    }
    for name, own in by_op.items():
        render(f"ops/{names.slug(name)}.html", "op.html", name=name, views=own)
    health = lead.health if lead else NO_RESULTS
    badges = _badges(health, official)
    for path, (label, text, colour) in badges.items():
        render(path, "badge.svg", label=label, text=text, colour=colour)
    render("changes.html", "changes.html")
    render("compare.html", "compare.html")
    render("badges.html", "badges.html", badges=badges)
    render("regressions.xml", "feed.xml", entries=feed.entries(official), views=official)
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
    templates.globals.update(links=addresses, overview=overview, search=search)
    templates.globals.update(op_tables=op_tables.op_tables)
    templates.filters.update(
        markdown=markup.escape,
        slug=names.slug,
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
    for file in _STATIC.iterdir():
        (folder / "assets" / file.name).write_text(
            f"/* {MARK} */\n{file.read_text(encoding='utf-8')}", encoding="utf-8"
        )
    (folder / "vendor").mkdir()
    script = Path(plotly.origin).with_name("package_data") / "plotly.min.js"
    shutil.copyfile(script, folder / "vendor" / script.name)
    (folder / ".nojekyll").touch()  # Or GitHub Pages drops the files whose names start with _.
