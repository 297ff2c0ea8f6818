"""The one place that picks a GPU architecture's own kernels.

Every family has plain Triton kernels, which run on any supported GPU. A family may also have a
folder of faster ones for an architecture, such as `mlp/hopper/`. Its `launch.py` has the functions
that the family's own `launch.py` asks for. To add Blackwell, give it a row in `_FOLDERS`, and add a
`blackwell/` folder to each family that has kernels for it.

Those folders use Gluon, which is experimental. So each is imported when a call first needs it, and
a Triton release that breaks it costs only speed.
"""

import os
from importlib import import_module
from typing import Any

from .device import Device
from .fast_paths import warn_once
from .triton_internals import known_release, unknown_release_text

_FOLDERS = {90: "hopper"}
"""By compute capability."""
_SLOWER = (
    "so large calls of gated_mlp, linear_cross_entropy, the FP8 ops, fused_moe and a patched "
    "model's linear layers run on slower, general kernels"
)


def specialized(device: Device, family: str | None) -> Any:
    """Return the `launch` module of `family` (a package name) for this GPU, or None.

    None means that the plain kernels run. On a GPU that draws a warning, once for each cause.
    """
    if device.index is None:  # Triton's interpreter cannot run Gluon.
        return None
    switch = os.environ.get("KERNELZOO_GLUON", "on")
    if switch not in ("on", "off"):
        raise ValueError(f"KERNELZOO_GLUON is {switch!r}; expected 'on' or 'off'")
    folder = _FOLDERS.get(device.capability)
    if folder is None:
        warn_once(f"kernelzoo has no kernels tuned for sm_{device.capability}, {_SLOWER}")
    elif switch == "off":
        warn_once(f"KERNELZOO_GLUON is off, {_SLOWER}")
    elif not known_release():
        warn_once(f"{unknown_release_text()}, {_SLOWER}")
    else:
        try:
            return import_module(f"{family}.{folder}.launch")
        except Exception as error:
            warn_once(f"kernelzoo could not load its {folder} kernels ({error!r}), {_SLOWER}")
    return None
