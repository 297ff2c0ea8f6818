"""Which Triton kernels a call launches, and what their machine code is like."""

import hashlib
import json
import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.backends.nvidia import driver as nvidia
from triton.runtime.cache import get_cache_manager

from ..schema.traces import Binary

# Disassembly takes up to a second, so its results are kept beside the binary in Triton's cache.
_CACHED_FACTS = "kernelzoo-facts-1.json"
# Triton 3.6 passes a kernel's arguments after this many of its own. Later releases pack them.
_FLAT_FROM = getattr(nvidia, "_BASE_ARGS_FORMAT_LEN", None)
_LEAST_ADDRESS = 1 << 40
_INSTRUCTION = re.compile(r"^\s*/\*[0-9a-f]{4,}\*/\s+(.*;)", re.M)


@dataclass(frozen=True)
class RecordedLaunch:
    source: Any
    metadata: Any
    grid: tuple[int, ...]
    arguments: Sequence[object]
    """The kernel's own, with each descriptor spread over several."""

    def scalars(self) -> dict[str, str]:
        """Those between two descriptors cannot be placed, and are left out."""
        signature = list(self.source.signature.items())
        ends = (
            zip(signature, self.arguments, strict=False),
            zip(signature[::-1], self.arguments[::-1], strict=False),
        )
        constants = {own.name for own in self.source.fn.params if own.is_constexpr}
        return {
            name: f"{value:.7g}" if isinstance(value, float) else str(value)
            for end in ends[: 1 + any("tensordesc" in str(kind) for _, kind in signature)]
            for (name, kind), value in takewhile(
                lambda own: "tensordesc" not in str(own[0][1]), end
            )
            if isinstance(value, int | float)
            and name not in constants
            and not str(kind).startswith("*")
            if not (isinstance(value, int) and abs(value) >= _LEAST_ADDRESS)
        }

    @property
    def name(self) -> str:
        return str(self.metadata.name)

    def binary(self) -> Binary:
        return Binary(
            tiles=_tiles(self.source, self.metadata),
            shared_bytes=self.metadata.shared,
            **_code_facts(self.metadata.hash, self.name),
        )


class LaunchRecorder:
    """Sees the launches of every kernel that Triton loads from now on.

    It sits just above the driver's launch function, because a package that calls a compiled
    kernel directly passes none of Triton's hooks.
    """

    def __init__(self) -> None:
        self._seen: list[RecordedLaunch] | None = None
        self._make_launcher = triton.runtime.driver.active.launcher_cls
        triton.runtime.driver.active.launcher_cls = self._launcher

    @contextmanager
    def watching(self) -> Iterator[list[RecordedLaunch]]:
        self._seen = []
        try:
            yield self._seen
        finally:
            self._seen = None

    def _launcher(self, source: Any, metadata: Any) -> Any:
        stock_wrap = nvidia.wrap_handle_tensordesc

        def wrap(launch: Callable[..., Any], *descriptors: Any) -> Any:
            def noted(*arguments: Any) -> Any:
                if self._seen is not None:
                    own = arguments[_FLAT_FROM:] if _FLAT_FROM else arguments[-1]
                    # Only numbers are kept, so that no tensor outlives its call.
                    numbers = [value if isinstance(value, int | float) else None for value in own]
                    self._seen.append(RecordedLaunch(source, metadata, arguments[:3], numbers))
                return launch(*arguments)

            return stock_wrap(noted, *descriptors)

        with mock.patch.object(nvidia, "wrap_handle_tensordesc", wrap):
            return self._make_launcher(source, metadata)


@contextmanager
def disassembling() -> Iterator[None]:
    """Put the facts of the kernels that load meanwhile into the cache, for a later trace."""
    loaded: list[tuple[str, str]] = []

    def note(module: object, function: object, name: str, files: object, key: str) -> None:
        loaded.append((key, name))

    hooks = triton.knobs.runtime.kernel_load_end_hook
    hooks.add(note)
    try:
        yield
    finally:
        hooks.remove(note)
    for key, name in loaded:
        _code_facts(key, name)


@cache
def _code_facts(key: str, name: str) -> dict[str, Any]:
    """Read the binary that Triton's cache holds under `key`."""
    files = get_cache_manager(key)
    if not (kept := files.get_file(_CACHED_FACTS)):
        cubin = files.get_file(f"{name[:150]}.cubin")  # Triton shortens file names.
        kept = files.put(json.dumps(resources(cubin) | machine_code(cubin)), _CACHED_FACTS)
    facts: dict[str, Any] = json.loads(Path(kept).read_text())
    return facts


def resources(cubin: str) -> dict[str, Any]:
    usage = _dump(triton.knobs.nvidia.cuobjdump, "-res-usage", cubin)
    return {
        "registers": max(map(int, re.findall(r"REG:(\d+)", usage))),
        "spilled_bytes": max(map(int, re.findall(r"STACK:(\d+)", usage))),
    }


def machine_code(cubin: str) -> dict[str, Any]:
    return listing_facts(_dump(triton.knobs.nvidia.nvdisasm, "-c", cubin))


def listing_facts(listing: str) -> dict[str, Any]:
    code = _INSTRUCTION.findall(listing)
    mmas = [line for line in code if re.search(r"\b[HQIB]GMMA\b", line)]
    return {
        "digest": hashlib.sha256("\n".join(code).encode()).hexdigest()[:16],
        "instructions": len(code),
        "wgmma": len(mmas),
        # Only an MMA that something waits for names the scoreboard.
        "serialised": bool(mmas) and all("gsb0" in mma for mma in mmas),
    }


def _dump(tool: Any, option: str, cubin: str) -> str:
    return subprocess.check_output([tool.path, option, cubin], text=True, stderr=subprocess.DEVNULL)


def _tiles(source: Any, metadata: Any) -> dict[str, str]:
    tiles = {"num_warps": str(metadata.num_warps), "num_stages": str(metadata.num_stages)}
    for (position, *inner), value in getattr(source, "constants", {}).items():
        parameter = source.fn.params[position]
        if parameter.is_constexpr or inner:
            tiles |= _plain(".".join(map(str, [parameter.name, *inner])), value)
    return tiles


def _plain(name: str, value: Any) -> dict[str, str]:
    """Spread a record over its fields, and keep addresses out of the text."""
    if isinstance(value, triton.language.constexpr):
        return _plain(name, value.value)
    fields = getattr(value, "_fields", None) or getattr(value, "__dataclass_fields__", None)
    if fields:
        return {k: v for f in fields for k, v in _plain(f"{name}.{f}", getattr(value, f)).items()}
    text = getattr(value, "__name__", None) or str(value)
    return {name: re.sub(r" at 0x[0-9a-f]+", "", text)}
