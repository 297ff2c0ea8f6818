"""`kernelzoo build`."""

import argparse
import importlib.util
from pathlib import Path

from ..schema.errors import UserError
from ..suite.hub_build import write_build

SUMMARY = "Write the installed kernels as a build for the Hugging Face `kernels` library."


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", type=Path, help="gets DIR/build/torch-cuda and -cpu"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    spec = importlib.util.find_spec("kernelzoo")
    if spec is None or spec.origin is None:
        raise UserError("the kernelzoo package is not installed")
    try:
        print(*write_build(Path(spec.origin).parent, arguments.folder), sep="\n")
    except (OSError, ValueError) as error:
        raise UserError(f"could not write the build: {error}") from None
    return 0
