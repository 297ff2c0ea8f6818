"""Choose and write a new project's files."""

import json
import keyword
import re
import shlex
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..asv.config import PLUGIN
from ..asv.project import load_project
from ..schema.errors import UserError
from ..store.git import GitError, Repository
from ..suite.building import layout

WORKFLOW = ".github/workflows/benchmarks.yml"

_NOT_THE_PACKAGE = {"benchmarks", "docs", "examples", "scripts", "test", "tests", "tools"}
_NOT_A_MODULE = re.compile(r"setup|conftest|noxfile|versioneer|(test|bench).*|.*_test")
_OF_A_PROJECT = ("pyproject.toml", "setup.py", "CMakeLists.txt", "meson.build", "build.toml")
_IGNORED = ("/.asv/", "__pycache__/")
_TEMPLATES = Environment(
    loader=PackageLoader(__name__.rpartition(".")[0], "files"),
    undefined=StrictUndefined,
    keep_trailing_newline=True,
    trim_blocks=True,
    # GitHub's expressions use the usual braces.
    variable_start_string="<<",
    variable_end_string=">>",
)
_TEMPLATES.filters["quoted"] = shlex.quote


class StarterError(UserError):
    pass


@dataclass(frozen=True)
class Plan:
    root: Path
    files: dict[str, str]
    package_dir: str
    example: str
    own_function: bool
    """Whether the example measures a function of the package, which it does only in a new one."""
    why_built: str = ""


def plan(folder: Path, package_dir: str | None, github: bool) -> Plan:
    try:
        root = Path(Repository(folder).git("rev-parse", "--show-toplevel"))
    except GitError:
        raise StarterError(f"{folder} is not in a git repository; run `git init` there") from None
    branch = Repository(root).git("branch", "--show-current") or "main"
    branch = next((own for own in ("main", "master") if Repository(root).find(own)), branch)
    if any(root.glob("asv.conf.json*")):
        if not github:
            raise StarterError(
                f'{root} has an asv config already. Give it "plugins": ["{PLUGIN}"] and '
                '"environment_type": "layered", or move it away.'
            )
        return Plan(root, {WORKFLOW: _workflow_of(root)}, "", "", False)
    package = _package(root, package_dir)
    built = layout.why_build(layout.reader(root))
    is_new = not (built or layout.marker(root / package).exists())
    if package.parent.name == layout.HUB_FOLDER:
        layout.check_hub_layout(layout.reader(root))
    # asv imports every module of its folder, so another's scripts are no company.
    taken = [name for name in ("benchmarks", "results", "html") if (root / name).exists()]
    names = {
        name: f"asv_{name}" if name in taken else name for name in ("benchmarks", "results", "html")
    }
    config = {
        "version": 1,
        "project": root.name,
        "repo": ".",
        "branches": [branch],
        "package_dir": package.as_posix(),
        "plugins": [PLUGIN],
        "environment_type": "layered",
        "launch_method": "forkserver",
        "benchmark_dir": names["benchmarks"],
        "env_dir": ".asv/env",
        "results_dir": names["results"],
        "html_dir": names["html"],
    }
    example = f"{names['benchmarks']}/bench_example.py"
    files = {
        "asv.conf.json": json.dumps(config, indent=4) + "\n",
        f"{names['benchmarks']}/__init__.py": "",
        example: _render(
            "bench_example.py", package=package.name.removesuffix(".py"), is_new=is_new
        ),
        ".gitignore": "".join(f"{line}\n" for line in (*_IGNORED, f"/{names['html']}/")),
    }
    if is_new:
        files[str(layout.marker(package))] = _render("package.py")
    if github:
        files[WORKFLOW] = workflow(branch, names["results"], names["html"])
    return Plan(root, files, package.as_posix(), example, is_new, built)


def workflow(branch: str, results: str = "results", html: str = "html", setup: str = "") -> str:
    """`setup` is a command that installs kernelzoo, where the runner does not have it."""
    return _render("benchmarks.yml", branch=branch, results=results, html=html, setup=setup)


def write(planned: Plan) -> list[str]:
    """Return the files that changed. It only adds to .gitignore, and overwrites nothing."""
    root, files = planned.root, dict(planned.files)
    ignored = files.pop(".gitignore", "").splitlines()
    if there := [name for name in files if (root / name).exists() or (root / name).is_symlink()]:
        raise StarterError(f"{root / there[0]} exists, so nothing was written")
    # The config goes last, since a repository that has one counts as set up.
    for name in sorted(files, key=lambda name: name == "asv.conf.json"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(files[name], encoding="utf-8")
    path = root / ".gitignore"
    old = path.read_bytes() if path.exists() else b""
    if new := [line for line in ignored if line.encode() not in old.splitlines()]:
        with path.open("a", encoding="utf-8") as file:
            file.write("\n" * (old[-1:] not in (b"", b"\n")) + "".join(f"{line}\n" for line in new))
    return [*files, *[".gitignore"] * bool(new)]


def _workflow_of(root: Path) -> str:
    project = load_project(next(root.glob("asv.conf.json*")))
    return workflow(project.branch_names[0], project.conf.results_dir, project.conf.html_dir)


def _render(name: str, **context: object) -> str:
    return _TEMPLATES.get_template(f"{name}.jinja").render(context)


def _package(root: Path, given: str | None) -> Path:
    if given:
        path = Path(given).resolve() if Path(given).exists() else (root / given).resolve()
        if not (
            path.is_relative_to(root)
            and path != root
            and _is_importable(path.name.removesuffix(".py"))
        ):
            raise StarterError(f"--package is {given!r}; expected an importable folder in {root}")
        return path.relative_to(root)
    parents = ("", "src/", "python/", f"{layout.HUB_FOLDER}/")
    marks = [mark for parent in parents for mark in root.glob(f"{parent}*/__init__.py")]
    found = [m.parent.relative_to(root) for m in marks if m.parent.name not in _NOT_THE_PACKAGE]
    found = sorted(path for path in found if _is_importable(path.name))
    if not found:
        files = (path for parent in parents for path in root.glob(f"{parent}*.py"))
        modules = (path for path in files if not _NOT_A_MODULE.fullmatch(path.stem))
        found = sorted(path.relative_to(root) for path in modules if _is_importable(path.stem))
    if len(found) > 1:
        raise StarterError(
            f"choose the package to track with --package: {', '.join(map(str, found))}"
        )
    if found:
        return found[0]
    signs = [name for name in _OF_A_PROJECT if (root / name).exists()]
    if signs:
        raise StarterError(
            f"{root} has {signs[0]}, but no package where one usually lies. Name its folder with "
            "--package, or for an extension without one, the module that its build installs."
        )
    name = re.sub(r"\W+", "_", root.name.lower(), flags=re.ASCII).strip("_")
    free = _is_importable(name) and not (name in sys.stdlib_module_names or find_spec(name))
    usable = free and name not in _NOT_THE_PACKAGE and not any(root.glob(f"{name}*"))
    return Path(name if usable else "my_kernels")


def _is_importable(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)
