"""`kernelzoo export`."""

import argparse
import io
import sys
from pathlib import Path

from ..report.markup import plain
from ..schema.errors import UserError
from ..store.atomic import replacement_for
from ..store.exchange import exporting
from ..store.results import read_results, results_in
from ..suite.selection import matcher
from . import options, outputs

SUMMARY = "Write the stored results as CSV or JSON Lines, with a row for each value."


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results", metavar="RESULTS", type=Path, nargs="?", help="default: this project's folder"
    )
    parser.add_argument("-o", "--out", metavar="FILE", type=Path, help="default: standard output")
    parser.add_argument(
        "--format", choices=("csv", "jsonl"), help="default: by the file's name, or csv"
    )
    options.add_patterns(parser)
    parser.add_argument("-m", "--machine", metavar="NAME", help="only this machine's results")
    options.add_config(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    out, wanted = arguments.out, matcher(arguments.bench)
    if out and (out.is_dir() or not out.parent.is_dir()):
        raise UserError(f"--out {out} is not a file in an existing folder")
    folder = (
        results_in(arguments.results)
        if arguments.results
        else options.load_project(arguments.config).results_dir
    )
    if arguments.machine and not (folder / arguments.machine).is_dir():
        raise UserError(f"-m is {arguments.machine!r}, and {folder} has no such machine")
    results = read_results(folder, machines=[arguments.machine] if arguments.machine else [])
    if not any(wanted(key.name) or wanted(key.case) for key in results.series):
        raise UserError("\n".join(["No stored result matches.", *results.skipped]))
    rows = exporting.rows_of(results, lambda key: wanted(key.name) or wanted(key.case))
    kind = arguments.format or (
        "jsonl" if out and out.suffix in (".jsonl", ".ndjson", ".json") else "csv"
    )
    write = exporting.write_csv if kind == "csv" else exporting.write_json_lines
    if out:
        with (
            replacement_for(out) as unfinished,
            unfinished.open("w", encoding="utf-8", errors="replace", newline="") as file,
        ):
            write(rows, file)
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="replace")
        write(rows, sys.stdout)
    for text in dict.fromkeys(results.skipped):
        outputs.say(plain(f"Skipped {text}"))
    return 0
