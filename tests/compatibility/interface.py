"""Describe the released interface as JSON, using nothing but released names.

At a release, `python -m tests.compatibility.interface` writes `released.json` again.
"""

import argparse
import inspect
import itertools
import json
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

from torch._library.custom_ops import OPDEFS

from kernelzoo_bench.asv.benchmark import KernelBenchmark
from kernelzoo_bench.cli.main import main

from ..toys import KERNEL_BENCHMARKS, Project

RELEASED = Path(__file__).with_name("released.json")
ROOT = Path(__file__).parents[2]
MODULES = {
    **dict.fromkeys(("kernelzoo", "kernelzoo.nn", "kernelzoo.optim", "kernelzoo.moe")),
    "kernelzoo.integrations.layers": None,
    "kernelzoo_bench.case": [
        "Case",
        "Draw",
        "Function",
        "Outputs",
        "Unavailable",
        "dtype_named",
        "require",
    ],
    "kernelzoo_bench.workload": ["SetUp", "Workload"],
    "kernelzoo_bench.asv.benchmark": ["HARNESS_REVISION", "KernelBenchmark", "WallClockBenchmark"],
    "kernelzoo_bench.asv.plugin": ["setup"],
}
"""None stands for the module's `__all__`."""
TRAITS = ("figure", "unit", "kernel_case", "higher_is_better", "host_clock", "witness")
# Their keys are data, and no part of the format.
OPEN_MAPS = ("params", "versions", "python_seconds", "absent_peers", "tiles")


def signatures():
    """Each public name and method, with the parameters of those that can be called."""
    found = {}
    for module_name, names in MODULES.items():
        module = import_module(module_name)
        for name in names or module.__all__:
            value = getattr(module, name)
            found[f"{module_name}.{name}"] = _parameters(value)
            for member, own in inspect.getmembers(value) if inspect.isclass(value) else ():
                ours = str(getattr(own, "__module__", "")).startswith("kernelzoo")
                if ours and callable(own) and (member == "__call__" or member[0] != "_"):
                    found[f"{module_name}.{name}.{member}"] = _parameters(own)
    return found


def _parameters(value):
    plain = inspect.isfunction(value) or inspect.ismethod(value)
    if not (plain or (inspect.isclass(value) and not issubclass(value, BaseException))):
        return []
    stars = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": "keyword "}
    return [
        stars.get(p.kind.name, "") + p.name + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(value).parameters.values()
    ]


def pickled_classes():
    """A pickle names a class by the module that defines it."""
    modules = [import_module(f"kernelzoo.{name}") for name in ("nn", "optim", "moe")]
    classes = [getattr(module, name) for module in modules for name in module.__all__]
    return sorted(f"{own.__module__}:{own.__qualname__}" for own in classes)


def custom_ops():
    import_module("kernelzoo")
    ours = (op for name, op in OPDEFS.items() if name.startswith("kernelzoo::"))
    return sorted(str(op._opoverload._schema) for op in ours)


def command_lines():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.return_value.run.return_value = 0
        main([])
    (commands,) = [a.choices for a in parse.call_args.args[0]._actions if a.choices]
    return {
        name: [
            f"{flag} nargs={action.nargs} default={action.default!r}"
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
        ]
        for name, parser in commands.items()
    }


def benchmark_traits():
    module = import_module("kernelzoo_bench.asv.benchmark")
    return {
        f"{kind}.{name}": {
            trait: getattr(method, trait) for trait in TRAITS if hasattr(method, trait)
        }
        for kind in ("KernelBenchmark", "WallClockBenchmark")
        for name, method in inspect.getmembers(getattr(module, kind))
        if name.startswith("track_")
    }


def case_names():
    """With the name of the benchmark, these are what a stored series is known by."""
    modules = [import_module(f"benchmarks.{p.stem}") for p in ROOT.glob("benchmarks/bench_*.py")]
    suites = {
        own
        for module in modules
        for name, own in inspect.getmembers(module, inspect.isclass)
        if issubclass(own, KernelBenchmark) and not inspect.isabstract(own) and name[0] != "_"
    }
    return sorted(str(s.case_id(p)) for s in suites for p in itertools.product(*s.params))


def site_addresses(folder):
    with mock.patch("builtins.print"):
        assert main(["site", str(ROOT / "results"), "--out", str(folder)]) == 0
    pages = [path for suffix in ("html", "svg", "xml") for path in folder.rglob(f"*.{suffix}")]
    return sorted(str(page.relative_to(folder)) for page in pages if "graphs" not in page.parts)


def report_keys(folder):
    """Run each command that writes JSON on a commit that takes more memory, and list the keys."""
    accept = {"cases": "Other", "figure": "error", "up_to": "10%", "reason": "A test"}
    project = Project(folder, KERNEL_BENCHMARKS)
    project.commit("def triple(x): return x * 3")
    project.configure(check={"accept": [accept], "thresholds": {"cpu_time": "900%"}})
    project.commit("def triple(x): return x.repeat(9)[: len(x)] * 3")
    project.asv("run", "ALL", "-b", "Triple.track_peak_memory")
    commands = {"bench": 0, "check HEAD~ HEAD": 1, "bisect HEAD~": 1, "history": 1}
    found = {}
    for command, code in commands.items():
        output = project.kernelzoo(*command.split(), "-b", "Triple", "--format", "json", code=code)
        found[command.split()[0]] = sorted(set(_key_paths(json.loads(output))))
    return found


def _key_paths(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _key_paths(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}{key}"
            # A bisection holds two whole reports of a check.
            if key not in (*OPEN_MAPS, "overall", "last_step"):
                yield from _key_paths(item, f"{path}{key}.")


if __name__ == "__main__":
    quick = (signatures, pickled_classes, custom_ops, command_lines, benchmark_traits, case_names)
    described = {part.__name__: part() for part in quick}
    for part in (site_addresses, report_keys):
        with tempfile.TemporaryDirectory() as scratch:
            described[part.__name__] = part(Path(scratch))
    RELEASED.write_text(json.dumps(described, indent=1) + "\n")
