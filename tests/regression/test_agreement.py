"""On generated histories, no command contradicts another about any two commits."""

import itertools
import random

import pytest

from kernelzoo_bench.asv.project import load_project
from kernelzoo_bench.asv.sources import source_of
from kernelzoo_bench.regression.history.source import load
from kernelzoo_bench.regression.triage.suspects import ends, open_suspects
from kernelzoo_bench.site.verdicts import LETTERS

from ..made_up import Simulated, report
from ..site.sites import Site, made_up, read_data
from .stored import comparer, history, outcomes

COMMITS = 12
DEFINITE = {"slower", "faster", "unchanged"}


def generated(root, seed):
    """Steps of 6% or more that come and go, on cards that differ by up to 2%."""
    draw = random.Random(seed)
    project = made_up(root, COMMITS, {"bench_norm.Norm": {"rows": [64]}})
    project.noise, project.draw = 0.002, draw
    levels = [1.0]
    for _ in range(COMMITS - 1):
        levels.append(draw.choice([1, 1.06, 1.2, 1.5]) if draw.random() < 0.3 else levels[-1])
    card = "a"
    for number in range(COMMITS):
        card = draw.choice("abc") if draw.random() < 0.3 else card
        speed = {"a": 1, "b": 1.01, "c": 0.99}[card]
        project.measure([number], lambda n, case: levels[n], card=card, speed=speed)
    return project, levels


def site_verdicts(site):
    (file,) = site.path.glob("data/*/*.js")
    key, data = read_data(file)
    (version,) = data["cases"][0]["figures"][0]["versions"]
    words = {letter: word for word, letter in LETTERS.items()}

    def verdict(base, head):
        old, new = (
            next(n for n, (start, end, _) in enumerate(version["levels"]) if start <= at <= end)
            for at in (base, head)
        )
        start, letters = version["verdicts"][key.partition("/")[0]][new]
        return "unchanged" if old == new else words[letters[old - start]]

    return verdict


@pytest.mark.parametrize("seed", range(8))
def test_all_the_commands_agree(tmp_path, seed):
    project, levels = generated(tmp_path, seed)
    site, compare = Site(tmp_path), comparer(project)
    on_the_site, number = site_verdicts(site), project.commits.index
    code, changes = history(tmp_path)
    steps = {
        (number(c["last_before"]), number(c["first_after"])): c["outcome"]
        for c in changes
        if c["figure"] == "device_time"
    }
    checks = {
        ratio: report(Simulated(ratio=ratio, luck=0.002)).comparisons[0].outcome
        for ratio in {new / old for old, new in itertools.product(levels, repeat=2)}
    }
    pairs = [*itertools.pairwise(range(COMMITS)), (0, COMMITS - 1), (COMMITS - 1, 2), (3, 8)]
    for base, head in pairs:
        (compared,) = outcomes(compare(base, head))
        answers = {compared, on_the_site(base, head), checks[levels[head] / levels[base]]}
        if head == base + 1:
            answers.add(steps.get((base, head), "unchanged").replace("recovered", "slower"))
        assert len(answers & DEFINITE) == 1, (base, head, answers)
        if levels[base] != levels[head] and abs(levels[head] / levels[base] - 1) > 0.1:
            assert len(answers) == 1, (base, head, answers)

    standing = {own for own, outcome in steps.items() if outcome == "slower"}
    assert bool(standing) == bool(code) == (site.verdict != "Healthy")
    source = source_of(load_project(tmp_path / "asv.conf.json"))
    (track,) = load(source).tracks
    watched = {tuple(map(number, ends(group))) for group in open_suspects(track, source.waivers)}
    assert standing <= watched <= steps.keys()
