"""Facts about this machine and its installed packages. Importing this does not import torch."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from ..schema.errors import UserError
from .card import cards

_LIBRARIES = (
    "torch",
    "triton",
    "liger-kernel",
    "flashinfer-python",
    "quack-kernels",
    "sonic-moe",
    "vllm",
    "transformers",
)
_ASK_TORCH = """
import json, torch
count = torch.cuda.device_count() if torch.cuda.is_available() else 0
cards = map(torch.cuda.get_device_properties, range(count))
print(json.dumps([(card.name, str(card.uuid)) for card in cards]))
"""


def processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*:\s*(.+)", info.read_text() if info.exists() else "", re.M)
    return " ".join(model[1].split()) if model else platform.processor() or platform.machine()


def device_name(gpu: str | None) -> str:
    return gpu or f"CPU: {processor()}"


@cache
def visible_gpus() -> list[tuple[str, str]]:
    """Return each one's model and UUID, in CUDA's order, without starting CUDA in this process."""
    if not _expects_a_gpu():
        return []
    # Only torch knows which card it will pick, and whether its build can use one at all.
    asked = subprocess.run([sys.executable, "-c", _ASK_TORCH], capture_output=True, text=True)
    found = [] if asked.returncode else json.loads(asked.stdout.strip().rpartition("\n")[2])
    if not found:
        refuse_unusable_card(asked.stderr.strip().rpartition("\n")[2])
    return [(name, uuid) for name, uuid in found]


def _expects_a_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return not hidden and bool(cards())


def refuse_unusable_card(detail: str = "") -> None:
    """Call this where torch has found no GPU. Measuring the CPU instead would pass any gate."""
    if _expects_a_gpu():
        raise UserError(
            f"The driver lists a GPU, but torch {installed_version('torch')} cannot use it"
            f"{f' ({detail})' if detail else ''}. Install a CUDA build of torch that suits the "
            'driver, and check CUDA_VISIBLE_DEVICES. To measure the CPU, set that to "".'
        )


def require_gpu() -> None:
    if not visible_gpus():
        raise UserError('The config has "require_gpu": true, and no GPU is visible here.')


def measured_device() -> str:
    """Name the device that a worker will measure on."""
    return device_name(next((name for name, _ in visible_gpus()), None))


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def library_versions() -> dict[str, str]:
    found = {name: version for name in _LIBRARIES if (version := installed_version(name))}
    return {"python": platform.python_version(), **found}
