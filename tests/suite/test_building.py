"""Each commit of a compiled project is built, and nothing else of the project is ever measured."""

import shutil
import subprocess
import sys

import pytest

from ..cli.test_check import CLOCK
from ..toys import KERNEL_BENCHMARKS, PLAIN_BENCHMARKS
from .compiled import SCIKIT_BUILD, Compiled, needs_a_compiler

pytestmark = needs_a_compiler

COST = "import toy_ext\nCOST *= toy_ext.work()\n"
# Each unit of work takes a millisecond of the toy's clock, and a buffer.
DOUBLE = f"""{CLOCK}
import toy_ext
def double(x):
    spend(1e-3 * toy_ext.work())
    scratch = [torch.empty_like(x) for _ in range(toy_ext.work())]
    return x + x
"""
ONE_CASE = ("-b", r"Double\(8")


def install_elsewhere(project):
    """As a developer's own `pip install .` does."""
    pip = "-m pip install -q --no-deps --no-build-isolation --target"
    source = shutil.copytree(project.root, project.home / "copy")
    subprocess.run(
        [sys.executable, *pip.split(), project.home / "site", source],
        env=project.environ,
        check=True,
    )
    project.environ["PYTHONPATH"] = str(project.home / "site")
    (project.home / "builds").write_text("")


def test_each_commit_gets_its_own_binary_and_an_unchanged_one_is_not_built_again(tmp_path):
    commands = {
        "build_command": ["python -m pip wheel -w {build_cache_dir} {build_dir}"],
        "install_command": ["in-dir={env_dir} pip install --force-reinstall {wheel_file}"],
    }
    project = Compiled(tmp_path, PLAIN_BENCHMARKS, **commands)
    commits = [project.work(1).commit(COST)]
    install_elsewhere(project)
    commits.append(project.work(20).commit(COST))
    project.write("src/toy/more.py", "FACTOR = 2")
    project.write("docs/notes.txt", "No build reads this.")
    commits.append(project.commit(COST + "from .more import FACTOR\nCOST *= FACTOR"))
    output = project.asv("run", "ALL")
    assert [project.stored(commit, "track_cost") for commit in commits] == [[1], [20], [40]]
    assert (project.builds, "Reusing a build" in output) == (2, True)
    assert "+1900%" in project.asv("compare", "HEAD~2", "HEAD~", code=1)
    listed = project.kernelzoo("backfill", "HEAD", "--changed", "--list")
    assert all(commit[:8] in listed for commit in commits)


def test_a_module_of_an_installed_copy_is_refused_if_nothing_is_built(tmp_path):
    project = Compiled(tmp_path, KERNEL_BENCHMARKS, build=False)
    project.work(1).commit(
        "try: import toy_ext\nexcept ImportError: pass\ndouble = lambda x: x + x"
    )
    install_elsewhere(project)
    output = project.asv("run", "-b", "Double.track_latency", code=2)
    assert "toy_ext" in output and "is not from the measured commit" in output


@pytest.mark.thorough
def test_a_check_builds_the_working_tree_and_bisect_finds_a_change_in_c(tmp_path):
    project = Compiled(tmp_path, KERNEL_BENCHMARKS)
    good = project.work(1).commit(DOUBLE)
    text = project.work(3).kernelzoo("check", *ONE_CASE, code=1)
    assert "cpu time +200%" in text and "2 more buffers" in text
    culprit = project.commit(DOUBLE)
    project.commit(DOUBLE + "# Harmless.")
    assert (
        culprit[:8] in project.kernelzoo("bisect", good, "HEAD", *ONE_CASE, code=1).splitlines()[-1]
    )
    assert project.builds == 2
    assert "speedup" in project.kernelzoo("bench", "--quick", *ONE_CASE)


@pytest.mark.thorough
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_scikit_build_core_builds_against_the_installed_torch(tmp_path):
    project = Compiled(tmp_path, KERNEL_BENCHMARKS, SCIKIT_BUILD)
    project.work(1).commit(DOUBLE)
    project.work(2).commit(DOUBLE)
    text = project.kernelzoo("check", "HEAD~", "HEAD", *ONE_CASE, code=1)
    assert "cpu time +100%" in text and "one more buffer" in text


def test_a_commit_that_does_not_build_fails_with_the_compilers_words(tmp_path):
    project = Compiled(tmp_path, KERNEL_BENCHMARKS)
    project.work("undeclared").commit(DOUBLE)
    output = project.asv("run", "-b", "Double.track_latency", code=2)
    assert "The whole log is" in output and "failed: ImportError: the build failed (csrc/" in output
    assert project.builds == 1


def test_a_binary_that_was_built_in_place_is_refused(tmp_path):
    project = Compiled(tmp_path, KERNEL_BENCHMARKS, {".gitignore": ".asv\n*.so"})
    project.commit("double = lambda x: x + x")
    project.write("src/toy/_C.so", "")
    with project.start_kernelzoo("check", *ONE_CASE) as process:
        assert "_C.so was built in place" in process.communicate()[1]
    assert process.returncode == 2
