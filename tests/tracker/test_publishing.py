import json
import re

from ..toys import DOUBLE, Project


def test_only_a_falling_speedup_is_a_regression(plain):
    commits = [plain.commit(speedup=speedup) for speedup in [2] * 3 + [4] * 3 + [3] * 3]
    plain.asv("run", "ALL")
    plain.asv("publish")
    site = plain.root / "html"
    ((name, *_, last, best, jumps),) = json.loads((site / "regressions.json").read_text())[
        "regressions"
    ]
    assert (name, round(last), round(best), len(jumps)) == ("bench.track_speedup", 3, 4, 1)
    feed = (site / "regressions.xml").read_text()
    assert commits[6][:8] in feed
    assert commits[3][:8] not in feed


def test_the_front_page_shows_a_feature_branch_and_keeps_text_as_text(kernels):
    kernels.commit(DOUBLE)
    kernels.git("checkout", "-b", "feature")
    commit = kernels.commit(DOUBLE, subject="<script>alert(1)</script> & more")
    kernels.asv("run", "HEAD", "-b", "track_latency")
    kernels.asv("publish")
    page = (kernels.root / "html/index.html").read_text()
    assert commit[:8] in page
    assert "&lt;script&gt;alert(1)&lt;/script&gt; &amp; more" in page
    assert "No GPU" in page
    assert "Skipped: toy has no triple" in page
    assert "http" not in page
    assert (kernels.root / "html/asv.html").exists()
    assert list(kernels.root.glob("html/graphs/*/branch-feature/**/*track_latency.json"))


def test_a_partial_run_hides_no_suite_from_the_front_page(kernels):
    older = kernels.commit(DOUBLE)
    kernels.asv("run", "HEAD", "-b", "Triple.track_latency")
    kernels.commit(DOUBLE + "\n# Changed.\n")
    kernels.asv("run", "HEAD", "-b", "Double.track_latency")
    kernels.asv("publish")
    page = (kernels.root / "html/index.html").read_text()
    assert "Skipped: toy has no triple" in page
    assert re.findall(r"Last measured at commit (\w+)", page) == [older[:8]]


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


def test_the_feed_discounts_the_hosts_clock_as_compare_does(tmp_path):
    benchmarks = """
        import toy

        def track_device_time(): return 1.2 if toy.COST > 1 else 1
        def track_wait(): return 1.4 if toy.COST > 1 else 1
        def track_host_time(): return toy.COST
        def track_host_ratio(): return toy.COST / toy.BASELINE

        track_wait.host_clock = track_host_time.host_clock = track_host_ratio.host_clock = True
        track_host_time.witness = "track_host_ratio"
    """
    project = Project(tmp_path, benchmarks)

    def reported_after(cost, baseline):
        for _ in range(2):
            project.commit(f"BASELINE = {baseline}", cost=cost)
        project.asv("run", "NEW")
        project.asv("publish")
        feed = (project.root / "html/regressions.xml").read_text()
        return set(re.findall(r"% bench.track_(\w+)</title>", feed))

    assert reported_after(cost=1, baseline=1) == set()
    assert reported_after(cost=2, baseline=2) == {"device_time"}
    assert reported_after(cost=4, baseline=2) == {"device_time", "host_ratio"}
