"""The site in Chromium."""

import json
import shutil
from xml.etree import ElementTree

import pytest
from selenium.webdriver import ActionChains

from kernelzoo_bench.service.server import serving
from validation.histories import MadeUp

from .sites import Site, made_up, slower_from

OP = "ops/bench_norm.Norm.html"
MARKUP = "<img src=x onerror=alert(1)>\"'&amp;%{x}{{7}}"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    suites = {"bench_norm.Norm": {"rows": [1, 64, 4096]}, "bench_moe.Moe": {"M": [8]}}
    url = "https://example.invalid/commit/"
    own = made_up(tmp_path_factory.mktemp("project"), 14, suites, show_commit_url=url)
    own.measure(range(14), lambda n, case: slower_from(8)(n, case) if "rows" in case.params else 1)
    return own.measure([2], machine="Other")


@pytest.fixture(scope="module")
def site(project):
    return Site(project.root)


def test_a_regression_leads_to_its_charts_with_no_network(browser, site, project):
    browser.open(site.url())
    browser.follow("3 cases of bench_norm.Norm")
    history = browser.traces("history")
    assert (len(history["points"]["x"]), history["steps"]["x"]) == (14, [8])
    assert history["band"]["x"].count(None) == 2
    assert list(browser.traces("scaling")) == ["ours", "eager", "rival", "selected"]
    assert browser.traces("scaling")["ours"]["x"] == [1, 64, 4096]
    roofline = browser.traces("roofline")
    assert roofline["roof"]["y"] == pytest.approx([3000] * 3)
    assert max(roofline["cases"]["y"]) < 3000
    assert browser.traces("error")["points"]["y"] == [2e-3] * 14
    assert len(browser.traces("memory")["points"]["y"]) == 14
    assert "48 B" in browser.shows("Compiled code")
    loaded = browser.run(
        "return [...document.querySelectorAll('[src], link')].map(e => e.src || e.href)"
    )
    assert all(url.startswith(("file:", "data:")) for url in loaded)

    ActionChains(browser.driver).move_to_element(browser.all("#history .point")[8]).pause(
        0.2
    ).click().perform()
    assert "spills 0 → 48 B" in browser.shows("Change 8", "#point")
    assert browser.one("#point a").get_attribute("href").endswith(f"/commit/{project.commits[8]}")


def test_a_link_keeps_every_choice_under_a_sub_path(browser, site, tmp_path):
    shutil.copytree(site.path, tmp_path / "owner/project")
    (tmp_path / "index.html").touch()
    with serving(tmp_path, "127.0.0.1", 0) as address:
        browser.open(f"{address}owner/project/")
        browser.choose("track", "Other")
        browser.one("[name=q]").send_keys("bench_norm")
        browser.open(browser.driver.current_url)
        assert [e.text for e in browser.all(".card h2, tbody th") if e.text] == [
            "Other Out of date",
            "norm not judged yet",
            "Norm",
        ]
        browser.follow("Norm")
        assert len(browser.traces("history")["points"]["x"]) == 1
        browser.choose("case", "rows 64")
        browser.choose("figure", "Peak memory")
        browser.open(browser.driver.current_url)
        browser.shows("Peak memory by commit", "#history")
        assert browser.traces("history")["points"]["y"] == pytest.approx([256], rel=1e-4)
        browser.follow("Changes")
        assert "Made-up-GPU" not in browser.shows("No series has a step", ".card:not([hidden])")


def test_any_two_commits_can_be_compared(browser, site, project):
    browser.open(site.url("compare.html"))
    browser.shows("16 no step")
    browser.choose("base", f"{project.commits[1][:8]} Change 1")
    assert "registers 96 → 168" in browser.shows("3 worse, 3 recompiled, 13 no step")
    browser.open(site.url(f"compare.html?base={project.commits[9]}&head={project.commits[0]}"))
    browser.shows("3 better")
    browser.open(site.url("compare.html?head=0000000000"))
    browser.shows("00000000 has no results on this machine")


def test_the_tables_need_neither_the_charts_nor_any_script(browser, site, tmp_path):
    shutil.copytree(site.path, tmp_path / "html", ignore=shutil.ignore_patterns("vendor"))
    browser.open((tmp_path / "html" / OP).as_uri())
    assert "rival µs" in browser.shows("The charts need vendor/plotly.min.js")
    assert len(browser.errors()) == 1
    browser.emulate(scripts=False)
    browser.open(site.url(OP))
    assert [heading.text for heading in browser.all("h2")] == ["Made-up-GPU", "Other"]


def test_a_phone_in_the_dark(browser, site):
    browser.emulate(width=360, scheme="dark")
    for page, ready in (
        ("index.html", "table"),
        (OP, "#roofline svg"),
        ("compare.html?show=all", "table"),
    ):
        browser.open(site.url(page))
        browser.one(ready)
        assert browser.run("return document.documentElement.scrollWidth") <= 360
        assert (
            browser.run("return getComputedStyle(document.body).backgroundColor")
            == "rgb(14, 17, 22)"
        )


def test_an_empty_site_has_every_page(browser, tmp_path):
    site = Site(made_up(tmp_path, 1).root)
    for page in ("index.html", "changes.html", "compare.html"):
        browser.open(site.url(page))
        assert browser.shows("No commit has been measured")


def test_users_text_stays_text(browser, tmp_path):
    subject = f"</script>\x1b{MARKUP}"
    project = MadeUp(tmp_path, {f"bench_<b>.{MARKUP}": {"<i>": [MARKUP, "../.."]}})
    project.commit([subject] * 10, project=MARKUP).measure(
        range(10), slower_from(6), machine=MARKUP
    )
    site = Site(tmp_path)
    (op,) = (site.path / "ops").iterdir()
    for page in ("index.html", "changes.html", "compare.html?show=all", f"ops/{op.name}"):
        browser.open(site.url(page))
        browser.shows(MARKUP)
        assert not browser.all("main img, main i:not(.bar i)")
    browser.one("#scaling .xtick")
    ticks = [tick.get_attribute("textContent") for tick in browser.all("#scaling .xtick")]
    assert ticks == [f"{MARKUP[:15]}…", "../.."]
    ActionChains(browser.driver).move_to_element(browser.all("#history .point")[2]).perform()
    assert MARKUP in browser.one("#history .hovertext").text

    assert MARKUP in site.feed()[0]
    titles = [ElementTree.parse(badge).find("{*}title").text for badge in site.path.rglob("*.svg")]
    assert sum(MARKUP in title for title in titles) == 2
    classic = [json.loads(path.read_text()) for path in site.path.rglob("*.json")]
    assert "onerror" in str(classic)
    assert "<" not in str(classic)
