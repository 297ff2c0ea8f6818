"""`kernelzoo init`, and kernelzoo as a new user installs it."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from kernelzoo_bench.cli.main import main

from ..scripting.test_bench import USERS_TESTS
from ..service.servers import GitHub, Server, serving
from ..site.sites import Site

ROOT = Path(__file__).parents[2]


@pytest.fixture
def repository(tmp_path):
    subprocess.run(["git", "init", "-q", "--initial-branch=trunk", tmp_path / "My Ops"], check=True)
    return tmp_path / "My Ops"


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("mine")


def config(root):
    return json.loads((root / "asv.conf.json").read_text())


class Installed:
    """A new environment that has this one's libraries, and not its kernelzoo."""

    def __init__(self, folder, source):
        virtualenv = [sys.executable, "-m", "virtualenv", "--no-seed", "--no-periodic-update", "-q"]
        subprocess.run([*virtualenv, folder], check=True)
        self.bin = folder / "bin"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        libraries = [*site.getsitepackages(), *(p for p in sys.path if p.endswith("site-packages"))]
        (self.packages / "libraries.pth").write_text("\n".join(libraries))
        self.environ = {
            k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "KERNELZOO"))
        }
        self.environ |= {"CUDA_VISIBLE_DEVICES": ""}
        offline = "--no-index --no-deps --no-build-isolation --no-compile --ignore-installed"
        self.run(folder, "python", "-m", "pip", "install", *offline.split(), source)

    def run(self, cwd, program, *arguments, code=0):
        command = [self.bin / program, *arguments]
        done = subprocess.run(command, cwd=cwd, env=self.environ, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr


@pytest.mark.thorough
def test_a_new_user_with_a_wheel_and_an_empty_repository(tmp_path, repository):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    new = Installed(tmp_path / "env", next(tmp_path.glob("*.whl")))
    where = new.run(tmp_path, "python", "-c", "import kernelzoo_bench as k; print(k.__file__)")
    assert where.startswith(str(new.packages))
    assert "speedup" in new.run(tmp_path, "kernelzoo", "bench", "--quick", "-b", r"\.RMSNorm\(1,")

    def commit(subject):
        git = ["git", "-C", repository, "-c", "user.name=T", "-c", "user.email=t@example.invalid"]
        subprocess.run([*git, "add", "-A"], check=True)
        subprocess.run([*git, "commit", "-qm", subject], check=True)

    new.run(repository, "kernelzoo", "init")
    assert len((repository / "benchmarks/bench_example.py").read_text().splitlines()) <= 20
    assert "speedup" in new.run(repository, "kernelzoo", "bench", "--quick", "-b", "64")
    commit("Start")
    watch = ("kernelzoo", "watch", "--once", "-b", r"track_peak_memory\(64")
    new.run(repository, *watch)
    package = repository / "my_ops/__init__.py"
    package.write_text(package.read_text().replace("silu(x)", "silu(x).clone()"))
    commit("Copy the result")
    with serving(Server()) as webhook, serving(GitHub()) as github:
        new.environ |= {"KERNELZOO_WEBHOOK_URL": webhook.url} | github.environ
        new.run(repository, *watch, code=1)
        new.run(repository, "kernelzoo", "comment", "7", "asv.conf.json")
    assert ([alert["event"] for alert in webhook.take()], len(github.comments)) == (
        ["regression"],
        1,
    )
    new.run(repository, "kernelzoo", "export", "-o", tmp_path / "all.csv")
    new.run(tmp_path, "kernelzoo", "import", "all.csv", "--results", "copy")
    assert "peak memory +100%" in new.run(tmp_path, "kernelzoo", "history", "copy", code=1)
    (tmp_path / "test_user.py").write_text(USERS_TESTS)
    tested = new.run(tmp_path, "python", "-m", "pytest", "test_user.py", code=1)
    assert "1 failed, 2 passed" in tested and "= kernelzoo =" in tested
    new.run(tmp_path, "kernelzoo", "site", repository / "results", "--out", "elsewhere")
    (entry,) = Site.at(tmp_path / "elsewhere").feed()
    for text in ("Copy the result", "peak memory +100%", "Confirmed by measuring again"):
        assert text in entry


def test_an_install_from_a_git_url(tmp_path, repository):
    source = tmp_path / "source"
    junk = shutil.ignore_patterns("__pycache__")
    for name in ("src", "benchmarks"):
        shutil.copytree(ROOT / name, source / name, ignore=junk)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    script = (
        "git init -q && git add -A && git -c user.name=T -c user.email=t@t.invalid commit -qm A"
    )
    subprocess.run(script, shell=True, cwd=source, check=True)
    new = Installed(tmp_path / "env", f"git+{source.as_uri()}")
    assert "RMSNorm" in new.run(tmp_path, "kernelzoo", "bench", "--list")
    new.run(repository, "kernelzoo", "init", "--github")
    new.run(repository, "kernelzoo", "site")
    assert Site.at(repository / "html").verdict == "No results yet"


def test_what_is_there_is_used_and_left_alone(repository):
    own = ("src/fast/__init__.py", "tests/__init__.py", "benchmarks/run.py", "html/a", ".gitignore")
    write(repository, *own)
    assert main(["init", str(repository / "tests")]) == 0
    wanted = {"package_dir": "src/fast", "benchmark_dir": "asv_benchmarks", "html_dir": "asv_html"}
    assert config(repository).items() >= (wanted | {"branches": ["trunk"]}).items()
    assert all((repository / name).read_text().splitlines()[0] == "mine" for name in own)
    assert 'require("fast", ' in (repository / "asv_benchmarks/bench_example.py").read_text()


@pytest.mark.parametrize("name", ["torch", "json", "3d", "class", "tests"])
def test_a_new_package_hides_no_other(tmp_path, name):
    subprocess.run(["git", "init", "-q", tmp_path / name], check=True)
    assert main(["init", str(tmp_path / name)]) == 0
    assert config(tmp_path / name)["package_dir"] == "my_kernels"


@pytest.mark.parametrize(
    ("files", "package"),
    [
        (["fast.py", "setup.py", "test_fast.py"], "fast.py"),
        (["build.toml", "torch-ext/silu/__init__.py"], "torch-ext/silu"),
    ],
)
def test_other_layouts_are_found(repository, files, package):
    write(repository, *files)
    assert main(["init", str(repository)]) == 0
    assert config(repository)["package_dir"] == package


def test_an_extension_without_a_package_gets_no_empty_one(repository, capsys):
    (repository / "setup.py").write_text("setup(ext_modules=[Extension('fast', ['fast.c'])])")
    assert main(["init", str(repository)]) == 2
    assert "--package" in capsys.readouterr().err
    assert main(["init", str(repository), "--package", "fast"]) == 0
    assert "Each commit will be built" in capsys.readouterr().out
    assert not (repository / "fast").exists()


def test_a_workflow_added_later_follows_the_config(repository):
    write(repository, "results/mine")
    assert main(["init", str(repository)]) == main(["init", str(repository), "--github"]) == 0
    assert (
        "--work-tree=asv_results" in (repository / ".github/workflows/benchmarks.yml").read_text()
    )


@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        (["asv.conf.json"], [], "has an asv config already"),
        (["a/__init__.py", "b/__init__.py"], [], "--package: a, b"),
        ([], ["--package", "../outside"], "expected an importable folder"),
        ([".github/workflows/benchmarks.yml"], ["--github"], "exists, so nothing was written"),
    ],
)
def test_a_refusal_writes_nothing(repository, capsys, files, arguments, message):
    write(repository, *files)
    before = sorted(repository.rglob("*"))
    assert main(["init", str(repository), *arguments]) == 2
    assert message in capsys.readouterr().err
    assert sorted(repository.rglob("*")) == before
