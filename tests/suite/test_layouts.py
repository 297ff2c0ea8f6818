"""Packages that need no build, however their repositories hold them."""

import subprocess

import pytest

from kernelzoo_bench.asv.project import load_project
from kernelzoo_bench.schema.errors import UserError
from kernelzoo_bench.suite.building.cache import BuildCache, Sources
from kernelzoo_bench.suite.building.install import Installer

from ..toys import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def installed(project, working_tree=False):
    loaded = load_project(project.root / "asv.conf.json")
    commit = None if working_tree else project.git("rev-parse", "HEAD")
    root = Installer(loaded, print).install(commit, project.root.parent / "root").root
    return {str(p.relative_to(root)): p.read_text() for p in root.rglob("*") if p.is_file()}


def test_what_an_archive_would_drop_is_kept(project):
    project.write(".gitattributes", "src/toy/table.txt export-ignore")
    project.write("src/toy/table.txt", "1")
    project.commit()
    assert installed(project)["toy/table.txt"] == "1"


@pytest.mark.parametrize("working_tree", [False, True])
def test_links_are_followed_and_their_targets_watched(project, working_tree):
    project.write("common/tiles.py", "TILE = 1")
    project.commit()
    (project.root / "src/toy/common").symlink_to("../../common")
    project.commit()
    assert installed(project, working_tree)["toy/common/tiles.py"] == "TILE = 1"
    assert "common" in load_project(project.root / "asv.conf.json").source_paths


def test_a_link_out_of_the_repository_is_refused(project):
    project.commit()
    (project.root / "src/toy/outside.py").symlink_to(__file__)
    project.commit()
    with pytest.raises(UserError, match="src/toy/outside.py links to"):
        installed(project)


def test_a_submodule_is_taken_at_the_commit_that_is_pinned(project, tmp_path):
    other = Project(tmp_path / "other")
    other.commit(cost=1)
    project.commit()
    project.git(
        "-c", "protocol.file.allow=always", "submodule", "add", str(other.root), "src/toy/lib"
    )
    project.commit()
    (project.root / "src/toy/lib/src/toy/__init__.py").write_text("Not committed")
    assert installed(project)["toy/lib/src/toy/__init__.py"].startswith("COST=1")
    project.git("submodule", "deinit", "--force", "--all")
    assert "toy/lib/src/toy/__init__.py" in installed(project)
    subprocess.run(["rm", "-rf", project.root / ".git/modules"], check=True)
    with pytest.raises(UserError, match="needs the submodule src/toy/lib"):
        installed(project)


def test_a_generated_version_file_is_made_up_without_a_build(project):
    project.write("pyproject.toml", '[tool.setuptools_scm]\nversion_file = "src/toy/_version.py"')
    commit = project.commit("from ._version import __version__, version_tuple")
    assert "Building " + commit[:8] not in project.asv("run")
    assert project.stored(commit, "track_cost") == [1]


def test_a_single_module(project):
    project.write("toy.py", "COST = SPEEDUP = 3")
    commit = project.commit(None)
    project.write("toy.py", "COST = SPEEDUP = 4")
    project.asv("run")
    assert project.stored(commit, "track_cost") == [3]


def test_the_hubs_layout_where_it_is_pure_python(project):
    project.write("build.toml", '[general]\nname = "toy"\nuniversal = true')
    project.write("torch-ext/toy/__init__.py", "from ._ops import add_op_namespace_prefix")
    project.commit(None)
    scope = {}
    exec(installed(project)["toy/_ops.py"], scope)
    assert scope["add_op_namespace_prefix"]("silu") == "_toy::silu"
    project.write("build.toml", '[kernel.silu]\nbackend = "cuda"')
    with pytest.raises(UserError, match=r"compiled kernels \(silu\)"):
        installed(project, working_tree=True)


@pytest.mark.parametrize(
    ("changed", "builds"),
    [
        ("toy/ops.py", 1),
        ("docs/page.txt", 1),
        ("toy/generate.py", 2),  # setup.py names it.
        ("toy/compiled.py", 2),
        ("toy/listed.py", 2),
        ("toy/new/ops.py", 2),
        ("toy/kernel.cuh", 2),
    ],
)
def test_only_what_a_build_merely_copies_is_laid_over_a_kept_one(
    project, tmp_path, changed, builds
):
    names = ["toy/ops.py", "toy/generate.py", "toy/compiled.py", "toy/listed.py"]
    for name in names:
        project.write(name, "old")
    project.write("setup.py", "run('toy/generate.py')")
    built = []

    def build(root):
        built.append(root)
        subprocess.run(["cp", "-r", project.root / "toy", root], check=True)
        (root / "toy/compiled.abi3.so").touch()

    for root in (tmp_path / "first", tmp_path / "second"):
        sources = Sources(project.root, project.root / "toy", ["docs", ".git"], ["toy/l*.py"])
        BuildCache(tmp_path / "cache", 2).install(sources, sources.key(), root, build)
        project.write(changed, "new")
    assert len(built) == builds
    assert changed.startswith("docs") or (tmp_path / "second" / changed).read_text() == "new"
