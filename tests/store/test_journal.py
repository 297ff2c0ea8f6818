import json
from dataclasses import replace
from pathlib import Path

import pytest
from asv.results import Results

from kernelzoo_bench.report import tables
from kernelzoo_bench.schema.records import PeerTurns
from kernelzoo_bench.store.journal import SUFFIX, Journal
from kernelzoo_bench.store.jsonl import JournalError

from ..made_up import CONDITIONS, measured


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


def test_a_condensed_journal_keeps_the_quartiles_of_every_timing(tmp_path):
    journal, case = Journal(tmp_path / "j"), measured(1, ours=1)
    ours = replace(case.timings["ours"], latency_seconds=[5.0, 1.0, 4.0, 2.0, 3.0])
    turns = PeerTurns("", {"ours": ours}, alone=ours)
    journal.add_case(replace(case, timings={"ours": ours}, peer_turns=turns))
    (own,) = journal.read(condensed=True).cases.values()
    timings = own.timings["ours"], own.peer_turns.timings["ours"], own.peer_turns.alone
    assert [timing.latency_seconds for timing in timings] == [[2.0, 3.0, 4.0]] * 3
