import json
from dataclasses import replace
from pathlib import Path

import pytest
from asv.results import Results

from kernelzoo_bench.cli.formats import as_markdown
from kernelzoo_bench.history import figures, tables
from kernelzoo_bench.history.journal import SUFFIX, Journal, JournalError
from kernelzoo_bench.history.records import (
    CardState,
    CaseId,
    Conditions,
    Measurement,
    Timing,
)

CONDITIONS = Conditions("2026-01-01T00:00:00+00:00", "A GPU", "A CPU", {}, card=CardState())


def measured(rows=1, **microseconds):
    timings = {n: Timing([t * 1e-6] * 3, [8e-6] * 3, 0, 1e-3) for n, t in microseconds.items()}
    return Measurement(
        CaseId("toy.Op", {"rows": rows}, "1"),
        "ok",
        timings=timings,
        bytes_moved=3_000_000,
        floor_seconds=1e-6,
        native_call_seconds=[4e-6] * 3,
        card=CardState(),
    )


def test_the_table_holds_the_derived_figures():
    first, second = measured(1, ours=2, eager=9, a=8, b=3), measured(2, ours=2, eager=9, a=2, b=3)
    (table,) = tables.tables([first, second])
    cells = dict(zip(table.header, table.rows[0], strict=True))
    shown = [cells[c] for c in ("speedup", "vs peer", "rate", "of ceiling", "host / add_")]
    assert shown == ["4.50×", "1.50×", "1500 GB/s", "50.0%", "2.00×"]
    assert cells["host speedup"] == "1.00×"
    assert table.notes[0] == "Geometric mean speedup over a: all 2.00× (worst 1.00×)"


def test_a_busy_or_throttled_card_is_reported():
    case = measured(ours=1)
    assert figures.doubts(CONDITIONS, [case]) == []
    loaded = replace(CONDITIONS, card=CardState(utilization_percent=80))
    assert "busy" in figures.doubts(loaded, [])[0]
    disturbed = replace(case, card=CardState(other_processes=2, throttling=["power cap"]))
    busy, throttled = figures.doubts(CONDITIONS, [case, disturbed])
    assert "2 other" in busy
    assert "power cap" in throttled


def test_markdown_keeps_text_as_text():
    case = replace(measured(rows="a|<b>", ours=1, eager=1), absent_peers={"x": "[y](z)\n# *no*"})
    text = as_markdown(CONDITIONS, [case])
    assert r"a\|\<b\>" in text
    assert r"\[y\](z) # \*no\*" in text


def test_a_torn_journal_line_costs_only_itself(tmp_path):
    journal, first, second = Journal(tmp_path / "j"), measured(1, ours=1), measured(2, ours=1)
    journal.add_run(CONDITIONS)
    journal.add_case(first)
    journal.mark_stored([str(first.case)])
    with journal.path.open("a") as file:
        file.write('{"format":1,"case":{"ca')
    journal.add_case(second)
    contents = journal.read()
    assert (contents.conditions, list(contents.cases.values())) == (CONDITIONS, [first, second])
    assert (contents.pending, contents.unreadable_lines) == ({str(second.case)}, [4])


def test_a_newer_journal_is_refused_not_misread(tmp_path):
    (tmp_path / "j").write_text(json.dumps({"format": 2, "case": {}}))
    with pytest.raises(JournalError, match="upgrade kernelzoo"):
        Journal(tmp_path / "j").read()


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "results").glob(f"NVIDIA*/*{SUFFIX}")), ids=str
)
def test_the_stored_history_opens_whole(path):
    contents = Journal(path).read()
    results = Results.load(str(path).removesuffix(SUFFIX) + ".json")
    assert not contents.unreadable_lines
    assert contents.conditions.device == results.params["device"]
    suites = {name.rpartition(".")[0] for name in results.get_all_result_keys()}
    assert {table.title for table in tables.tables(list(contents.cases.values()))} == suites
