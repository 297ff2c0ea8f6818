"""`kernelzoo site`, on good and bad folders."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from kernelzoo_bench.cli.main import main
from kernelzoo_bench.schema.traces import Kernel, Trace
from kernelzoo_bench.site.links import commit_url
from kernelzoo_bench.store.git import Repository
from kernelzoo_bench.store.results import MOST_BYTES
from validation import histories

from ..made_up import kernel, outside_data
from .sites import Site, made_up, slower_from

ROOT = Path(__file__).parents[2]


@pytest.fixture
def project(tmp_path):
    return made_up(tmp_path, 8).measure(range(8))


def file_of(project, number, suffix=".json"):
    return project.root / f"results/Made-up-GPU/{project.commits[number][:8]}-env{suffix}"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def broken_links(folder):
    pages = [folder / "index.html", folder / "badges.html", *folder.glob("ops/*.html")]
    links = [
        (p, own) for p in pages for own in re.findall(r'(?:href|src)="([^"]*)"', p.read_text())
    ]
    paths = {(p.parent, unquote(urlsplit(own).path)) for p, own in links if own != "data:,"}
    assert len(paths) > 10
    return {path for parent, path in paths if path[:1] == "/" or not (parent / path).exists()}


def test_stock_results_need_no_repository(tmp_path):
    site = Site(tmp_path, outside_data("metpy_asv_results"), "--title", "MetPy")
    assert "MetPy benchmarks" in site.text()
    assert "time_heat_index" in site.text("ops/apparent_temp_benchmarks.TimeSuite.html")
    assert len(site.json("index.json")["revision_to_hash"]) == 59
    assert broken_links(site.path) == set()


def test_a_project_stands_for_its_results(project, tmp_path):
    pages = []
    for number, folder in enumerate([project.root / "results", project.root]):
        assert main(["site", str(folder), "--out", str(tmp_path / f"site{number}")]) == 0
        pages.append((tmp_path / f"site{number}/index.html").read_text())
    assert pages[0] == pages[1]


def test_every_stored_result_opens_without_torch(tmp_path):
    script = (
        "import sys; from kernelzoo_bench.cli.main import main; "
        "sys.exit(main() or 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, "site", "--out", tmp_path / "html"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "Skipped" in done.stderr) == (0, False), done.stderr
    assert broken_links(tmp_path / "html") == set()


def test_the_committed_site_is_small_and_ours():
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    files = [ROOT / name for name in Repository(ROOT).git("ls-files", "html").splitlines()]
    assert 0 < sum(file.stat().st_size for file in files) < 3_000_000
    assert all(
        "Generated from the stored results" in f.read_text()[:300]
        for f in files
        if f.stat().st_size
    )


@pytest.mark.parametrize("count", [9, 10])
def test_many_short_kernels_of_other_libraries_share_a_row(tmp_path, monkeypatch, count):
    kernels = [Kernel("big_gemm", 1, 1e-3), kernel("our_short_one", 1e-6)]
    kernels += [Kernel(f"tiny_{n}", 2, 1e-6) for n in range(count)]
    monkeypatch.setattr(histories, "_trace", lambda case, factor: Trace(case, kernels=kernels))
    text = Site(made_up(tmp_path, 2).measure(range(2)).root).text("ops/bench_norm.Norm.html")
    assert "big_gemm" in text
    assert "our_short_one" in text
    assert ("tiny_3" in text, "10 others, each under 1% 20 10" in text) == (count < 10, count == 10)


def test_the_same_results_give_the_same_bytes(project):
    assert Site(project.root).files() == Site(project.root).files()


BAD_FILES = {
    "Unterminated string": lambda path: path.write_text(path.read_text()[:50]),
    "its format is 3": lambda path: edit(path, version=3),
    "not a file of asv's": lambda path: path.write_text("[1, 2]"),
    "no commit and date": lambda path: edit(path, date=float("nan")),
    "3 values for 1 cases": lambda path: edit(path, results={"a": [[1, 2, 3], []]}),
    "limit of 100,000": lambda path: edit(path, results={"a": [None, [[1, 2, 3, 4]] * 30]}),
    "the limit is 32 MiB": lambda path: os.truncate(path, 100 * MOST_BYTES),
    "not a plain file": lambda path: path.unlink() or os.mkfifo(path),
    "RecursionError": lambda path: path.write_text("[" * 100_000),
}


@pytest.mark.parametrize("why", BAD_FILES)
def test_a_bad_result_is_named_and_skipped(project, capsys, why):
    BAD_FILES[why](file_of(project, 3))
    site = Site(project.root)
    for text in (capsys.readouterr().err, site.text()):
        assert re.search(rf"Skipped Made-up-GPU/{file_of(project, 3).name}: .*{why}", text)
    assert (site.verdict, len(site.json("index.json")["revision_to_hash"])) == ("Healthy", 7)


BAD_JOURNALS = {
    "is in format 9": lambda text: text + '{"format": 9}\n',
    "damaged line": lambda text: text.replace('"registers": 96', '"registers": "many"'),
    "make no sense": lambda text: text.replace('"eager"', '"other"'),
}


@pytest.mark.parametrize("why", BAD_JOURNALS)
def test_a_bad_journal_costs_only_its_details(project, capsys, why):
    journal = file_of(project, 7, ".runs.jsonl")
    journal.write_text(BAD_JOURNALS[why](journal.read_text()))
    site = Site(project.root)
    assert re.search(rf"{project.commits[7][:8]}-env.*{why}", capsys.readouterr().err)
    assert (site.verdict, len(site.json("index.json")["revision_to_hash"])) == ("Healthy", 8)


def test_a_copy_of_a_result_is_not_a_second_point(project, capsys):
    file_of(project, 3, " (1).json").write_text(file_of(project, 3).read_text())
    Site(project.root)
    assert "(1).json: " in capsys.readouterr().err


def test_results_need_no_list_of_benchmarks(tmp_path):
    made_up(tmp_path, 12).measure(range(12), slower_from(8), journals=False)
    (tmp_path / "results/benchmarks.json").unlink()
    site = Site(tmp_path)
    assert site.verdict == "Regressed"
    assert site.json("index.json")["benchmarks"]["bench_norm.Norm.time_call"]["params"] == [
        ["1", "64"]
    ]


def test_nothing_readable_leaves_the_old_site(project, capsys):
    site = Site(project.root)
    before = site.files()
    for number in range(8):
        file_of(project, number).write_text("{")
    assert main(["site", str(project.root / "results"), "--out", str(site.path)]) == 2
    assert "No result could be read" in capsys.readouterr().err
    assert site.files() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "is not a folder"),
        ("results/Made-up-GPU", "did you mean"),
        ("docs", "expected the results of an asv project"),
        ("results --out .", "holds the results"),
        ("results --out docs", "not a published site"),
        ("results --out asv.conf.json", "not a published site"),
        ("results --commit-url javascript:alert(1)//", "expected https"),
        ("results --site-url example.invalid", "expected the site's address"),
        ("results --repo /", "not a git repository"),
    ],
)
def test_a_mistake_is_named_and_costs_nothing(project, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(project.root)
    Path("docs").mkdir()
    Path("docs/index.html").write_text("Our benchmarks run on airspeed velocity.")
    before = sorted(Path().rglob("*"))
    assert main(["site", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert sorted(Path().rglob("*")) == before


def test_a_pages_checkout_survives_publishing_and_a_kill_in_the_swap(project):
    site = Site(project.root)
    (site.path / ".git").mkdir()
    (site.path / "CNAME").write_text("example.invalid")
    site.path.rename(project.root / ".html.old")
    Site(project.root)
    assert (site.path / ".git").is_dir()
    assert (site.path / "CNAME").read_text() == "example.invalid"
    assert not list(project.root.glob(".html*"))


@pytest.mark.parametrize("manifest", [True, False])
def test_publishing_deletes_only_what_it_wrote(project, manifest):
    site = Site(project.root)
    mine = ["notes.md", "ops/mine.html", "blog/2026/post.html", "graphs/mine.png", ".hidden"]
    for name in mine:
        (site.path / name).parent.mkdir(parents=True, exist_ok=True)
        (site.path / name).write_text("Mine")
    (site.path / "empty").mkdir()
    (site.path / "link").symlink_to("ops")
    if not manifest:
        (site.path / ".published").unlink()
    for path in (project.root / "results").rglob("*.json*"):
        path.write_text(path.read_text().replace("bench_norm", "bench_other"))
    Site(project.root)
    assert [(site.path / name).read_text() for name in mine] == ["Mine"] * len(mine)
    assert (site.path / "empty").is_dir() and (site.path / "link").is_symlink()
    assert not list(site.path.rglob("*bench_norm*"))


def test_a_users_file_under_a_name_that_the_site_needs_stops_it(project, capsys):
    site = Site(project.root)
    (site.path / "ops/bench_moe.Moe.html").write_text("Mine")
    before, project.suites = site.files(), {"bench_moe.Moe": {"M": [1]}}
    project.measure([7], machine="Other")
    assert main(["site", str(project.root), "--out", str(site.path)]) == 2
    assert "bench_moe.Moe.html, and needs that name" in capsys.readouterr().err
    assert site.files() == before


def test_the_front_page_does_not_grow_with_the_regressions(tmp_path):
    project = made_up(tmp_path, 40, {f"bench_{n}.Op": {"rows": [n]} for n in range(30)})
    project.measure(range(40), lambda n, case: 1 + (n > 4 + case.params["rows"]), journals=False)
    site = Site(tmp_path)
    assert (site.text().count("Measured before"), len(site.feed())) == (5, 30)
    assert site.text("changes.html").count("Measured before") == 30


@pytest.mark.parametrize(
    ("remote", "url"),
    [
        ("git@github.com:a/b.git", "https://github.com/a/b/commit/"),
        ("https://user:secret@gitlab.com/a/b", "https://gitlab.com/a/b/-/commit/"),
        ("/srv/git/b.git", ""),
    ],
)
def test_commit_links_follow_the_remote_without_its_secrets(project, remote, url):
    repository = Repository(project.root)
    repository.git("remote", "add", "origin", remote)
    assert commit_url("javascript:alert(1)", repository) == url
