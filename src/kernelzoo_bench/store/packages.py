"""Facts about a package's source files."""

import hashlib
import importlib.util
import sys
from collections.abc import Container
from pathlib import Path

from .digests import digest


def folder_digest(folder: Path, without: str = "") -> str:
    hashed = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if path.is_file() and "__pycache__" not in name.parts and str(name) != without:
            hashed.update(f"{name}\0{path.stat().st_size}\0".encode() + path.read_bytes())
    return hashed.hexdigest()[:16]


def package_digest(package: str) -> str | None:
    """Hash the files that `import package` loads in this process."""
    spec = importlib.util.find_spec(package)
    folders = list(spec.submodule_search_locations or []) if spec else []
    return folder_digest(Path(folders[0])) if folders else None


def modules_in(root: Path) -> list[Path]:
    """Return what an installation has put into a folder, without its metadata."""
    extras = ("__pycache__", ".dist-info", ".egg-info")
    return sorted(path for path in root.iterdir() if not path.name.endswith(extras))


def installation_digest(root: Path) -> str:
    """For a single package it is that package's digest."""
    digests = [folder_digest(p) if p.is_dir() else file_digest(p) for p in modules_in(root)]
    return digests[0] if len(digests) == 1 else digest(*digests)[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def benchmarks_digest(folder: Path) -> str:
    return digest(*(file_digest(p) for p in sorted(folder.rglob("*.py")) if p.is_file()))[:16]


def libraries_digest(without: Container[str]) -> str:
    """Hash the names and versions of the distributions that this process can import."""
    found = {path.stem for entry in sys.path for path in Path(entry).glob("*.dist-info")}
    return digest(*sorted(own for own in found if own.partition("-")[0] not in without))[:16]


def uses_triton(package: Path) -> bool:
    """A package that never names Triton has no kernels to compile ahead."""
    return _mentions(package, b"triton")


def own_extensions(package: Path, folder: Path) -> dict[str, str]:
    """Return the variables that make a package build its C++ and CUDA in `folder`.

    torch knows a build by its name alone, so two commits would otherwise load one binary.
    """
    return {"TORCH_EXTENSIONS_DIR": str(folder)} if _mentions(package, b"cpp_extension") else {}


def _mentions(package: Path, word: bytes) -> bool:
    files = [package] if package.is_file() else package.rglob("*.py")
    return any(file.is_file() and word in file.read_bytes() for file in files)
