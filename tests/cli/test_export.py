"""`kernelzoo export`, and importing what it wrote."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from kernelzoo_bench.cli.main import main
from kernelzoo_bench.store.exchange import exporting

from ..regression.stored import comparer, history, history_text
from ..site.sites import made_up

ROOT = Path(__file__).parents[2]


def there_and_back(root, name):
    assert main(["export", str(root / "results"), "-o", str(root / name)]) == 0
    shutil.rmtree(root / "results")
    assert main(["import", str(root / name), "--results", str(root / "results")]) == 0


def changed(number, case):
    if case.params["rows"] == 1:
        return None if number == 11 else 1
    return 1.04 if number < 3 else 1.3 if number >= 7 else 1


@pytest.mark.parametrize("name", ["all.csv", "all.jsonl"])
@pytest.mark.parametrize("journals", [True, False])
def test_the_verdicts_survive_an_export(tmp_path, name, journals):
    project = made_up(tmp_path, 12)
    project.measure(range(9), changed, journals=journals)
    project.measure(range(9, 12), changed, journals=journals, card="second", speed=1.02)

    def verdicts():
        compare = comparer(project)
        rows = [row for pair in ((2, 3), (6, 7), (8, 9), (0, 11)) for row in compare(*pair).rows]
        return history_text(tmp_path, "--format=json"), [row.outcome for row in rows]

    before = verdicts()
    assert {"slower", "unchanged"} <= set(before[1]) and before[0][0] == 1
    there_and_back(tmp_path, name)
    assert verdicts() == before


@pytest.mark.thorough
def test_the_verdicts_on_our_own_results_survive_an_export(tmp_path):
    shutil.copytree(ROOT / "results", tmp_path / "results")

    def changes():
        return sorted(map(json.dumps, history(tmp_path)[1]))

    before = changes()
    there_and_back(tmp_path, "all.csv")
    assert before and changes() == before


def test_a_row_holds_one_value_and_a_name_stays_text(tmp_path, capsys):
    name = '=HYPERLINK("a").Norm'
    project = made_up(tmp_path, 2, {name: {"rows": [1, 64], "kind": ["-x"]}})
    project.measure([0, 1], journals=False)
    assert main(["export", str(tmp_path / "results"), "-b", "64"]) == 0
    first, second = csv.DictReader(capsys.readouterr().out.splitlines())
    assert [first["commit"], second["commit"]] == project.commits
    assert (first["name"], first["unit"]) == (f"'{name}.time_call", "seconds")
    assert json.loads(first["parameters"]) == {"rows": 64, "kind": "-x"}
    assert float(first["value"]) == pytest.approx(1.1 * 1.64e-6, rel=0.02)
    there_and_back(tmp_path, "all.csv")
    capsys.readouterr()
    assert main(["export", str(tmp_path / "results"), "--format=jsonl"]) == 0
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [row["name"] for row in rows] == [f"{name}.time_call"] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "32 rows, and the limit is 10"),
        (["-b", "Other"], "No stored result matches"),
        (["-m", "other"], "has no such machine"),
    ],
)
def test_a_refusal_leaves_the_last_export(tmp_path, capsys, monkeypatch, options, message):
    monkeypatch.setattr(exporting, "MOST_ROWS", 10)
    made_up(tmp_path, 2).measure([0, 1])
    (out := tmp_path / "all.csv").write_text("last")
    assert main(["export", str(tmp_path / "results"), "-o", str(out), *options]) == 2
    assert message in capsys.readouterr().err
    assert out.read_text() == "last"
