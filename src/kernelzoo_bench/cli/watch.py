"""`kernelzoo watch`."""

import argparse
import time
from contextlib import ExitStack, suppress

from ..revisions import GitError
from . import unattended
from .errors import UsageError
from .unattended import at_least, say

SUMMARY = "Follow the branches: measure new commits, confirm regressions, publish and serve."


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--once", action="store_true", help="catch up and exit, serving nothing")
    parser.add_argument(
        "--interval",
        metavar="SECONDS",
        type=at_least(1),
        default=60,
        help="between fetches (default: %(default)s)",
    )
    parser.add_argument("--host", default="127.0.0.1", help="serve here (default: %(default)s)")
    parser.add_argument(
        "--port", type=at_least(0, 65535), default=8765, help="default: %(default)s"
    )
    parser.add_argument(
        "--most-commits",
        metavar="N",
        type=at_least(1),
        default=50,
        help="of those that one fetch brings to a branch (default: %(default)s)",
    )
    unattended.add_arguments(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from ..service.server import serving
    from ..service.watcher import Settings, Watcher
    from ..site.folder import SiteError

    with unattended.project_for(arguments, "watch") as project, ExitStack() as stack:
        settings = Settings(arguments.bench, unattended.manners(arguments), arguments.most_commits)
        watcher = Watcher(project, settings, say)
        if arguments.once:
            return watcher.run_pass(refetch=False)
        host, port = arguments.host, arguments.port
        if not host.strip():
            raise UsageError("--host is empty; 0.0.0.0 serves on every interface")
        try:
            address = stack.enter_context(serving(project.html_dir, host, port))
        except OSError as error:
            raise UsageError(f"could not serve on {host}, port {port}: {error.strerror}") from None
        say(f"Following {', '.join(project.branch_names)}, and serving {address}")
        with suppress(KeyboardInterrupt):
            watcher.run_pass(refetch=True)  # What fails at once is a mistake in the set-up.
            while True:
                time.sleep(arguments.interval)
                try:
                    watcher.run_pass(refetch=True)
                except (GitError, SiteError, OSError) as error:
                    say(f"{error}. Trying again in {arguments.interval} s")
    return 0
