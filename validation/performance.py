"""Write the page of current figures from the stored results."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean, median

from jinja2 import Environment, StrictUndefined

from kernelzoo_bench.regression.history.source import Source, load
from kernelzoo_bench.report import tables
from kernelzoo_bench.report.markup import escape
from kernelzoo_bench.schema import derive
from kernelzoo_bench.schema.records import EAGER, OURS, Measurement
from kernelzoo_bench.schema.units import significant
from kernelzoo_bench.site.ops import Op
from kernelzoo_bench.site.views import View, views_of

from .targets import H100, H200, TARGETS, Target, fastest_peer, lead

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "performance.md"
_MILLISECONDS_FROM = 0.01


def run() -> bool:
    views = cards(ROOT / "results")
    PAGE.write_text(render(views), encoding="utf-8")
    missed = _unmet(views)
    print(f"Wrote {PAGE}. {len(missed)} of {len(TARGETS)} aims are not met.")
    return not missed


def cards(results_dir: Path) -> list[View]:
    """Return each GPU's newest environment. The first is the card that most aims are for."""
    source = Source("kernelzoo", results_dir)
    views = views_of(load(source).tracks, source)
    newest = {view.track.machine: view for view in reversed(views) if not view.track.on_cpu}
    current = [view for view in views if view in newest.values()]
    if not current:
        raise SystemExit(f"{results_dir} has no results from a GPU")
    return sorted(current, key=lambda view: view.track.machine != H100)


def render(views: list[View]) -> str:
    templates = Environment(undefined=StrictUndefined, keep_trailing_newline=True)
    text = Path(__file__).with_name("performance.md.jinja").read_text(encoding="utf-8")
    return templates.from_string(text).render(
        runs=_runs(views),
        aims=_aims(views),
        count=len(TARGETS),
        met=len(TARGETS) - len(_unmet(views)),
        behind=_behind(_on(views, H200)),
        family=partial(_family, _on(views, H200)),
        on_h100=partial(_classes, _on(views, H100)),
        on_h200=partial(_classes, _on(views, H200)),
    )


def _on(views: list[View], machine: str) -> View:
    return next((view for view in views if view.track.machine == machine), views[0])


def _unmet(views: list[View]) -> list[Target]:
    values = ((own, own.value(_on(views, own.machine).measurements)) for own in TARGETS)
    return [target for target, value in values if value is None or not target.is_met(value)]


