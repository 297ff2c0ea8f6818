from dataclasses import replace

from kernelzoo_bench.report import tables
from kernelzoo_bench.report.bench import as_markdown
from kernelzoo_bench.report.markup import plain
from kernelzoo_bench.schema.records import CardState
from kernelzoo_bench.schema.timing_warnings import run_warnings

from ..made_up import CONDITIONS, measured


def test_the_table_holds_the_derived_metrics():
    first, second = measured(1, ours=2, eager=9, a=8, b=3), measured(2, ours=2, eager=9, a=2, b=3)
    (table,) = tables.tables([first, second])
    cells = dict(zip(table.header, table.rows[0], strict=True))
    shown = [cells[c] for c in ("speedup", "vs peer", "rate", "of ceiling", "host / add_")]
    assert shown == ["4.50×", "1.50×", "1500 GB/s", "50.0%", "2.00×"]
    assert cells["host speedup"] == "1.00×"
    assert table.notes[0] == "Geometric mean speedup over a: all 2.00× (worst 1.00×)"


def test_a_busy_or_throttled_card_is_reported():
    case = measured(ours=1)
    assert run_warnings(CONDITIONS, [case]) == []
    loaded = replace(CONDITIONS, card=CardState(utilization_percent=80))
    assert "busy" in run_warnings(loaded, [])[0]
    disturbed = replace(case, card=CardState(other_processes=2, throttling=["power cap"]))
    busy, throttled = run_warnings(CONDITIONS, [case, disturbed])
    assert "2 other" in busy
    assert "power cap" in throttled


def test_a_compilers_colours_are_dropped():
    assert plain("\x1b[91m\x1b[1merror:\x1b[0m bad\x1b[2J") == "error: bad [2J"


def test_markdown_keeps_text_as_text():
    case = replace(measured(rows="a|<b>", ours=1, eager=1), absent_peers={"x": "[y](z)\n# *no*"})
    text = as_markdown(CONDITIONS, [case])
    assert r"a\|\<b\>" in text
    assert r"\[y\](z) # \*no\*" in text
