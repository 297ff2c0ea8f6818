"""Find the benchmark classes in a folder, under the names that asv gives them."""

import importlib
import importlib.util
import inspect
import pkgutil
import sys
from pathlib import Path

from .asv.benchmark import KernelBenchmark

Suite = type[KernelBenchmark]


def load_suites(folder: Path) -> dict[str, Suite]:
    init = folder.resolve() / "__init__.py"
    if not init.is_file():
        raise FileNotFoundError(f"{folder} is not a folder of benchmarks: it has no __init__.py")
    root = init.parent.name
    if getattr(sys.modules.get(root), "__file__", None) != str(init):
        spec = importlib.util.spec_from_file_location(root, init)
        assert spec and spec.loader
        sys.modules[root] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[root])
    names = [root, *(m.name for m in pkgutil.walk_packages([str(init.parent)], f"{root}."))]
    return {
        member.suite_name(): member
        for module in map(importlib.import_module, names)
        for name, member in vars(module).items()
        if inspect.isclass(member)
        and issubclass(member, KernelBenchmark)
        and not (inspect.isabstract(member) or name.startswith("_"))
    }
