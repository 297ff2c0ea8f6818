"""Hold a worker to one commit's modules, whatever else of the project is installed."""

import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Self

VARIABLE = "KERNELZOO_PROVENANCE"
_LIBRARY = re.compile(r"/.*\.so(\.[^/]*)?")


@dataclass(frozen=True)
class Provenance:
    root: str
    """The folder that holds the commit's modules, and nothing else."""
    names: list[str]
    """The project's top-level modules: the commit's, and those of any installed copy."""
    foreign: list[str]
    """Folders whose own libraries belong to another version: the working tree, or such a copy."""
    built: bool
    _refused: list[str] = field(default_factory=list)

    @classmethod
    def inherited(cls) -> Self | None:
        text = os.environ.get(VARIABLE)
        return cls(**json.loads(text)) if text else None

    @property
    def variables(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    def enforce(self) -> None:
        """It goes before every other finder, since an editable install brings one of its own."""
        sys.path.insert(0, self.root)
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in self.names:
            return None
        own = PathFinder.find_spec(name, [self.root] if path is None else path)
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = own or next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if not (spec and spec.has_location) or self._holds(str(spec.origin)):
            return spec
        if self.built:  # So this commit does not have it, which its own code may allow for.
            raise ModuleNotFoundError(f"No module named {name!r} in this commit's build", name=name)
        self._refused.append(f"{name} ({spec.origin})")
        raise ImportError(self._complaint(self._refused[-1]))

    def verify(self) -> None:
        """Raise if anything of the project has been loaded from elsewhere, or was asked for."""
        modules = [
            m for name, m in list(sys.modules.items()) if name.partition(".")[0] in self.names
        ]
        files = [
            vars(module).get("__file__") for module in modules if isinstance(module, ModuleType)
        ]
        strays = [file for file in files if file and file[0] == os.sep and not self._holds(file)]
        strays += [
            file for file in loaded_libraries() if file.rpartition(os.sep)[0] in self.foreign
        ]
        if found := self._refused + strays:
            raise ImportError(self._complaint(found[0]))

    def _holds(self, file: str) -> bool:
        return _lies_in(file, self.root)

    def _complaint(self, what: str) -> str:
        advice = "" if self.built else ' Set "build": true in the config, so that each is built.'
        return f"{what} belongs to the project, and is not from the measured commit.{advice}"


@cache  # Every case asks again about every module.
def _lies_in(file: str, folder: str) -> bool:
    return Path(file).resolve().is_relative_to(folder)


def loaded_libraries() -> list[str]:
    """Extension modules, and whatever `torch.ops.load_library` or ctypes has opened."""
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    files = {line.split(maxsplit=5)[-1] for line in lines if ".so" in line}
    return sorted(filter(_LIBRARY.fullmatch, files))


def project_libraries(root: str | None) -> list[Path]:
    """Those that a commit's build holds, or that its package has compiled at import."""
    folders = [
        f"{Path(own).resolve()}{os.sep}"
        for own in (root, os.environ.get("TORCH_EXTENSIONS_DIR"))
        if own
    ]
    return [Path(file) for file in loaded_libraries() if file.startswith(tuple(folders))]
