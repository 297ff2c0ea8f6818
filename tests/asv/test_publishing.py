import re

import pytest

from ..site.sites import Site, made_up, slower_from
from ..toys import DOUBLE, Project


@pytest.mark.thorough
def test_only_a_falling_speedup_is_a_regression(plain):
    commits = [plain.commit(speedup=speedup) for speedup in [2] * 3 + [4] * 3 + [3] * 3]
    plain.asv("run", "ALL", "-b", "speedup")
    plain.asv("publish")
    site = Site.at(plain.root / "html")
    ((name, *_, last, best, jumps),) = site.json("regressions.json")["regressions"]
    assert (name, round(last), round(best), len(jumps)) == ("bench.track_speedup", 3, 4, 1)
    assert [entry[:8] for entry in site.feed()] == [commits[6][:8]]
    plain.asv("publish", f"{commits[0]}..{commits[5]}")
    assert (len(site.json("index.json")["revision_to_hash"]), site.feed()) == (5, [])


@pytest.mark.thorough
def test_the_site_shows_a_feature_branch_and_what_an_earlier_run_measured(kernels):
    older = kernels.commit(DOUBLE)
    kernels.asv("run", "HEAD", "-b", "Triple.track_latency")
    kernels.git("checkout", "-b", "feature")
    commit = kernels.commit(DOUBLE + "\n# Changed.\n", subject="<script>alert(1)</script> & more")
    kernels.asv("run", "HEAD", "-b", "Double.track_latency")
    kernels.asv("publish")
    site = Site.at(kernels.root / "html")
    assert f"Measured at {commit[:8]} <script>alert(1)</script> & more" in site.text()
    assert "No GPU" in site.text()
    assert "Skipped: toy has no triple" in site.text("ops/bench.Triple.html")
    assert set(re.findall(r"results, from (\w+)", site.text("ops/bench.Triple.html"))) == {
        older[:8]
    }
    assert (site.path / "asv.html").exists()
    assert list(site.path.glob("graphs/*/branch-feature/**/*track_latency.json"))


def test_a_failure_leaves_the_old_site(plain):
    plain.commit()
    plain.asv("run")
    plain.asv("publish")

    def site():
        return {p: p.read_bytes() for p in (plain.root / "html").rglob("*") if p.is_file()}

    before = site()
    plain.configure(regressions_thresholds={".*": "much"})
    assert "Non-float threshold" in plain.asv("publish", code=1)
    assert site() == before
    assert not list(plain.root.glob(".html*"))


def test_a_folder_of_other_files_is_not_replaced(plain):
    plain.commit()
    plain.asv("run")
    assert "not a published site" in plain.asv("publish", "-o", "src", code=1)
    assert (plain.root / "src/toy/__init__.py").exists()


def _flat(point):
    revision, values = point
    return [revision, *(1e6 * own for own in (values if isinstance(values, list) else [values]))]


def test_the_classic_views_get_the_data_that_stock_asv_gives_them(tmp_path):
    project = Project(tmp_path)
    history = made_up(project.root, 8).measure(range(8), slower_from(4), journals=False)
    for file in project.result_files():
        fields = '{"requirements": {}, "python": "3", '
        file.write_text(file.read_text().replace("{", fields, 1))
    project.asv("publish", "-o", "ours")
    project.configure(plugins=[], environment_type="virtualenv")
    project.asv("publish", "-o", "stock")
    ours, stock = (Site.at(history.root / name) for name in ("ours", "stock"))
    graphs = [path.relative_to(stock.path) for path in stock.path.glob("graphs/**/*time_call.json")]
    assert len(graphs) == 2
    for path in graphs:
        assert list(map(_flat, ours.json(path))) == [
            pytest.approx(_flat(p)) for p in stock.json(path)
        ]
    assert ours.json("index.json").keys() == stock.json("index.json").keys()
    for key in ("revision_to_hash", "revision_to_date", "params", "graph_param_list", "pages"):
        assert ours.json("index.json")[key] == stock.json("index.json")[key]
    rows = [site.json("regressions.json")["regressions"] for site in (ours, stock)]
    brief = [
        [(name, path, at, jump[:2]) for name, path, _, at, _, _, (jump,) in own] for own in rows
    ]
    assert brief[0] == brief[1] != []
