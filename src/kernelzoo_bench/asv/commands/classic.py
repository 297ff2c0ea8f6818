"""asv's own viewer, fed from a history that is already read and judged.

Its list and its Regressions page then show the same steps as the rest of the site, and it needs no
repository.
"""

import copy
import itertools
import json
import shutil
from collections import defaultdict
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import asv
from asv import util
from asv.config import Config
from asv.graph import Graph, GraphSet, resample_data
from asv.plugins.regressions import Regressions
from asv.plugins.summarygrid import SummaryGrid
from asv.publishing import OutputPublisher

from ...regression.history.source import Loaded
from ...regression.history.trends import Trend
from ...site.chains import chained
from ...site.pages import CLASSIC_PAGE
from ...site.views import View
from ...store.git import GitError
from ...store.results import Result, SeriesId

# The viewer puts names into its page as HTML, so it gets look-alikes of what could be markup.
_INERT = str.maketrans({"<": "‹", ">": "›", '"': "″", "&": "＆"})
_LONGEST_PART = 200


class _Graph(Graph):  # type: ignore[misc]
    def __init__(self, name: str, params: dict[str, Any], axes: list[Any]) -> None:
        super().__init__(name, params)
        self.scalar_series = not axes
        self.places = {own: n for n, own in enumerate(itertools.product(*axes))}
        self.n_series = len(self.places)
        self.rows: dict[int, list[float | None]] = defaultdict(lambda: [None] * self.n_series)
        self._steps: list[Any] = [[]] * self.n_series

    def add(self, trend: Trend, revisions: dict[str, int]) -> None:
        place, levels = self.places[trend.key.params], trend.levels
        at = [revisions[result.commit] for result in trend.points]
        values = list(trend.points.values())
        for revision, value in zip(at, values, strict=True):
            self.rows[revision][place] = value
        # A series too short to have levels shows its newest point.
        spans = list(zip(levels.edges, levels.edges[1:], levels.values, strict=False))
        self._steps[place] = [
            (at[start], at[end - 1] + 1, value, value, abs(value) * (levels.noise or 0))
            for start, end, value in spans or [(len(at) - 1, len(at), values[-1])]
        ]

    def get_data(self) -> list[Any]:
        rows = sorted(self.rows.items())
        return [(at, row[0] if self.scalar_series else row, None) for at, row in rows]


def write_classic(
    loaded: Loaded, views: list[View], folder: Path, conf: Any = None, repo: Any = None
) -> None:
    """Other plugins' pages are written too, and get the project's `conf` and `repo`."""
    shutil.copytree(
        Path(asv.__file__).with_name("www"),
        folder,
        copy_function=shutil.copyfile,
        dirs_exist_ok=True,
    )
    folder.chmod(0o755)  # It has the installed folder's mode, which may be read-only.
    (folder / "index.html").rename(folder / CLASSIC_PAGE)
    conf = copy.copy(conf) or Config()
    conf.html_dir = str(folder)
    dates = {r.commit: r.date_ms for view in views for r in view.track.results.results}
    revisions = _revisions(views, dates)
    benchmarks = _benchmarks(loaded)
    graphs, params = GraphSet(), _params(views)
    regressions: list[list[Any]] = []
    for view in views:
        drawn = _add_graphs(view, graphs, benchmarks, params, revisions)
        regressions += _regressions(view, drawn, revisions)
    graphs.save(conf.html_dir)
    benchmarks = _inert(benchmarks)
    pages = []
    for publisher in sorted(util.iter_subclasses(OutputPublisher), key=lambda own: own.order):
        if publisher is SummaryGrid:
            _write_thumbnails(views, benchmarks, revisions, conf.html_dir)
        elif publisher is not Regressions:
            publisher.publish(conf, repo, benchmarks, graphs, revisions)
        pages.append([publisher.name, publisher.button_label, publisher.description])
    lines = [graph.params for _, graph in graphs]
    index = {
        "project": _inert(loaded.source.title),
        "project_url": conf.project_url if str(conf.project_url).startswith("http") else "#",
        "show_commit_url": loaded.source.commit_url or "#",
        "hash_length": conf.hash_length,
        "revision_to_hash": {number: _inert(commit) for commit, number in revisions.items()},
        "revision_to_date": {number: dates[commit] for commit, number in revisions.items()},
        "params": {name: list(dict.fromkeys(line[name] for line in lines)) for name in params},
        "graph_param_list": list({json.dumps(line): line for line in lines}.values()),
        "benchmarks": benchmarks,
        "machines": {line["machine"]: {"machine": line["machine"]} | line for line in lines},
        "tags": _inert(_tags(loaded, revisions)),
        "pages": pages,
    }
    info = {"asv-version": version("asv"), "timestamp": max(dates.values(), default=0)}
    for name, data in (
        ("index", index),
        ("info", info),
        ("regressions", {"regressions": regressions}),
    ):
        util.write_json(str(folder / f"{name}.json"), data, compact=True)


