"""`kernelzoo import`."""

import argparse
from contextlib import nullcontext
from functools import cache
from pathlib import Path

from ..report.markup import plain
from ..schema.errors import UserError
from ..schema.units import counted
from ..store.exchange import cells
from ..store.exchange.reading import FORMATS, ImportOptions, read_points
from ..store.exchange.storing import store_points
from ..store.exchange.tables import ROLES, TableOptions
from ..store.git import Repository
from . import options, outputs

SUMMARY = "Add results from pytest-benchmark, Google Benchmark, NVBench, perf_report or a table."


def add_command(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", metavar="FILE", type=Path, nargs="+")
    add("--format", choices=FORMATS, help="default: what the file looks like")
    add("--commit", metavar="REV", help="default: the file's own")
    add("-m", "--machine", metavar="NAME", help="default: the file's own, or this one")
    add("--environment", metavar="NAME", help='default: the file\'s own, or "imported"')
    add("--date", help="of a commit that the repository lacks")
    add("--unit", help="of values that have none")
    add(
        "--direction", choices=("lower", "higher"), help="which is better, if the file does not say"
    )
    add(
        "--column",
        metavar="ROLE=HEADING",
        type=_column,
        action="append",
        default=[],
        help="as in value=p50",
    )
    add(
        "--param",
        metavar="HEADING",
        action="append",
        default=[],
        help="a column that is a parameter",
    )
    add("--decimal", choices=(".", ","), help="the decimal mark, where the values leave it open")
    add("--median", action="store_true", help="take the median of repeated values")
    add("--replace", action="store_true", help="overwrite stored values that differ")
    add("--results", metavar="DIR", type=Path, help="default: this project's folder")
    options.add_config(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from ..asv.machine import machine_name  # Imports asv, which `--help` should not wait for.

    project, folder = None, arguments.results
    if arguments.config or not folder:
        project = options.load_project(arguments.config)
        folder = folder or project.results_dir
    try:
        date_ms = cells.date_reader([arguments.date])(arguments.date) if arguments.date else None
    except ValueError as error:
        raise UserError(f"--date is {arguments.date!r}; {error}") from None
    chosen = ImportOptions(
        cache(project.machine if project else machine_name),
        arguments.format,
        arguments.commit or "",
        arguments.machine or "",
        arguments.environment or "",
        date_ms,
        arguments.unit or "",
        arguments.direction and arguments.direction == "higher",
        arguments.median,
        TableOptions(arguments.column, arguments.param, arguments.decimal),
    )
    notes: list[str] = []
    points = read_points(
        arguments.files, chosen, project.repository if project else Repository(Path()), notes
    )
    with project.exclusive() if project else nullcontext():
        stored = store_points(points, folder, arguments.replace)
    for note in notes:
        outputs.say(plain(note))
    counts = f"{stored.new} new, {stored.replaced} replaced, {stored.known} there already"
    where = f"{counted(stored.commits, 'commit')} on {', '.join(stored.machines)}"
    print(plain(f"Imported {counted(len(points), 'value')} of {where}: {counts}."))
    return 0


def _column(text: str) -> tuple[str, str]:
    role, _, heading = text.partition("=")
    if role.lower() not in ROLES or not heading:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not ROLE=HEADING, with one of {', '.join(ROLES)}"
        )
    return role.lower(), heading
