"""Write a package of Python sources in the layout that `kernels` loads."""

import base64
import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from ..store.packages import folder_digest

VERSION = 1
"""What `get_kernel(..., version=)` asks for. Raise it when `layers` or an op changes its API."""

_BACKENDS = ("cuda", "cpu")
_EXPORT_LAYERS = """
from .integrations import layers  # noqa: E402

__all__ += ["layers"]
"""


def write_build(package: Path, repository: Path) -> list[Path]:
    """Write `repository/build/VARIANT` for each backend. Replace nothing but an earlier build."""
    if repository.resolve().is_relative_to(package.resolve()):
        raise ValueError(f"{repository} lies inside the package; expected a folder outside it")
    variants = {backend: repository / "build" / f"torch-{backend}" for backend in _BACKENDS}
    for variant in variants.values():
        if variant.exists() and not _is_untouched_build(variant, package.name):
            raise ValueError(
                f"{variant} is not a build of {package.name}, or has been edited; "
                "move it away or name another folder"
            )
    (repository / "build").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=repository) as scratch:
        for backend, variant in variants.items():
            new = Path(scratch, backend)
            _write_variant(package, new, backend)
            if variant.exists():
                variant.rename(Path(scratch, f"old-{backend}"))
            new.rename(variant)
    return list(variants.values())


def _write_variant(package: Path, variant: Path, backend: str) -> None:
    shutil.copytree(package, variant, ignore=shutil.ignore_patterns("__pycache__"))
    with (variant / "__init__.py").open("a", encoding="utf-8") as init:
        init.write(_EXPORT_LAYERS)
    metadata = {
        "name": package.name,
        # `kernels` imports the build under this name, so that two builds can be loaded together.
        "id": f"{package.name}_{backend}_{_digest(variant)}",
        "version": VERSION,
        "license": "NOASSERTION",
        "python-depends": [],
        "backend": {"type": backend},
        "digest": {"algorithm": "sha256", "files": _file_digests(variant)},
    }
    (variant / "metadata.json").write_text(json.dumps(metadata, indent=1) + "\n")


def _file_digests(variant: Path) -> dict[str, str]:
    """`kernels` compares each file with these before it imports a downloaded build."""
    return {
        path.relative_to(variant).as_posix(): base64.b64encode(
            hashlib.sha256(path.read_bytes()).digest()
        ).decode()
        for path in sorted(variant.rglob("*"))
        if path.is_file()
    }


def _digest(variant: Path) -> str:
    return folder_digest(variant, without="metadata.json")


def _is_untouched_build(variant: Path, name: str) -> bool:
    try:
        metadata = json.loads((variant / "metadata.json").read_bytes())
        return bool(metadata["name"] == name and metadata["id"].endswith(_digest(variant)))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False
