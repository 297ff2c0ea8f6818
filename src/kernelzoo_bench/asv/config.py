"""Load asv.conf.json, turning each mistake that asv would crash on or ignore into a message."""

import json
import pkgutil
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import asv.plugins
import json5
from asv import util
from asv.config import Config, _get_config_path
from asv.console import log

PLUGIN = ".kernelzoo_bench.asv.plugin"

_NAMES = {
    bool: "true or false",
    str: "a string",
    list: "a list",
    dict: "an object",
    int: "an integer",
    float: "a number",
}
_KINDS: dict[str, tuple[type, ...]] = {
    "version": (int,),
    **dict.fromkeys(("project", "repo", "package_dir", "site_url"), (str,)),
    "repo_subdir": (str, type(None)),
    **dict.fromkeys(("benchmark_dir", "env_dir", "results_dir", "html_dir"), (str,)),
    **dict.fromkeys(("environment_type", "launch_method", "show_commit_url"), (str, type(None))),
    **dict.fromkeys(("branches", "plugins", "pythons", "include", "exclude"), (list,)),
    **dict.fromkeys(("matrix", "regressions_thresholds", "regressions_first_commits"), (dict,)),
    "check": (dict,),
    **dict.fromkeys(("require_gpu", "build"), (bool,)),
    "build_inputs": (list,),
    "build_cache_size": (int,),
    **dict.fromkeys(("build_command", "install_command"), (list, str, type(None))),
    **dict.fromkeys(("install_timeout", "default_benchmark_timeout"), (float, int)),
}

_UNUSED_BY_LAYERED = {
    "uninstall_command": "each commit is installed into a new folder",
    "conda_channels": "a layered environment has the packages of the Python that runs asv",
    "conda_environment_file": "a layered environment has the packages of the Python that runs asv",
}


def load_checked(stock_load: Callable[[str | None], Any], path: str | None) -> Any:
    """Stand in for `Config.load`. A config that does not name our plugin is left to asv."""
    file = Path(path or _get_config_path())
    return _load(stock_load, file) if _names_plugin(file) else stock_load(path)


def load_for_command(file: Path) -> Any:
    """For `kernelzoo`'s own commands, which name the mistakes in any project's config."""
    # Where the hook is installed, `Config.load` checks a config that names the plugin.
    return Config.load(str(file)) if _names_plugin(file) else _load(Config.load, file, ours=False)


def _names_plugin(file: Path) -> bool:
    """A file that cannot be parsed counts if the name is anywhere in it, in UTF-16 too."""
    raw = file.read_bytes() if file.is_file() else b""
    if PLUGIN[1:].encode() not in raw.replace(b"\0", b""):
        return False
    try:
        return PLUGIN[1:] in str(json5.loads(raw.decode()).get("plugins"))
    except (ValueError, AttributeError):
        return True


def _load(stock_load: Callable[[str], Any], file: Path, ours: bool = True) -> Any:
    if file.is_file():
        try:
            _check(json5.loads(file.read_text(encoding="utf-8"), allow_duplicate_keys=not ours))
        except UnicodeDecodeError:
            raise util.UserError(f"{file} is not UTF-8 text; save it as UTF-8") from None
        except ValueError as error:
            raise util.UserError(f"{file}: {str(error).replace('<string>:', 'line ')}") from None
    conf = stock_load(str(file))
    conf.file = str(file.resolve())
    return conf


def _name_ignored_keys(settings: dict[str, Any]) -> None:
    """Other plugins have keys of their own, so an unknown one is not an error."""
    known_keys = {*_KINDS, *vars(Config())}
    alone = settings.get("plugins") == [PLUGIN]
    for key in sorted(settings.keys() - known_keys):
        if meant := get_close_matches(key.lower(), known_keys - settings.keys(), 1, cutoff=0.8):
            log.warning(f'asv ignores the setting "{key}"; did you mean "{meant[0]}"?')
        elif alone and not key.startswith(("/", "#", "$", "_")):  # Those stand for comments.
            log.warning(f'asv ignores the setting "{key}".')
    layered = settings.get("environment_type") == "layered"
    unused = dict(_UNUSED_BY_LAYERED) if layered else {}
    if layered and settings.get("build") is False:
        unused |= dict.fromkeys(("build_command", "install_command"), '"build" is false')
    for key, why in unused.items():
        if settings.get(key):
            log.warning(f'The setting "{key}" is not used, since {why}.')


def _check(settings: object) -> None:
    if not isinstance(settings, dict):
        raise ValueError("expected one JSON object of settings")
    for key, kinds in _KINDS.items():
        if key in settings and not isinstance(settings[key], kinds):
            found = json.dumps(settings[key], ensure_ascii=False)
            raise ValueError(f'"{key}" is {found}; expected {_NAMES[kinds[0]]}')
    _name_ignored_keys(settings)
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
