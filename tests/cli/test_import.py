"""`kernelzoo import`: other tools' reports, and tables as people save them."""

import csv
import json
import re
from datetime import UTC, datetime

import pytest

from kernelzoo_bench.cli.main import main
from kernelzoo_bench.store.exchange import cells, reading, tables
from kernelzoo_bench.store.results import read_results

from ..made_up import outside_data
from ..regression.stored import history
from ..site.sites import Site
from ..toys import Project

ONE = ("--commit", "abcdef12", "--date", "2026-01-31")
TABLE = """commit,date,name,parameters,value,unit,direction
aaaaaaa1,2026-01-30,norm,rows=512,1234.5,us,lower
aaaaaaa1,2026-01-30,copy,,2.5,GB/s,higher
bbbbbbb2,2026-01-31,norm,rows=512,0.75,ms,lower
"""
IN_TABLE = {
    ("aaaaaaa1", "norm", "512"): 1234.5e-6,
    ("aaaaaaa1", "copy"): 2.5,
    ("bbbbbbb2", "norm", "512"): 0.75e-3,
}


class Importer:
    def __init__(self, root, capsys):
        self.root, self.folder, self.capsys = root, root / "results", capsys

    def __call__(self, content, *options, name="in.csv", code=0):
        text = json.dumps(content) if isinstance(content, dict) else content
        (self.root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        assert main(["import", name, "--results", "results", *options]) == code
        return "".join(self.capsys.readouterr())

    def values(self):
        return {
            (result.commit, key.benchmark, *key.params): value
            for key, series in read_results(self.folder).series.items()
            for result, value in series.items()
        }

    def files(self):
        found = [path for path in self.folder.rglob("*") if path.is_file()]
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in found}


@pytest.fixture
def imports(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERNELZOO_MACHINE", "here")
    return Importer(tmp_path, capsys)


def test_pytest_benchmark(imports):
    def entry(test, params, median):
        stats = {"median": median, "q1": median * 0.9, "q3": median * 1.1, "mean": 9}
        name = f"tests/test_a.py::{test}"
        return {"fullname": name, "params": params, "param": "first", "stats": stats}

    report = {
        "machine_info": {},
        "commit_info": {"id": "abcdef12", "time": "2026-01-31T12:00:00+01:00", "dirty": False},
        "benchmarks": [
            entry("test_sum[8-a::b]", {"n": 8, "kind": "a::b"}, 1e-6),
            entry("Norm::test_call[first]", {"f": "UNSERIALIZABLE[<function f at 0x7f>]"}, 2e-6),
        ],
    }
    imports(report)
    assert imports.values() == {
        ("abcdef12", "tests.test_a.test_sum", "8", "'a::b'"): 1e-6,
        ("abcdef12", "tests.test_a.Norm.test_call", "'first'"): 2e-6,
    }
    report["commit_info"]["dirty"] = True
    assert "changed working tree; give --commit" in imports(report, code=2)


def test_google_benchmark(imports):
    def entry(run, time, **more):
        usual = {"name": run, "run_name": run, "run_type": "iteration", "time_unit": "us"}
        return usual | {"real_time": time, "cpu_time": 1} | more

    def aggregate(run, time, kind):
        return entry(run, time, name=f"{run}_{kind}", run_type="aggregate", aggregate_name=kind)

    entries = [
        *(entry("Sum<a/b>/8/threads:2", time) for time in (3, 4, 50)),
        aggregate("Sum<a/b>/8/threads:2", 19, "mean"),
        *(aggregate("Copy", time, kind) for time, kind in ((7, "mean"), (6, "median"))),
        {"name": "Sum_BigO", "run_name": "Sum", "run_type": "aggregate", "aggregate_name": "BigO"},
        entry("Broken", 0, error_occurred=True),
        entry("Skipped", 0, skipped=True),
    ]
    assert "cpu_time and counters are not" in imports({"context": {}, "benchmarks": entries}, *ONE)
    assert imports.values() == {
        ("abcdef12", "Sum<a/b>", "8", "2"): pytest.approx(4e-6),
        ("abcdef12", "Copy"): pytest.approx(6e-6),
        ("abcdef12", "Broken"): None,
    }


def test_nvbench_has_a_machine_for_each_kind_of_card(imports):
    def state(device, size, seconds):
        data = [{"name": "value", "type": "float64", "value": str(seconds)}]
        return {
            "name": f"Device={device} Size={size}",
            "device": device,
            "axis_values": [{"name": "Size", "type": "int64", "value": str(size)}],
            "summaries": seconds and [{"tag": "nv/cold/time/gpu/mean", "data": data}],
            "is_skipped": not seconds,
        }

    report = {
        "devices": [{"id": 0, "name": "Card A"}, {"id": 1, "name": "Card B"}],
        "benchmarks": [{"name": "copy", "states": [state(0, 8, 1e-5), state(1, 16, 2e-5)]}],
    }
    report["benchmarks"][0]["states"].append(state(0, 32, None))
    assert "several machines" in imports(report, *ONE, "-m", "one", code=2)
    assert "on Card-A, Card-B" in imports(report, *ONE)
    assert imports.values() == {("abcdef12", "copy", "8"): 1e-5, ("abcdef12", "copy", "16"): 2e-5}


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("N,Triton (ms),Torch (ms)", ""),
        ("N,Triton (Latency (ms)),Torch (Latency (ms))", ""),
        ("N,Triton,Torch", "--format perf-report --param N --unit ms"),
    ],
)
def test_perf_report(imports, header, options):
    imports(
        f"{header}\n4096.000000,0.500000,2.000000\nOn the old card\n",
        *ONE,
        *options.split(),
        name="add.csv",
    )
    assert imports.values() == {
        ("abcdef12", "add", "4096", "'Triton'"): 5e-4,
        ("abcdef12", "add", "4096", "'Torch'"): 2e-3,
    }


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", ", "),
        TABLE.replace(",", ";").replace(".", ","),
        TABLE.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
        TABLE.replace("1234.5", '"1,234.5"'),
        "Nightly results, week 5\n\n" + TABLE.replace("\n", "\n,,,,,,\n"),
        TABLE.replace("commit,date,name", "Commit Hash,DATE,Benchmark").replace("lower", "Lower"),
        TABLE.replace("aaaaaaa1", "AAAAAAA1").replace(",ms", ",MS").replace(",us", ",µs"),
        re.sub(r"2026-01-(\d\d)", r"\1.01.2026", TABLE),
        re.sub(r"2026-01-(\d\d)", r"1/\1/2026", TABLE),
        re.sub(r"2026-01-(\d\d)", r"\1 Jan 2026", TABLE),
        TABLE.replace("rows=512", '"{""rows"": 512.0}"'),
        TABLE + TABLE,
    ],
    ids=range(15),
)
def test_a_table_reads_the_same_however_it_was_saved(imports, text):
    imports(text)
    assert imports.values() == IN_TABLE
    results = read_results(imports.folder)
    days = sorted(datetime.fromtimestamp(own.date_ms / 1000, UTC) for own in results.results)
    assert days == [datetime(2026, 1, day, tzinfo=UTC) for day in (30, 31)]
    traits = {name: (t["unit"], t["higher_is_better"]) for name, t in results.benchmarks.items()}
    assert traits == {"norm": ("seconds", False), "copy": ("GB/s", True)}


