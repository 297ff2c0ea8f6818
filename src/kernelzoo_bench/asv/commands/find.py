"""`asv find`, looking for a drop where higher is better."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import asv.commands.find
from asv import util

from .. import storage
from ..machine import machine_name
from ..measuring.commit_run import CommitRunner
from ..patching import replaced, wrap_classmethod
from ..progress import Progress
from ..project import project_of_loaded


def install() -> None:
    wrap_classmethod(asv.commands.find.Find, "run", _find)


def _find(stock: Callable[..., Any], conf: Any, *args: Any, **options: Any) -> Any:
    project_of_loaded(conf).check_device()
    options["machine"] = machine_name(options.get("machine"), Path(conf.results_dir))
    progress = Progress()

    def run_benchmarks(benchmarks: Any, env: Any, **run_options: Any) -> Any:
        results = CommitRunner(conf, progress)(benchmarks, env, **run_options)

        def badness(name: str, params: Any) -> list[float | None]:
            """The search looks for a rise, among the parameters that were asked for."""
            sign = -1 if benchmarks[name].get("higher_is_better") else 1
            selection = benchmarks.benchmark_selection[name]
            return [
                None if util.is_na(value) or (selection and i not in selection) else sign * value
                for i, value in enumerate(results.get_result_value(name, params))
            ]

        return SimpleNamespace(save=results.save, errcode=results.errcode, get_result_value=badness)

    with (
        storage.exclusive(conf),
        progress.listening(),
        storage.discarding(conf, bool(options.get("skip_save"))),
        replaced(asv.commands.find, "run_benchmarks", run_benchmarks),
    ):
        return stock(conf, *args, **options)
