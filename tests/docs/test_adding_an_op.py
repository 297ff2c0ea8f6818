"""Follow docs/adding-an-op.md in a copy of the repository."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.thorough
def test_the_op_on_the_page_passes_its_tests_and_is_measured(tmp_path):
    for folder in ("src", "benchmarks", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for name in ("pyproject.toml", "asv.conf.json"):
        shutil.copy(ROOT / name, tmp_path)
    page = (ROOT / "docs/adding-an-op.md").read_text()
    for name, code in re.findall(r"(?s)```python\n# (\S+)\n(.*?)```", page):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with (tmp_path / name).open("a") as file:
            file.write(code)

    def run(*arguments):
        env = os.environ | {"PYTHONPATH": str(tmp_path / "src")}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert " passed" in run("-m", "pytest", "-q", "tests/ops/test_reglu.py")
    command = "import sys; from kernelzoo_bench.cli.main import main; sys.exit(main())"
    assert "bench_reglu.ReGLU" in run("-c", command, "bench", "-b", r"ReGLU\(32", "--quick")
