"""The one place that relies on Triton's insides: calling a compiled kernel's own launcher.

`kernel[grid](...)` binds, specialises and hashes its arguments on every call, which costs about
three launches. Where this module declines, the launcher keeps to that public call.
"""

import os
from collections.abc import Callable
from typing import Any

import triton

# The releases whose launcher is known to take the arguments below in this order.
_KNOWN_RELEASES = ("3.6", "3.7", "3.8", "3.9")

DirectLaunch = Callable[[int, list[int]], None]
"""Launches on a raw stream handle, given the addresses of the kernel's pointer arguments."""


def direct_launch(
    compiled: Any, grid: tuple[int, int, int], others: tuple[object, ...]
) -> DirectLaunch | None:
    """Bind what `kernel[grid](...)` returned to its grid and its non-pointer arguments."""
    route = os.environ.get("KERNELZOO_LAUNCHER", "direct")
    if route not in ("direct", "public"):
        raise ValueError(f"KERNELZOO_LAUNCHER is {route!r}; expected 'direct' or 'public'")
    if route == "public" or ".".join(triton.__version__.split(".")[:2]) not in _KNOWN_RELEASES:
        return None
    x, y, z = grid
    run, metadata = compiled.run, compiled.packed_metadata

    def launch(stream: int, addresses: list[int]) -> None:
        # The Nones are the launch metadata and Triton's enter and exit hooks. Reading `function`
        # through `compiled` keeps that object alive: Triton unloads the module when it dies.
        run(x, y, z, stream, compiled.function, metadata, None, None, None, *addresses, *others)

    return launch
