"""Put one version of a project's modules into a folder of their own."""

import importlib.metadata
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...measure.host import installed_version
from ...schema.errors import UserError
from ...store import checkout
from ...store.git import GitError
from ...store.packages import installation_digest, modules_in
from ..project import Project
from ..provenance import Provenance
from . import layout
from .cache import BuildCache, Sources
from .commands import Build, BuildError

_KEPT_BUILDS = 8
# These change what a compiler makes of the same sources.
_COMPILER_VARIABLES = (
    *("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "CMAKE_ARGS", "CUDA_HOME"),
    *("NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS", "TORCH_CUDA_ARCH_LIST", "CUDAARCHS", "DEBUG"),
)
_THE_TRACKERS = {__name__.partition(".")[0], "kernelzoo_benchmarks", "asv"}


@dataclass(frozen=True)
class Installed:
    root: Path
    digest: str
    provenance: Provenance


@dataclass(frozen=True)
class Installer:
    project: Project
    say: Callable[[str], None]
    layers: Sequence[Path] = ()
    """Folders of pinned packages, which a build sees before the host's."""
    environ: Mapping[str, str] = field(default_factory=dict)
    """More variables for a build."""
    _failures: dict[str, BuildError] = field(default_factory=dict)

    def install(self, commit: str | None, root: Path) -> Installed:
        """None is the working tree. A commit that does not build gets a package that says so."""
        shutil.rmtree(root, ignore_errors=True)
        root.mkdir(parents=True)
        built = bool(why := self.project.why_build(commit))
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            if built:
                try:
                    self._build(commit, why, Path(scratch).resolve(), root)
                except BuildError as error:
                    self._stand_in(root, f"raise ImportError({error.reason!r})\n")
            else:
                self._copy(commit, Path(scratch).resolve(), root)
        return Installed(root, installation_digest(root), self._provenance(root, built))

    def _copy(self, commit: str | None, scratch: Path, root: Path) -> None:
        project, places = self.project, self.project.package_dirs
        tree = project.repository.path if commit is None else self._checkout(commit, scratch)
        if not (package := layout.package_in(tree, places)):
            self._check_absence(commit)
            self.say(f"Commit {str(commit)[:8]} has no {_markers(places)}.")
            self._stand_in(root, "")  # It has no ops, so its cases are skipped.
            return
        for link in checkout.links_in(package):
            if not link.exists() or (commit and not link.resolve().is_relative_to(tree)):
                where = f"{link.relative_to(tree)} links to {link.readlink()}"
                raise UserError(f"{where}, which is not a file of {_name(commit)}.")
        if commit is None:
            self._refuse_built_in_place(package)
        if package.is_file():
            shutil.copyfile(package, root / package.name)
            return
        shutil.copytree(
            package, root / package.name, ignore=shutil.ignore_patterns("__pycache__", ".git")
        )
        read = project.reader(commit)
        for name in layout.version_files(read):
            if (file := tree / project.subdir / name).is_relative_to(package):
                layout.complete_version(root / file.relative_to(package.parent))
        if package.parent.name == layout.HUB_FOLDER:
            layout.check_hub_layout(read)
            layout.complete_hub_package(root / package.name)

    def _checkout(self, commit: str, scratch: Path) -> Path:
        repository = self.project.repository
        checkout.copy_commit(repository, commit, scratch / "part", self.project.package_dirs)
        if not any(checkout.links_in(scratch / "part")):
            return scratch / "part"
        checkout.copy_commit(repository, commit, scratch / "whole")
        return scratch / "whole"

    def _check_absence(self, commit: str | None) -> None:
        """Under a wrong name, every case would be skipped or measure some other package."""
        repository, places = self.project.repository, self.project.package_dirs
        if commit is None:
            raise GitError(f"The working tree {repository.path} has no {_markers(places)}.")
        if not repository.git(
            "rev-list", "-1", "--all", "--", *(str(layout.marker(Path(p))) for p in places)
        ):
            raise GitError(
                f'No commit has {_markers(places)}. Set "package_dir" in the config to the folder '
                "of the package that the benchmarks import, and commit that package."
            )

    def _refuse_built_in_place(self, package: Path) -> None:
        repository = self.project.repository
        for file in layout.extension_modules(package):
            if not repository.git("ls-files", "--", str(file.relative_to(repository.path))):
                raise UserError(
                    f'{file} was built in place, so no commit has it. Set "build": true in the '
                    'config, or give it a "build_command", so that both sides are built.'
                )

    def _build(self, commit: str | None, why: str, scratch: Path, root: Path) -> None:
        project, tree = self.project, scratch / "tree"
        if commit:
            copies = checkout.copy_commit(project.repository, commit, tree)
        else:
            outputs = [project.env_dir, project.results_dir, project.html_dir, project.builds_dir]
            copies = checkout.copy_working_tree(
                project.repository, tree, [p.resolve() for p in outputs]
            )
        package = layout.package_in(tree, project.package_dirs)
        sources = Sources(
            tree, package, project.inert_paths, project.settings.get("build_inputs", [])
        )
        key = sources.key(*self._setting())
        if key in self._failures:
            raise self._failures[key]

        def build(into: Path) -> None:
            log, started = project.builds_dir / f"{key}.log", time.monotonic()
            self.say(f"Building {_name(commit)}, since {why}. The log is {log}")
            checkout.attach_git(copies)
            source, at = tree / project.subdir, copies[0].commit or ""
            try:
                Build(project.recipe, source, at, scratch, log, self.layers, self.environ).run(into)
            except BuildError as error:
                self.say(f"Could not build {_name(commit)}:\n{error.output}")
                self._failures[key] = error
                raise
            self._keep_to_the_project(into)
            self.say(f"Built {_name(commit)} in {time.monotonic() - started:.0f} s")

        cache = BuildCache(
            project.builds_dir, project.settings.get("build_cache_size", _KEPT_BUILDS)
        )
        if not cache.install(sources, key, root, build):
            self.say(f"Reusing a build of the same sources for {_name(commit)}")

    def _setting(self) -> list[str]:
        recipe = self.project.recipe
        pins = sorted(path.name for layer in self.layers for path in layer.glob("*.dist-info"))
        variables = {name: os.environ.get(name) for name in _COMPILER_VARIABLES} | {**self.environ}
        facts = (
            recipe.build,
            recipe.install,
            sys.version,
            installed_version("torch"),
            pins,
            variables,
        )
        return [*map(str, facts), self.project.subdir]

    def _keep_to_the_project(self, root: Path) -> None:
        """The benchmarks and the tracker are today's, even if a wheel holds them too."""
        for name in {*_THE_TRACKERS, self.project.benchmark_dir.name} - {self.project.package}:
            shutil.rmtree(root / name, ignore_errors=True)
        if self.project.package not in (names := _module_names(root)):
            raise UserError(
                f"The build installed {', '.join(names) or 'nothing'}, and not "
                f"{self.project.package}. "
                'Set "package_dir" in the config to the module that the benchmarks import.'
            )

    def _stand_in(self, root: Path, source: str) -> None:
        """Without one, a copy that is installed here would be measured."""
        (root / self.project.package).mkdir()
        (root / self.project.package / "__init__.py").write_text(source)

    def _provenance(self, root: Path, built: bool) -> Provenance:
        project, names = self.project, set(_module_names(root))
        tree = project.repository.path
        foreign = {
            tree / project.subdir,
            *((tree / place).parent for place in project.package_dirs),
        }
        for place in project.package_dirs:
            foreign |= {library.parent for library in layout.extension_modules(tree / place)}
        for name in {project.name, project.package}:
            with suppress(importlib.metadata.PackageNotFoundError):
                copy = importlib.metadata.distribution(name)
                files = [file for file in copy.files or () if file.suffix in (".py", ".so")]
                own = {file.parts[0].partition(".")[0] for file in files}
                own |= set((copy.read_text("top_level.txt") or "").split())
                if project.package in own:
                    names |= own
                    libraries = (f for f in files if f.suffix == ".so" and len(f.parts) > 1)
                    foreign |= {Path(str(file.locate())).resolve().parent for file in libraries}
        names -= {*_THE_TRACKERS, project.benchmark_dir.name, "tests", "test"} - {project.package}
        names = {name for name in names if name.isidentifier() and not name.startswith("__")}
        return Provenance(str(root.resolve()), sorted(names), sorted(map(str, foreign)), built)


def _module_names(root: Path) -> list[str]:
    return sorted({path.name.partition(".")[0] for path in modules_in(root)})


def _name(commit: str | None) -> str:
    return commit[:8] if commit else "the working tree"


def _markers(places: Sequence[str]) -> str:
    return " or ".join(str(layout.marker(Path(place))) for place in places[:2])
