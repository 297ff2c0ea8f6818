"""`kernelzoo watch`."""

import argparse
from contextlib import ExitStack, suppress

from ..schema.errors import UserError
from . import unattended
from .options import at_least
from .unattended import say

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
    from ..service.alerts import Webhook
    from ..service.server import serving
    from ..service.watcher import Settings, Watcher

    webhook = Webhook.from_environment()
    with unattended.project_for(arguments, "watch") as project, ExitStack() as stack:
        settings = Settings(
            arguments.bench, unattended.idle_policy(arguments), arguments.most_commits, webhook
        )
        watcher = Watcher(project, settings, say)
        if arguments.once:
            return watcher.run_pass(refetch=False)
        host, port = arguments.host, arguments.port
        if not host.strip():
            raise UserError("--host is empty; 0.0.0.0 serves on every interface")
        try:
            address = stack.enter_context(serving(project.html_dir, host, port))
        except OSError as error:
            raise UserError(f"could not serve on {host}, port {port}: {error.strerror}") from None
        watcher.address = address
        say(f"Following {', '.join(project.branch_names)}, and serving {address}")
        with suppress(KeyboardInterrupt):
            watcher.run_forever(arguments.interval)
    return 0
