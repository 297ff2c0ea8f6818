"""Every kind of link, followed in Chromium after the site has been published again.

The history has a kernel regression at 6, a gain in memory at 4, a slower card from 9, a case that
only some runs measured, and a branch that is merged between the two publications.
"""

import html
import json
import re
import shutil
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import pytest
from selenium.webdriver import ActionChains, Keys

from kernelzoo_bench.service.server import serving
from kernelzoo_bench.store.journal import SUFFIX

from ..regression.stored import comparer, rewrite
from ..regression.test_health import git
from ..regression.test_upgrades import upgraded
from ..toys import wait_until
from .sites import Site, made_up

NORM = {"bench_norm.Norm": {"rows": [1, 64]}}
ALL = NORM | {"bench_moe.Moe": {"M": [8, 16]}}
OP = "ops/bench_norm.Norm.html"


def slowdown(number, case):
    return 1.14 if number >= 6 and case.params.get("rows") == 64 else 1


def measure(project, numbers):
    for number in numbers:
        project.suites = ALL if number % 3 == 0 else NORM
        card = {"card": "second", "speed": 1.1} if number >= 9 else {}
        project.measure([number], slowdown, **card)
        if number >= 4:
            rewrite(project, number, ".json", lambda text: text.replace("4096", "2048"))
    project.suites = ALL
    project.measure([0], machine="Other")  # It also lists every benchmark again.
    listed = json.loads((file := project.root / "results/benchmarks.json").read_text())
    file.write_text(json.dumps(listed | {"bench_norm.Norm.time_call": {"op_name": "rms_norm"}}))


def extend(project, count):
    for _ in range(count):
        git(project, "commit", "--allow-empty", "-m", f"Change {len(project.commits)}")
        project.commits.append(git(project, "rev-parse", "HEAD"))


class Published:
    def __init__(self, root):
        project = self.project = made_up(root, 12, ALL)
        git(project, "checkout", "-f", "-b", "feature")
        extend(project, 1)
        measure(project, range(13))
        self.first = Site.at(shutil.copytree(Site(root).path, root / "first"))
        git(project, "checkout", "-B", "main")
        git(project, "branch", "-d", "feature")
        extend(project, 2)
        measure(project, [13, 14])
        self.site, self.commits = Site(root), project.commits

    def old_link(self, page, pattern):
        """Return where a link of the first publication leads in the second."""
        links = re.findall(
            r'<a href="([^"]*)"[^>]*>(.*?)</a>', (self.first.path / page).read_text()
        )
        found = next(own for own, text in links if re.search(pattern, f"{own} {text}"))
        return self.site.url(html.unescape(found).removeprefix("../"))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return Published(tmp_path_factory.mktemp("project"))


def query(browser):
    return {k: v[0] for k, v in parse_qs(urlsplit(browser.driver.current_url).query).items()}


def is_marked(browser, number, chart="history"):
    browser.shows(f"Change {number} ", "#point")
    wait_until(lambda: browser.traces(chart)["selected"]["x"] == [number], 30)
    return True


def test_a_steps_link_opens_its_case_metric_and_commit(browser, published):
    browser.open(published.old_link("changes.html", "peak memory -50%"))
    assert is_marked(browser, 4)
    assert "faster -50.0%" in browser.shows("Peak memory by commit", "#history")
    assert query(browser)["case"] == "bench_norm.Norm(1)"
    for pattern in (
        r"Norm\(64\): device time",
        f"at={published.commits[6][:12]} $",
    ):  # The second is the grid's.
        browser.open(published.old_link("index.html", pattern))
        assert is_marked(browser, 6)
        assert "spills 0 → 48 B" in browser.shows("Latency by commit", "#history")


def test_a_feed_entry_opens_its_step(browser, published):
    (link,) = ElementTree.parse(published.first.path / "regressions.xml").findall(
        "{*}entry/{*}link"
    )
    browser.open(published.site.url(link.get("href")))
    assert is_marked(browser, 6)


def test_a_link_to_a_branch_outlives_its_merge(browser, published):
    browser.open(published.old_link("index.html", f"compare.*head={published.commits[12][:12]}"))
    text = browser.shows("Change 12", "#comparison")
    assert "Change 11" in text and "branch or environment is gone" in browser.shows("")


def test_a_copied_comparison_holds_its_machine_and_both_commits(browser, published):
    browser.open(published.first.url("compare.html"))
    browser.shows("Change 11", "#comparison")
    assert query(browser).keys() == {"track", "base", "head"}
    browser.open(browser.driver.current_url.replace("/first/", "/html/"))
    assert "Change 10" in browser.shows("Change 11", "#comparison")


