"""`kernelzoo init`."""

import argparse
from pathlib import Path

from ..report.markup import plain
from ..schema.errors import UserError

SUMMARY = "Set a git repository up for tracking its own kernels."


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", type=Path, nargs="?", default=Path(), help="default: ."
    )
    parser.add_argument(
        "--package",
        metavar="DIR",
        help="the package or module to track (default: the only one, or a new one)",
    )
    parser.add_argument("--github", action="store_true", help="add a GitHub Actions workflow")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from ..starter import scaffold

    try:
        plan = scaffold.plan(arguments.folder, arguments.package, arguments.github)
        written = scaffold.write(plan)
    except OSError as error:
        raise UserError(str(error)) from None
    print(plain("\n  ".join([f"Wrote, in {plan.root}:", *written])))
    if plan.example:
        start = "Put your kernels in" if plan.own_function else "What is tracked is the package"
        print(plain(f"\n{start} {plan.package_dir}. Declare cases as {plan.example} does."))
        if plan.why_built:
            print(f"Each commit will be built, since {plan.why_built}.")
        print(_NEXT)
    return 0


_NEXT = """Then, from that folder:

  kernelzoo bench          measure the working tree
  git add -A && git commit
  asv run && asv publish   store that commit's results, and build the site
  kernelzoo check          compare later edits with the last commit
  kernelzoo watch          do all of this for each new commit"""
