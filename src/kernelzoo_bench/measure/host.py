"""Facts about this machine and its installed packages. Importing this does not import torch."""

import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from .card import cards

_LIBRARIES = ("torch", "triton", "liger-kernel", "flashinfer-python", "transformers")
_ASK_TORCH = (
    "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*:\s*(.+)", info.read_text() if info.exists() else "", re.M)
    return " ".join(model[1].split()) if model else platform.processor() or platform.machine()


def device_name(gpu: str | None) -> str:
    return gpu or f"CPU: {processor()}"


@cache
def measured_device() -> str:
    """Name the device that a worker will measure on, without starting CUDA in this process."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not cards():
        return device_name(None)
    # Only torch knows which card it will pick, and whether its build can use one at all.
    asked = subprocess.run([sys.executable, "-c", _ASK_TORCH], capture_output=True, text=True)
    return device_name(asked.stdout.strip().rpartition("\n")[2])


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def library_versions() -> dict[str, str]:
    found = {name: version for name in _LIBRARIES if (version := installed_version(name))}
    return {"python": platform.python_version(), **found}


def folder_digest(folder: Path, without: str = "") -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if path.is_file() and "__pycache__" not in name.parts and str(name) != without:
            digest.update(f"{name}\0{path.stat().st_size}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def package_digest(package: str) -> str | None:
    """Hash the files that `import package` loads in this process."""
    spec = importlib.util.find_spec(package)
    folders = list(spec.submodule_search_locations or []) if spec else []
    return folder_digest(Path(folders[0])) if folders else None


def uses_triton(package: Path) -> bool:
    """A package that never names Triton has no kernels to compile ahead."""
    return any(b"triton" in file.read_bytes() for file in package.rglob("*.py"))
