"""Modules from `kernels`, as what is measured or as a peer."""

import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import cast

from ..case import Case, Function, Unavailable, require

_REPOSITORY = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<version>\d+))?")


def check_source(source: str) -> None:
    if not (Path(source).is_dir() or _REPOSITORY.fullmatch(source)):
        raise ValueError(f"{source!r} is not a folder; expected one, or OWNER/NAME[@VERSION]")


def substitute(package: str, source: str) -> ModuleType:
    """Make cases that `require` the package get this build instead."""
    sys.modules[package] = _load(source)
    return sys.modules[package]


def with_hub_peers(case: Case, sources: Iterable[str]) -> Case:
    def peer(source: str) -> Function:
        if case.hub_peer is None:
            raise Unavailable("the case declares no hub_peer")
        return case.hub_peer(_load(source))

    return replace(case, peers={**case.peers, **{peer_name(s): partial(peer, s) for s in sources}})


def peer_name(source: str) -> str:
    return f"hub:{source}"


def _load(source: str) -> ModuleType:
    loaded = _attempt(source)
    if isinstance(loaded, str):
        raise Unavailable(loaded)
    return loaded


@cache
def _attempt(source: str) -> ModuleType | str:
    """Remember a failure too, or every case would wait for the same time-out."""
    repository = None if Path(source).is_dir() else _REPOSITORY.fullmatch(source)
    try:
        if repository:
            version = int(repository["version"] or 1)
            module = require("kernels", "get_kernel")(repository["name"], version=version)
        else:
            module = require("kernels", "get_local_kernel")(Path(source).resolve())
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return f"could not load {source}: {first_line[:300]}"
    return cast(ModuleType, module)
