"""Ask each command about a made-up history, without a process for each."""

import io
import json
from contextlib import redirect_stdout

from kernelzoo_bench.asv.project import load_project
from kernelzoo_bench.asv.sources import source_of
from kernelzoo_bench.cli.main import main
from kernelzoo_bench.regression.history.comparison import Options, compare_stored
from kernelzoo_bench.store.results import read_results


def comparer(project):
    """Return `asv compare` as a function of two commits' numbers."""
    source = source_of(load_project(project.root / "asv.conf.json"))
    results = read_results(source.results_dir, machines=["Made-up-GPU"])
    of_commit = {result.commit: result for result in results.results}

    def compare(base, head, **options):
        pair = of_commit[project.commits[base]], of_commit[project.commits[head]]
        return compare_stored(source, results, [pair], Options(**options))

    return compare


def outcomes(comparison, metric="device_time"):
    return {row.outcome for row in comparison.rows if row.metric == metric and row.counts}


def history_text(root, *options):
    with redirect_stdout(io.StringIO()) as output:
        code = main(["history", str(root / "results"), *options])
    return code, output.getvalue()


def history(root, *options):
    code, text = history_text(root, "--format=json", *options)
    return code, json.loads(text)["changes"]


def rewrite(project, number, suffix, edit):
    (path,) = project.root.glob(f"results/*/{project.commits[number][:8]}-env{suffix}")
    path.write_text(edit(path.read_text()))
