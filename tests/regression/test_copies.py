"""A copied result is no second run."""

import json

from kernelzoo_bench.store.journal import Journal

from ..site.sites import Site, made_up, read_data, slower_from
from .stored import comparer, history, outcomes


def copy(project, origin, *numbers):
    (file,) = project.root.glob(f"results/*/{project.commits[origin][:8]}-env.json")
    data, journal = json.loads(file.read_text()), Journal.beside(file).path
    lines = journal.read_text().replace('"package_digest": null', '"package_digest": "same"')
    journal.write_text(lines)
    for number in numbers:
        commit = project.commits[number]
        own = file.with_name(f"{commit[:8]}-env.json")
        own.write_text(json.dumps(data | {"commit_hash": commit, "date": data["date"] + number}))
        marked = lines.replace('"copied_from": null', f'"copied_from": "{file.name[:8]}"')
        Journal.beside(own).path.write_text(marked)


def test_copies_do_not_make_a_series_long_enough_to_judge(tmp_path):
    copy(made_up(tmp_path, 8).measure([0]), 0, *range(1, 8))
    assert Site(tmp_path).verdict == "Too few runs to judge"


def test_copies_do_not_confirm_a_suspected_regression(tmp_path):
    project = made_up(tmp_path, 12).measure(range(7), slower_from(6))
    copy(project, 6, *range(7, 12))
    assert Site(tmp_path).verdict == "Suspected regression"
    assert outcomes(comparer(project)(5, 11)) == {"slower"}
    assert outcomes(comparer(project)(6, 11)) == {"unchanged"}


def test_a_revert_ends_a_regression_with_the_figures_from_before_it(tmp_path):
    project = made_up(tmp_path, 10).measure(range(9), slower_from(6))
    assert history(tmp_path)[0] == 1
    copy(project, 5, 9)
    assert history(tmp_path)[0] == 0
    assert outcomes(comparer(project)(8, 9)) == {"faster"}


def test_the_pages_judge_a_copy_and_name_its_origin(tmp_path):
    project = made_up(tmp_path, 4).measure(range(3), slower_from(2))
    copy(project, 2, 3)
    site = Site(tmp_path)
    (script,) = site.path.glob("data/*/*.js")
    _, data = read_data(script)
    (version,) = data["cases"][0]["figures"][0]["versions"]
    assert [level[:2] for level in version["levels"]] == [[0, 1], [2, 3]]
    assert "merged" not in version
    assert f"the figures of {project.commits[2][:8]}" in data["cases"][0]["cards"][-1][1]
