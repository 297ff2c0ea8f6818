"""The one place that relies on Triton's insides, which it does to launch a compiled kernel.

`kernel[grid](...)` binds, specialises and hashes its arguments on every call, which costs about
three launches. Where this module declines, the launcher keeps to that public call.
"""

import copy
import inspect
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import triton
from triton.backends.nvidia import driver

from .fast_paths import warn_once

Encode = Callable[[Any], Sequence[object]]
"""From a TMA descriptor to the arguments that stand for it in a direct launch."""

# Their launcher takes the arguments below in this order, and their Gluon compiles our kernels.
_KNOWN_RELEASES = ("3.6", "3.7", "3.8", "3.9")


def _release() -> str:
    return ".".join(triton.__version__.split(".")[:2])


def known_release() -> bool:
    return _release() in _KNOWN_RELEASES


def unknown_release_text() -> str:
    first, *_, last = _KNOWN_RELEASES
    return f"kernelzoo's fast paths need Triton {first} to {last}, and this is {triton.__version__}"


class DirectLaunch(NamedTuple):
    """Launches as `function(stream, *fixed, *the kernel's arguments)`, pointers as addresses."""

    function: Callable[..., None]
    fixed: tuple[object, ...]
    encoders: tuple[Encode, ...]
    """One for each of the kernel's descriptors."""
    owner: object
    """Triton unloads a kernel's code when this dies."""


def direct_launch(compiled: Any, grid: tuple[int, int, int]) -> DirectLaunch | None:
    """Bind what `kernel[grid](...)` returned to its grid."""
    route = os.environ.get("KERNELZOO_LAUNCHER", "direct")
    if route not in ("direct", "public"):
        raise ValueError(f"KERNELZOO_LAUNCHER is {route!r}; expected 'direct' or 'public'")
    if route == "public":
        return None
    if not known_release():
        warn_once(f"{unknown_release_text()}, so each kernel launch takes more host time")
        return None
    run = compiled.run
    layouts = getattr(compiled.metadata, "tensordesc_meta", None) or ()
    encoders = vars(compiled).setdefault("encoders", tuple(map(_encoder, layouts)))
    if encoders:
        # Step past the wrapper that would encode every descriptor again on every call.
        run = copy.copy(run)
        run.launch = inspect.getclosurevars(run.launch).nonlocals["launcher"]
    # The Nones are the launch metadata and Triton's enter and exit hooks.
    fixed: tuple[object, ...] = (compiled.packed_metadata, None, None, None)
    if _release() == "3.6" and not (run.global_scratch_size or run.profile_scratch_size):
        # All that `run` adds to the C function under it is to allocate those two buffers.
        fixed = (run.launch_cooperative_grid, run.launch_pdl, None, None, *fixed)
        run = run.launch
    return DirectLaunch(partial(run, *grid), (compiled.function, *fixed), encoders, compiled)


def _encoder(metadata: object) -> Encode:
    unused = () if _release() in ("3.6", "3.7") else (None,)
    return lambda descriptor: driver.make_tensordesc_arg(descriptor, metadata, *unused)


def form_clusters(compiled: Any, size: int, extra_shared_bytes: int) -> None:
    """Make a kernel launch `size` programs in a cluster for each point of its grid.

    Triton's own `num_ctas` spreads one program over a cluster, by rules that change between its
    releases. Here only the launcher knows of clusters. This must precede the first launch.
    """
    metadata = compiled.metadata
    if not hasattr(compiled, "in_clusters"):
        compiled.in_clusters = True
        shared = triton.cdiv(metadata.shared, 128) * 128 + extra_shared_bytes
        compiled.packed_metadata = (metadata.num_warps, size, shared)
        compiled.metadata = metadata._replace(num_ctas=size, shared=shared)


def resize_first_box(compiled: Any, rows: int) -> None:
    """Make a kernel's first descriptor load `rows` at a time, which need be no power of two."""
    compiled.metadata.tensordesc_meta[0]["block_size"][0] = rows
