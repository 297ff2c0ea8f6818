"""Load asv.conf.json, turning each mistake that asv would crash on or ignore into a message."""

import json
import pkgutil
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import asv.plugins
import json5
from asv.config import Config, _get_config_path
from asv.console import log
from asv.util import UserError

PLUGIN = ".kernelzoo_bench.asv.plugin"

_NAMES = {str: "a string", list: "a list", dict: "an object", int: "an integer", float: "a number"}
_KINDS: dict[str, tuple[type, ...]] = {
    "version": (int,),
    **dict.fromkeys(("project", "repo", "repo_subdir", "package_dir"), (str,)),
    **dict.fromkeys(("benchmark_dir", "env_dir", "results_dir", "html_dir"), (str,)),
    **dict.fromkeys(("environment_type", "launch_method", "show_commit_url"), (str, type(None))),
    **dict.fromkeys(("branches", "plugins", "pythons", "include", "exclude"), (list,)),
    **dict.fromkeys(("matrix", "regressions_thresholds", "regressions_first_commits"), (dict,)),
    "check": (dict,),
    **dict.fromkeys(("install_timeout", "default_benchmark_timeout"), (float, int)),
}


def load_checked(stock_load: Callable[[str | None], Any], path: str | None) -> Any:
    file = Path(path or _get_config_path())
    if file.is_file():
        try:
            _check(json5.loads(file.read_text(encoding="utf-8"), allow_duplicate_keys=False))
        except UnicodeDecodeError:
            raise UserError(f"{file} is not UTF-8 text; save it as UTF-8") from None
        except ValueError as error:
            raise UserError(f"{file}: {str(error).replace('<string>:', 'line ')}") from None
    conf = stock_load(path)
    conf.file = str(file.resolve())
    return conf


def _check(settings: object) -> None:
    if not isinstance(settings, dict):
        raise ValueError("expected one JSON object of settings")
    for key, kinds in _KINDS.items():
        if key in settings and not isinstance(settings[key], kinds):
            found = json.dumps(settings[key], ensure_ascii=False)
            raise ValueError(f'"{key}" is {found}; expected {_NAMES[kinds[0]]}')
    # Other plugins have keys of their own, so an unknown one is not an error.
    known_keys = {*_KINDS, *vars(Config())}
    for key in sorted(settings.keys() - known_keys):
        for meant in get_close_matches(key.lower(), known_keys - settings.keys(), 1, cutoff=0.8):
            log.warning(f'asv ignores the setting "{key}"; did you mean "{meant}"?')
    if settings.get("launch_method") not in (None, "auto", "spawn", "forkserver"):
        raise ValueError(
            f'"launch_method" is {settings["launch_method"]!r}; expected "forkserver" or "spawn"'
        )
    built_in = [
        module.name for module in pkgutil.iter_modules(asv.plugins.__path__, "asv.plugins.")
    ]
    plugins = settings.get("plugins", [])
    for name in map(str, plugins):
        if not name.startswith(".") and not any(name in known for known in built_in):
            raise ValueError(f'asv would ignore the plugin "{name}"; write it as ".{name}"')
    if settings.get("environment_type") == "layered" and PLUGIN not in plugins:
        raise ValueError(f'"environment_type": "layered" needs "plugins": ["{PLUGIN}"]')
