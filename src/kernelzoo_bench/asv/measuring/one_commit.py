"""`asv run` for one commit, as a process that ends with the one that started it."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from asv import util
from asv.commands.run import Run
from asv.config import Config
from asv.console import log
from asv.plugin_manager import plugin_manager

from ...workers.tether import die_with


def main(request: dict[str, Any]) -> int:
    die_with(request["parent"])
    os.chdir(Path(request["config"]).parent)
    log.enable(False)
    try:
        conf = Config.load(request["config"])
        for plugin in conf.plugins:
            plugin_manager.import_plugin(plugin)
        conf.shared_env_dir, conf.env_dir = conf.env_dir, request["env_dir"]
        options = {name: request[name] for name in ("bench", "only_missing")}
        options["copying"] = request["only_missing"]  # Otherwise it is a second opinion.
        return int(Run.run(conf, [request["commit"]], pull=False, show_stderr=True, **options) or 0)
    except util.UserError as error:
        log.error(str(error))
        return 1
    finally:
        log.flush()


if __name__ == "__main__":
    sys.exit(main(json.load(sys.stdin)))
