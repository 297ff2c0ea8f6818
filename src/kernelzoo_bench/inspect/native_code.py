"""The machine code of CUDA C++ kernels, read from the libraries that hold them."""

import os
import re
import subprocess
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import torch
import triton

from ..schema.traces import Binary
from .machine_code import listing_facts

_FUNCTION = re.compile(
    r"arch = sm_(\d+)(\w?)|Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)"
)


def find_binary(name: str, libraries: Iterable[Path], capability: int) -> Binary | None:
    """`name` is the profiler's, and `capability` the card's, as 90. PTX alone gives None."""
    for library in libraries:
        # A card runs the newest code of its own generation.
        runnable = [
            own
            for own in _functions(library).get(_comparable(name), ())
            if own[0] // 10 == capability // 10 and own[0] <= capability
        ]
        if runnable:
            _, architecture, symbol, (registers, stack, shared, local) = max(runnable)
            listing = _cuobjdump("-sass", "-arch", architecture, "-fun", symbol, str(library))
            # A template can be in several objects of one library.
            facts = listing_facts("".join(listing.split("Function :")[:2]))
            return Binary(
                tiles={},
                registers=registers,
                spilled_bytes=stack + local,
                shared_bytes=shared,
                **facts,
            )
    return None


@cache
def _functions(library: Path) -> dict[str, list[tuple[int, str, str, list[int]]]]:
    found: dict[str, list[tuple[int, str, str, list[int]]]] = {}
    number, suffix = "0", ""
    for match in _FUNCTION.finditer(_cuobjdump("-res-usage", str(library))):
        if match[1]:
            number, suffix = match[1], match[2]
        else:
            entry = int(number), f"sm_{number}{suffix}", match[3], [*map(int, match.groups()[3:])]
            found.setdefault(_comparable(torch._C._demangle(match[3])), []).append(entry)
    return found


def _comparable(name: str) -> str:
    return name.replace(" ", "")


def _cuobjdump(*arguments: str) -> str:
    """It fails on a library with no device code, and then has nothing to list."""
    tools = triton.knobs.nvidia
    path = f"{Path(tools.nvdisasm.path).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    command = [tools.cuobjdump.path, *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PATH": path}
    ).stdout
