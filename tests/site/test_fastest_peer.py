"""A run that lacks the fastest peer does not raise the lead that the site shows."""

import json
import re

from kernelzoo_bench.store.journal import SUFFIX

from ..regression.stored import rewrite
from .sites import Site, made_up, slower_from

OP = "ops/bench_norm.Norm.html"


def without_the_rival(tmp_path, slowdown):
    project = made_up(tmp_path, 4).measure(range(4), slowdown)

    def weaker(text):
        lines = [json.loads(line) for line in text.splitlines()]
        for timings in (line["case"]["timings"] for line in lines if "case" in line):
            del timings["rival"]
            timings["weak"] = timings["eager"]
        return "".join(json.dumps(line) + "\n" for line in lines)

    rewrite(project, 3, SUFFIX, weaker)
    return project.commits[2][:8], Site(tmp_path)


def test_the_lead_stays_over_that_peer_and_names_its_commit(tmp_path):
    commit, site = without_the_rival(tmp_path, lambda number, case: 1)
    assert f"For 2 cases, the speedup over the fastest peer is from {commit}." in site.text()
    assert f"From turns with ours at {commit}, where ours was as fast: rival" in site.text(OP)
    lead = re.search(r"Over the fastest peer ([\d.]+)×.*?\((\w+)\)", site.text(OP))
    assert (round(float(lead[1]), 1), lead[2]) == (1.5, "rival")


def test_turns_from_before_a_step_are_not_shown(tmp_path):
    _, site = without_the_rival(tmp_path, slower_from(3))
    assert "rival" not in site.text(OP) and "(weak)" in site.text(OP)