def test_short_hashes_work_and_both_cards_are_shown(browser, published):
    base, head = (published.commits[number][:5].upper() for number in (8, 9))
    browser.open(published.site.url(f"compare.html?base={base}&head={head}"))
    text = browser.shows("2 the machine's")
    assert "card first" in text and "card second" in text and "has no results" not in text
    browser.follow("List them")
    assert "bench_moe.Moe(16)" in browser.shows("head only")


def test_the_comparison_shows_what_asv_compare_says(browser, published):
    compare = comparer(published.project)
    words = {"slower": "worse", "faster": "better", "environment": "the machine's"}
    for base, head in ((0, 14), (5, 6), (6, 5), (8, 9), (7, 13), (1, 2)):
        commits = f"base={published.commits[base]}&head={published.commits[head]}"
        browser.open(published.site.url(f"compare.html?{commits}&show=all&q=Latency"))
        browser.one("table")
        cells = (
            [cell.text for cell in row.find_elements("tag name", "td")]
            for row in browser.all("tbody tr")
        )
        rows = [row for row in compare(base, head).rows if row.metric == "device_time"]
        assert {own[1]: own[0].replace("no step", "unchanged") for own in cells} == {
            row.subject: words.get(row.outcome, row.outcome) for row in rows if row.ratio
        }


def test_a_points_compare_link_takes_that_cases_previous_point(browser, published):
    browser.open(published.site.url(f"ops/bench_moe.Moe.html?at={published.commits[6][:6]}"))
    browser.shows("Change 6", "#point")
    browser.one("#point a").click()
    text = browser.shows("Change 3", "#comparison")
    assert "Change 6" in text and "4 no step" in text and "Norm" not in text
    browser.follow("bench_moe.Moe(16)")
    browser.shows("Change 6", "#point")


def test_an_op_opens_on_a_case_with_a_history_at_a_commit_that_measured_it(browser, tmp_path):
    project = made_up(tmp_path, 5, {"bench_norm.Norm": {"rows": [1]}}).measure(range(4))
    project.suites = {"bench_norm.Norm": {"rows": [64]}}
    (project.measure([4]).root / "results/benchmarks.json").unlink()
    browser.open(Site(tmp_path).url(OP))
    assert is_marked(browser, 3)
    assert f"rows 1 from {project.commits[3][:8]}" in browser.shows("older commit")


def test_a_point_is_selected_by_a_click_or_a_key_on_any_chart(browser, published):
    browser.open(published.site.url(OP))
    assert is_marked(browser, 14)
    ticks = [tick.get_attribute("textContent") for tick in browser.all("#history .xtick")]
    assert all(tick.startswith("2023-11-1") for tick in ticks)
    browser.one("#error > div").send_keys(Keys.ARROW_LEFT)
    assert is_marked(browser, 13, "memory")
    ActionChains(browser.driver).move_to_element(browser.all("#memory .point")[2]).pause(
        0.2
    ).click().perform()
    assert is_marked(browser, 2) and query(browser)["at"] == published.commits[2]
    browser.one("#scaling > div").send_keys(Keys.HOME)
    wait_until(lambda: query(browser)["case"] == "bench_norm.Norm(1)", 30)
    browser.one("#roofline > div").send_keys(Keys.END)
    wait_until(lambda: query(browser)["case"] == "bench_norm.Norm(64)", 30)


def test_data_from_two_publications_are_never_mixed(browser, published, tmp_path):
    site = Site.at(shutil.copytree(published.site.path, tmp_path / "html"))
    (stale,) = site.path.glob("data/Made*.js")
    fresh = stale.read_text()
    shutil.copy(published.first.path / "data" / stale.name, stale)
    versions = (
        re.search(r"op.js\?v=(\w+)", (own.path / OP).read_text())[1]
        for own in (site, published.first)
    )
    assert len(set(versions)) == 2
    browser.open(site.url(OP))
    browser.shows("The site is being published again")
    stale.write_text(fresh)
    browser.one("#notice-failure button").click()
    assert is_marked(browser, 14)


