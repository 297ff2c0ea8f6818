"""Where a project's package lies, and whether it has to be built."""

import re
import tomllib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ...schema.errors import UserError

Read = Callable[[str], str]
"""Returns the text of a file in the project's folder, or nothing if there is none."""

HUB_FOLDER = "torch-ext"
_COMPILING_BACKENDS = ("scikit_build_core", "mesonpy", "maturin", "py_build_cmake")
_COMPILES = re.compile(r"ext_modules|Extension\(|rust_extensions|skbuild|cffi_modules")
_VERSION_FILE = re.compile(r"""\b(?:write_to|version[_-]file)["']?\s*[=:]\s*["']([^"']+\.py)["']""")


def candidates(project: str, package_dir: str | None, subdir: str) -> list[str]:
    """Return where the package may be. A commit has the first of these that it has at all."""
    name = project.replace("-", "_")
    usual = [f"src/{name}", name, f"{HUB_FOLDER}/{name}", f"src/{name}.py", f"{name}.py"]
    return [str(Path(subdir, own)) for own in ([package_dir] if package_dir else usual)]


def package_in(tree: Path, places: Sequence[str]) -> Path | None:
    found = (tree / place for place in places)
    return next((path for path in found if marker(path).is_file()), None)


def marker(package: Path) -> Path:
    return package if package.suffix == ".py" else package / "__init__.py"


def reader(folder: Path) -> Read:
    return lambda name: (
        (folder / name).read_text(errors="replace") if (folder / name).is_file() else ""
    )


def toml(read: Read, name: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read(name))
    except tomllib.TOMLDecodeError:
        return {}  # The build will say what is wrong with it.


def why_build(read: Read) -> str:
    """Return what shows that copying the package would not be enough, or nothing."""
    project, script = toml(read, "pyproject.toml"), read("setup.py")
    backend = str(project.get("build-system", {}).get("build-backend", ""))
    if backend.startswith(_COMPILING_BACKENDS):
        return f"its build backend is {backend}"
    if _COMPILES.search(script) or "ext-modules" in project.get("tool", {}).get("setuptools", {}):
        return "it declares extension modules"
    return ""


def check_hub_layout(read: Read) -> None:
    if kernels := toml(read, "build.toml").get("kernel"):
        raise UserError(
            f"build.toml declares compiled kernels ({', '.join(kernels)}), which need Hugging "
            "Face's kernel-builder. Give the config a build_command and an install_command for it."
        )


def complete_hub_package(package: Path) -> None:
    """kernel-builder generates `_ops.py`, through which a package names its custom ops."""
    if not (package / "_ops.py").exists():
        (package / "_ops.py").write_text(
            f"import torch\nNAMESPACE = {'_' + package.name!r}\n"
            "ops = getattr(torch.ops, NAMESPACE)\n"
            "def add_op_namespace_prefix(name): return f'{NAMESPACE}::{name}'\n"
        )


def version_files(read: Read) -> list[str]:
    """Return the files into which setuptools-scm or hatch-vcs would write the version."""
    return _VERSION_FILE.findall(read("pyproject.toml") + read("setup.py"))


def complete_version(file: Path) -> None:
    """It is the same for every commit, so that equal code still has an equal digest."""
    if file.parent.is_dir() and not file.exists():
        file.write_text(
            'version = __version__ = "0.0.0"\nversion_tuple = __version_tuple__ = (0, 0, 0)\n'
            "commit_id = __commit_id__ = None\n"
        )


def extension_modules(package: Path) -> Iterator[Path]:
    return (path for path in package.rglob("*.so") if path.is_file())