def test_importing_twice_changes_nothing_and_another_value_needs_asking(imports):
    assert "3 new" in imports(TABLE)
    before = imports.files()
    assert "0 new, 0 replaced, 3 there already" in imports(TABLE)
    other = TABLE.replace("0.75", "0.8")
    assert "line 4: norm is stored for this commit already" in imports(other, code=2)
    assert imports.files() == before
    imports(other.replace("rows=512,1234.5", "rows=64,1"), "--replace")
    added = {("bbbbbbb2", "norm", "512"): 0.8e-3, ("aaaaaaa1", "norm", "64"): 1e-6}
    assert imports.values() == IN_TABLE | added


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("ccccccc3,2026-02-01,norm,rows=512,fast,ms,lower", "value is 'fast'; expected a number"),
        ("ccccccc3,2026-02-01,norm,rows=512,1e999,ms,lower", "expected a number"),
        ("ccccccc3,2026-02-01,norm,rows=512,0,75,ms,lower", "8 cells under 7 headings"),
        ("ccccccc3,02/03/2026,norm,rows=512,1,ms,lower", "either way round"),
        ("ccccccc3,March,norm,rows=512,1,ms,lower", "expected a date"),
        ("ccccccc3,,norm,rows=512,1,ms,lower", "needs a date column or --date"),
        ("nightly,2026-02-01,norm,rows=512,1,ms,lower", "neither in the repository nor a hash"),
        ("ccccccc3,2026-02-01,,rows=512,1,ms,lower", "it has no name"),
        ("ccccccc3,2026-02-01,norm,rows=512,1,,lower", "it has no unit"),
        ("ccccccc3,2026-02-01,norm,rows=512,1,MB,lower", "elsewhere norm is in seconds"),
        ("ccccccc3,2026-02-01,norm,cols=512,1,ms,lower", "without the parameter cols"),
        ("ccccccc3,2026-02-01,norm,rows=512,1,ms,sideways", 'expected "lower" or "higher"'),
        ("ccccccc3,2026-02-01,score,,1,points,", "is more or less points better?"),
        ("bbbbbbb2,2026-01-31,norm,rows=512,9,ms,lower", "give --median for repeats"),
        ("ccccccc3,2026-02-01,norm,rows=512,1,\udcb5s,lower", "not UTF-8"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_written(imports, row, message):
    imports(TABLE.replace("aaaaaaa1", "ddddddd4").replace("bbbbbbb2", "eeeeeee5"))
    before = imports.files()
    said = imports(f"{TABLE}{row}\n".encode(errors="surrogateescape"), code=2)
    assert "in.csv, line 5: " in said and message in said
    assert imports.files() == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("name,value\n", "holds no results"),
        ('{"context": {},\n"benchmarks": [', "line 2: not JSON"),
        ('{"context": {}, "benchmarks": [{"name": "a"}]}', "entry 1 has no 'real_time'"),
        ('{"a": 1}', "not a report of pytest-benchmark"),
        ("name;value;unit\na;1.234;ms\n", "line 2: value is '1.234'; it could be a fraction or"),
        ('name,value,unit\na,"1,234",ms\n', "choose with --decimal"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(imports, text, message):
    assert message in imports(text, *ONE, code=2)
    assert not imports.folder.exists()


def test_the_limits_are_stated(imports, monkeypatch):
    monkeypatch.setattr(tables, "MOST_ROWS", 10)
    assert "the limit of 10" in imports(TABLE * 20, code=2)
    monkeypatch.setattr(reading, "MOST_FILE_BYTES", 1 << 20)
    assert "has 2 MiB, and the limit is 1 MiB" in imports("a" * (2 << 20), code=2)


def test_other_headings_repeats_and_unused_columns(imports):
    text = "Kernel,Mode,p50,Rows,Who\nnorm,fwd,1,8,a\nnorm,fwd,2,8,b\nnorm,fwd,9,8,c\n"
    columns = "--column name=kernel --column name=mode --column value=P50 --param rows"
    assert "not used: Who" in imports(text, *ONE, *columns.split(), "--unit", "s", "--median")
    assert imports.values() == {("abcdef12", "norm.fwd", "8"): 2}


def test_combinations_that_were_never_measured_are_not_exported(imports, capsys):
    imports("M,N,Triton (ms)\n1,2,5\n3,4,6\n", *ONE)
    assert main(["export", "results"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 3


def test_a_name_cannot_lead_out_of_the_folder(imports):
    imports("name,value,unit,machine,environment\na,1,s,../../up,/etc/x\n", *ONE)
    (file,) = imports.root.rglob("abcdef12*")
    assert file.parent.parent == imports.folder


@pytest.mark.parametrize("text", ["=1+1", "'=1", "-a", "@a", "plain", "'quoted", "\ta"])
def test_guarding_a_name_from_a_spreadsheet_can_be_undone(text):
    assert cells.as_text(text)[0] not in "=+-@\t"
    assert cells.from_text(cells.as_text(text)) == text


def test_every_command_reads_imported_results_beside_measured_ones(tmp_path):
    project = Project(tmp_path)
    project.environ["KERNELZOO_MACHINE"] = "here"
    commits = [project.commit(subject=f"Change {n}", cost=1) for n in range(8)]
    rows = [
        f"{own[:7]},<b>norm,{1 + n % 2 / 500 + (n > 4) / 4},ms" for n, own in enumerate(commits)
    ]
    project.write("old.csv", "\n".join(["commit,name,value,unit", *rows]))
    project.kernelzoo("import", "old.csv")
    compared = project.asv("compare", "HEAD~4", "HEAD", code=1)
    assert "<b>norm" in compared and "+25" in compared
    project.asv("run", "HEAD^!")  # It writes benchmarks.json anew.
    code, (change,) = history(project.root)
    assert (code, commits[5] in json.dumps(change)) == (1, True)
    project.asv("publish")
    site = Site.at(project.root / "html")
    assert "<b>norm" in site.text() and "layered-py" in site.text()
    assert "<b>norm" not in (site.path / "index.html").read_text()


@pytest.mark.thorough
def test_ligers_public_history_becomes_a_site(imports):
    def rows(name):
        with (outside_data("liger_gpu_history") / f"{name}.csv").open() as file:
            return list(csv.DictReader(file))

    runs = {
        run["run"]: {"commit": run["run"][:7], "date": run["commit_date"], "machine": run["gpu"]}
        for run in rows("runs")
    }
    joined = [row | runs[row["run"]] for row in rows("measurements")]
    text = "\n".join([",".join(joined[0]), *(",".join(row.values()) for row in joined)])
    options = "--column name=kernel --column name=mode --column name=metric --column value=p50"
    options += " --param provider --param x --param config_id --median"
    assert "31 commits" in imports(text, *options.split())
    assert len({key[1:] for key in imports.values()}) == 244
    site = Site(imports.root, imports.folder)
    assert "rms_norm" in site.text() and "NVIDIA-H200" in site.text()