def test_a_failed_load_clears_the_charts_and_can_be_tried_again(browser, published, tmp_path):
    site = Site.at(shutil.copytree(published.site.path, tmp_path / "html"))
    (folder,) = site.path.glob("data/Other*/")
    folder.rename(tmp_path / "away")
    with serving(site.path, "127.0.0.1", 0) as address:
        browser.open(address + OP)
        assert is_marked(browser, 14)
        browser.choose("track", "Other")
        browser.shows("Could not load")
        assert not browser.one("#charts").is_displayed() and len(browser.errors()) == 1
        (tmp_path / "away").rename(folder)
        browser.one("#notice-failure button").click()
        assert is_marked(browser, 0)
        browser.open(f"{address}badges.html")
        assert f"]({address}badges/health.svg)" in browser.shows("Copy")


@pytest.mark.parametrize("page", ["index.html", "changes.html"])
def test_filters_search_everything_and_say_when_nothing_matches(browser, published, page):
    for words in ("rms_norm", "norm_bwd", "rival", published.commits[6], published.commits[6][:3]):
        browser.open(published.site.url(f"{page}?q={words}"))
        assert "Nothing on this page" not in browser.shows("Norm(64): device time")
    browser.one("[name=q]").send_keys(" nonesuch")
    assert "device time" not in browser.shows("Nothing on this page matches")


def test_compiled_code_is_found_by_its_kernel_its_case_and_its_commit(browser, published):
    def cases(words):
        browser.open(published.site.url(f"{OP.partition('?')[0]}?q={words}"))
        browser.one("#charts")
        groups = browser.all("tbody[data-case]")
        return {group.get_attribute("data-case") for group in groups if group.is_displayed()}

    every = cases("")
    assert len(every) > 1 and cases("norm_bwd") == cases(published.commits[-1]) == every
    assert cases("norm_bwd+(64)") == {"bench_norm.Norm(64)"}
    assert cases("nonesuch") == set()


def test_a_filter_keeps_a_case_in_every_table(browser, published):
    def rows(words):
        browser.open(published.site.url(f"{OP.partition('?')[0]}?q={words}"))
        browser.one("#charts")
        shown = [row for row in browser.all("tr[data-case]") if row.is_displayed()]
        return [row.get_attribute("data-case") for row in shown]

    every = rows("")
    assert every.count("bench_norm.Norm(64)") > 1
    assert rows("norm_bwd") == every
    assert rows("norm_bwd+(64)") == [case for case in every if case.endswith("(64)")]


def test_a_kernels_constants_open_with_a_records_fields_on_one_line(browser, tmp_path):
    project = made_up(tmp_path, 1).measure([0])
    constants = '"TILE.rows": "64", "TILE.stages": "3", "PDL": "True"'
    rewrite(project, 0, SUFFIX, lambda text: text.replace('"BLOCK": "64"', constants))
    browser.open(Site(tmp_path).url(OP.partition("?")[0]))
    browser.one("tbody[data-case] summary").click()
    wait_until(lambda: browser.all("details div"))
    lines = [line.text for line in browser.all("details div")]
    assert lines == ["num_warps 4, PDL True", "TILE: rows 64, stages 3"]


def test_the_front_page_has_trends_and_a_grid_in_which_the_bad_commit_stands_out(
    browser, published
):
    browser.open(published.site.url())
    assert "rms_norm Norm" in browser.shows("Cases by commits")
    assert len(browser.all(".trend")) == 4
    (cell,) = browser.all(".grid td.slower")
    assert cell.get_property("cellIndex") == 1 + 6


def test_nothing_that_matters_needs_scrolling_sideways(browser, published):
    too_wide = """
        const frame = document.querySelector(arguments[0]).parentElement;
        return frame.scrollWidth > frame.clientWidth;
    """
    browser.open(published.site.url(OP))
    browser.shows("peak MiB")
    assert not browser.run(too_wide, ".results")
    browser.emulate(width=390)
    browser.open(published.site.url(f"compare.html?base={published.commits[0]}"))
    browser.shows("worse")
    assert not browser.run(too_wide, ".comparison")


def test_an_upgrade_is_marked_and_two_environments_or_machines_can_be_compared(browser, tmp_path):
    site = Site(upgraded(tmp_path).measure([9], machine="Other").root)
    browser.open(site.url())
    browser.follow("2 cases of bench_norm.Norm")
    assert "triton 3.6 → 3.9" in browser.shows("upgrade +1", "#point")
    assert browser.one("#history .annotation").text == "upgrade"
    assert len(browser.traces("history")["points"]["x"]) == 11
    browser.one("#point a").click()
    assert "These are two environments" in browser.shows("1 the upgrade's")
    browser.choose("from", "Other")
    assert "differs" in browser.shows("These are two machines")
