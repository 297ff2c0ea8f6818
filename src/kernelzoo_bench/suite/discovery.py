"""Find the benchmark classes in a folder, under the names that asv gives them."""

import importlib
import importlib.util
import inspect
import pkgutil
import sys
from pathlib import Path

import torch

from ..case import Case, Unavailable
from ..schema.records import CaseId
from ..workload import Workload
from .benchmark import KernelBenchmark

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


def declare(suite: Suite, case_id: CaseId) -> Case | Workload:
    return suite().case(*case_id.params.values())


def runnable_case(
    suite: Suite, case_id: CaseId, device: torch.device, any_size: bool
) -> Case | Workload:
    """Return the case, or raise `Unavailable` with the reason to skip it."""
    case = declare(suite, case_id)
    if isinstance(case, Case) and case.ranks:
        raise Unavailable("it needs a process group, which only `kernelzoo profile` starts")
    if device.type == "cpu" and not case.suits_a_cpu and not any_size:
        raise Unavailable("too large for a CPU run")
    return case