def _inert(value: Any) -> Any:
    if isinstance(value, dict):
        return {_inert(key): _inert(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_inert(item) for item in value]
    if isinstance(value, str):
        return value.translate(_INERT).encode(errors="replace").decode()
    return value


def _part(value: object) -> str:
    """It becomes a file's name, so it has to be a short one."""
    text: str = _inert("" if value is None else str(value))
    return text.encode()[:_LONGEST_PART].decode(errors="ignore")


def _revisions(views: list[View], dates: dict[str, float]) -> dict[str, int]:
    """Number the commits of all branches in one order."""
    branches = {view.track.branch.name: view.track.branch for view in views}
    longest_first = sorted(branches.values(), key=lambda branch: -len(branch.subjects))
    every = dict.fromkeys(commit for branch in longest_first for commit in branch.subjects)
    return {commit: number for number, commit in enumerate(every) if commit in dates}


def _benchmarks(loaded: Loaded) -> dict[str, dict[str, Any]]:
    """Where benchmarks.json is missing or says too little, the series tell the rest."""
    results = loaded.results
    seen = defaultdict(list)
    for key in filter(results.is_current, results.series):
        seen[key.benchmark].append(key.params)
    found: dict[str, dict[str, Any]] = {}
    for name, combinations in seen.items():
        alike = [own for own in combinations if len(own) == len(combinations[-1])]
        axes = [list(dict.fromkeys(axis)) for axis in zip(*alike, strict=True)]
        traits = {"code": "", "unit": "", "params": axes} | results.benchmarks.get(name, {})
        if len(traits.get("param_names", ())) != len(traits["params"]):
            traits["param_names"] = [f"param{n + 1}" for n in range(len(traits["params"]))]
        if name == _part(name) and name != "summary":
            found[name] = {"param_names": []} | traits | {"name": name}
    return found


def _params(views: list[View]) -> list[str]:
    lines = (_line(result, view) for view in views for result in view.track.results.results)
    return list(dict.fromkeys(name for line in lines for name in line))


def _line(result: Result, view: View) -> dict[str, str]:
    facts = result.params | {f"env-{name}": value for name, value in result.env_vars.items()}
    facts |= {"machine": result.machine, "branch": view.track.branch.name or "HEAD"}
    return {_part(name)[:40]: _part(value) for name, value in facts.items()}


def _add_graphs(
    view: View,
    graphs: Any,
    benchmarks: dict[str, dict[str, Any]],
    params: list[str],
    revisions: dict[str, int],
) -> dict[SeriesId, _Graph]:
    """A track is one line, under its newest facts. asv would split it at each change of RAM."""
    line = dict.fromkeys(params) | _line(view.track.newest, view)
    own: dict[str, _Graph] = {}
    drawn = {}
    for key, trend in view.track.trends.items():
        name = key.benchmark
        if name in benchmarks and trend.points and view.track.results.is_current(key):
            if name not in own:
                own[name] = _Graph(name, line, benchmarks[name]["params"])
            if key.params in own[name].places:
                own[name].add(trend, revisions)
                drawn[key] = own[name]
    for name, graph in own.items():
        if graph.rows and graphs._graphs.setdefault(graph.path, graph) is graph:
            graphs._groups.setdefault(name, []).append(graph)
    return drawn


def _write_thumbnails(
    views: list[View], benchmarks: dict[str, Any], revisions: dict[str, int], folder: str
) -> None:
    """asv's own would average the machines, and whichever cases each run has."""
    drawn: dict[str, list[Trend]] = {}
    for view in views:
        own = defaultdict(list)
        for key, trend in view.track.trends.items():
            if key.benchmark in benchmarks and trend.points and view.track.results.is_current(key):
                own[key.benchmark].append(trend)
        drawn = own | drawn
    for name, trends in drawn.items():
        line = chained(trends, lambda result: revisions[result.commit]) or trends[0].points
        graph = Graph(name, {"summary": ""})
        for revision, value in resample_data([(revisions[r.commit], v) for r, v in line.items()]):
            graph.add_data_point(revision, value)
        graph.save(folder)


def _regressions(
    view: View, drawn: dict[SeriesId, _Graph], revisions: dict[str, int]
) -> Iterator[list[Any]]:
    place = view.track.branch.place
    for alarm in view.alarms:
        key, ratio = alarm.series, alarm.effect.ratio
        if not (key in drawn and key and ratio and alarm.stands and alarm.evidence != "newest"):
            continue
        graph, points = drawn[key], view.track.trends[key].points
        before = [r for r in points if place[r.commit] < place[alarm.commits[0]]]
        after = [r for r in points if place[r.commit] >= place[alarm.commits[-1]]]
        if before and after:
            first, last = (revisions[r.commit] for r in (before[-1], after[0]))
            old = points[before[-1]]
            jump = [first if last - first > 1 else None, last, old, old * ratio]
            index = graph.places[key.params] if key.params else None
            where = [_inert(key.name), f"{graph.path}.json", graph.params, index]
            yield [*where, points[after[-1]], old, [jump]]


def _tags(loaded: Loaded, revisions: dict[str, int]) -> dict[str, int]:
    repository = loaded.source.repository
    layout = "--format=%(refname:short) %(objectname) %(*objectname)"
    try:
        listed = repository.git("for-each-ref", layout, "refs/tags") if repository else ""
    except GitError:
        return {}
    tags = {words[0]: words[-1] for words in map(str.split, listed.splitlines())}
    return {name: revisions[commit] for name, commit in tags.items() if commit in revisions}