def _grid(header: list[str], rows: list[list[str]], text_columns: int = 1) -> str:
    rule = ["---" if n < text_columns else "---:" for n in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def _runs(views: list[View]) -> str:
    found: dict[str, dict[str, list[str]]] = {}
    for view in views:
        for family in view.families:
            for result in family.results:
                if run := result.journal.conditions:
                    own = found.setdefault(tables.describe(run), {}).setdefault(family.name, [])
                    own.append(f"`{result.commit[:8]}`")
    rows = [
        [escape(run), "; ".join(f"{name} {', '.join(commits)}" for name, commits in own.items())]
        for run, own in found.items()
    ]
    return _grid(["Card and libraries", "Families and their commits"], rows, 2)


def _aims(views: list[View]) -> str:
    rows = []
    for target, previous in zip(TARGETS, [None, *TARGETS], strict=False):
        metric, own = target.metric, target.measured(_on(views, target.machine).measurements)
        summary = "" if target.count == 1 else ", mean" if target.mean else ", worst"
        shares = [median(share) for m in own if (share := derive.ceiling_share(m))]
        repeated = previous and previous.title == target.title
        rows.append(
            [
                "" if repeated else target.title,
                metric.name + summary,
                f"{'≤' if metric.lower_is_better else '≥'} {target.aim}{metric.unit}",
                *(_against(target, view) for view in views),
                f"{geometric_mean(shares):.0f}%" if shares and not repeated else "",
            ]
        )
    header = ["Case", "Metric", "Aim", *(escape(view.title) for view in views), "Of ceiling"]
    return _grid(header, rows, 2)


def _against(target: Target, view: View) -> str:
    value = target.value(view.measurements)
    if value is None:
        return "not run"
    text = f"{value:.{1 if target.metric.unit == '%' else 2}f}"
    if target.is_met(value):
        return text + target.metric.unit
    # Rounding must not make a miss look like the aim.
    finer = (f"{value:.{digits}f}" for digits in range(2, 17))
    text = next((own for own in (text, *finer) if float(own) != target.aim), text)
    return f"**{text}{target.metric.unit}, missed**"


def _behind(view: View) -> str:
    """Set-ups that have no peers only explain the one that has. Lone times go by class."""
    contested = [m for _, m in sorted(view.measurements.items()) if derive.peers(m)]
    rows = [
        [f"`{str(m.case).partition('.')[2]}`", escape(fastest_peer(m)), f"{lead(m):.2f}×"]
        for m in contested
        if round(lead(m), 2) < 1
    ]
    for suite, cases in groupby(filter(derive.lone_speedup_vs_peer, contested), _class_of):
        leads = [
            (median(derive.lone_speedup_vs_peer(m)), derive.fastest_lone_peer(m)) for m in cases
        ]
        if slower := [(own, str(peer)) for own, peer in leads if round(own, 2) < 1]:
            peers = escape(", ".join(sorted({peer for _, peer in slower})))
            which = f"`{suite}`, lone: {len(slower)} of {len(leads)} cases"
            rows.append([which, peers, f"{min(slower)[0]:.2f}× at worst"])
    return _grid(["Case", "Peer", "Over it"], rows, 2) if rows else "There are none."


def _class_of(measurement: Measurement) -> str:
    return measurement.case.suite.partition(".")[2]


def _family(view: View, *names: str) -> str:
    return "\n\n".join(_op(view, op) for op in view.ops.values() if op.family in names)


def _classes(view: View, *titles: str) -> str:
    return "\n\n".join(
        _op(view, op) for own in titles for op in view.ops.values() if op.title == own
    )


def _op(view: View, op: Op) -> str:
    every = [view.measurements[name] for name in op.rows if name in view.measurements]
    timed = [m for m in every if m.status == "ok"]
    notes = [f"- `{m.case}`: {m.status}. {escape(m.reason)}" for m in every if m.status != "ok"]
    if not timed:
        return "\n".join(notes)
    if earlier := dict.fromkeys(f"`{m.peers_from}`" for m in timed if m.peers_from):
        notes.append(f"† From {', '.join(earlier)}.")
    first = timed[0].case.params
    varying = [key for key in first if any(m.case.params.get(key) != first[key] for m in timed)]
    fixed = ", ".join(f"{key} {value}" for key, value in first.items() if key not in varying)
    slow = min(median(derive.latency(m)) for m in timed) >= _MILLISECONDS_FROM
    columns = _columns(timed, *((1e3, "ms") if slow else (1e6, "µs")))
    rows = [
        [*(escape(str(m.case.params.get(key, ""))) for key in varying)]
        + [cell(m) for cell in columns.values()]
        for m in timed
    ]
    caption = f"**`{op.title}`**" + (f": {escape(fixed)}" if fixed else "")
    return "\n\n".join([caption, _grid([*varying, *columns], rows, len(varying)), *notes])


def _columns(
    timed: list[Measurement], scale: float, unit: str
) -> dict[str, Callable[[Measurement], str]]:
    def time_of(name: str, m: Measurement) -> str:
        own = derive.all_timings(m).get(name)
        mark = "†" * bool(m.peers_from and name not in m.timings)
        return significant(median(own.latency_seconds) * scale) + mark if own else ""

    def peaks(m: Measurement) -> str:
        sizes = [derive.all_timings(m)[name].peak_bytes / 2**20 for name in (OURS, fastest_peer(m))]
        return " / ".join(significant(size) if size >= 1 else f"{size:.2f}" for size in sizes)

    def hosts(m: Measurement) -> str:
        turns = derive.turns_with(m, fastest_peer(m))
        samples = [turns[name].host_seconds for name in (OURS, fastest_peer(m))]
        return " / ".join(significant(median(own) * 1e6) for own in samples if own)

    peers = dict.fromkeys(peer for m in timed for peer in derive.peers(m))
    columns: dict[str, Callable[[Measurement], str]] = {
        f"Ours, {unit}": partial(time_of, OURS),
        **{escape(name): partial(time_of, name) for name in (*peers, EAGER)},
        "Lead": lambda m: f"{lead(m):.2f}×",
        "Lone µs": lambda m: (
            significant(median(own) * 1e6) if (own := derive.lone_latency(m)) else ""
        ),
        "Lone lead": lambda m: (
            f"{median(own):.2f}×" if (own := derive.lone_speedup_vs_peer(m)) else ""
        ),
        "Tokens/s": lambda m: f"{median(rate):,.0f}" if (rate := derive.token_rate(m)) else "",
        "Of ceiling": lambda m: f"{median(own):.0f}%" if (own := derive.ceiling_share(m)) else "",
        "Peak MiB": peaks,
        "Host µs": hosts,
    }
    return {title: cell for title, cell in columns.items() if any(map(cell, timed))}
