"""`kernelzoo site`."""

import argparse
from dataclasses import replace
from pathlib import Path

from ..report.markup import plain
from ..schema.errors import UserError
from ..site.links import commit_url, site_url
from . import options, outputs

SUMMARY = "Build the history site from any asv results folder."


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results", metavar="RESULTS", type=Path, nargs="?", help="default: this project's folder"
    )
    parser.add_argument(
        "-o",
        "--out",
        metavar="DIR",
        type=Path,
        help="default: this project's, or with RESULTS ./html",
    )
    parser.add_argument("--title", help="default: the project's name")
    parser.add_argument("--repo", metavar="DIR", type=Path, help="a clone, for order and subjects")
    parser.add_argument("--commit-url", metavar="URL", help="link commits to URL and their hash")
    parser.add_argument("--site-url", metavar="URL", help="where it will be served")
    options.add_config(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from ..asv.commands.publish import publish
    from ..asv.sources import find_source, with_repository

    source, site = find_source(arguments.results, arguments.config)
    if arguments.repo:
        source = with_repository(source, arguments.repo)
    if arguments.commit_url:
        if not commit_url(arguments.commit_url, None):
            raise UserError(f"--commit-url is {arguments.commit_url!r}; expected https://...")
        source = replace(source, commit_url=arguments.commit_url)
    if arguments.site_url:
        source = replace(source, site_url=site_url(arguments.site_url, "--site-url"))
    site = arguments.out or site
    published = publish(replace(source, title=arguments.title or source.title), site)
    for note in published.notes:
        outputs.say(plain(note))
    print(site / "index.html")
    return 0
