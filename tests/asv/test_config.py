import json
import subprocess
import sys

import pytest

from kernelzoo_bench.asv.project import load_project
from kernelzoo_bench.cli.main import main

from ..toys import CONFIG

GOOD = json.dumps(CONFIG, indent=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD.replace('"toy",', '"toy"'), "line 4"),
        (f"[{GOOD}]", "expected one JSON object"),
        (GOOD.replace('"repo"', '"project"'), 'Duplicate key "project"'),
        (json.dumps(CONFIG | {"branches": "main"}), '"branches" is "main"; expected a list'),
        (json.dumps(CONFIG | {"version": 1.0}), '"version" is 1.0; expected an integer'),
        (json.dumps(CONFIG | {"project": None}), '"project" is null; expected a string'),
        (json.dumps(CONFIG | {"launch_method": "fork"}), 'expected "forkserver" or "spawn"'),
        (GOOD.replace('".kernelzoo', '"kernelzoo'), 'write it as ".kernelzoo_bench.asv.plugin"'),
        (GOOD.encode("utf-16"), "not UTF-8"),
    ],
    ids=range(9),
)
def test_a_mistake_is_named_without_a_traceback(plain, text, message):
    (plain.root / "asv.conf.json").write_bytes(text if isinstance(text, bytes) else text.encode())
    output = plain.asv("run", code=1)
    assert message in output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "asv.conf.json"),
        ("[]", "expected one JSON object"),
        (json.dumps(CONFIG | {"plugins": []}), 'needs "plugins"'),
    ],
    ids=range(3),
)
def test_our_own_commands_name_a_mistake_in_a_config_without_the_plugin(
    tmp_path, capsys, text, message
):
    (tmp_path / "asv.conf.json").write_text(text)
    assert main(["history", "--config", str(tmp_path / "asv.conf.json")]) == 2
    assert message in capsys.readouterr().err


OTHERS = '{"version": 1, "repo": "a", "repo": ".", "repo_subdir": null, "regresion_thresholds": {}}'
LOAD = """
import sys
from asv import plugin_manager
from asv.config import Config
conf = Config.load()
print(conf.repo, hasattr(conf, "file"), "kernelzoo_bench" in sys.modules)
"""


@pytest.mark.parametrize(
    ("text", "imports_us"),
    [(OTHERS, False), (f'// "plugins": [".kernelzoo_bench.asv.plugin"]\n{OTHERS}', True)],
    ids=["no mention", "in a comment"],
)
def test_another_projects_config_is_left_to_asv(tmp_path, text, imports_us):
    (tmp_path / "asv.conf.json").write_text(text)
    done = subprocess.run(
        [sys.executable, "-c", LOAD], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == (f". False {imports_us}\n", "")


def test_what_asv_accepts_our_commands_accept(tmp_path):
    for text in (OTHERS, json.dumps(CONFIG | {"repo_subdir": None})):
        (tmp_path / "asv.conf.json").write_text(text)
        assert load_project(tmp_path / "asv.conf.json").package_dirs[0].startswith("src/")


def test_comments_a_byte_order_mark_and_windows_line_ends_are_fine(plain):
    text = "\ufeff// Ours.\n" + GOOD.replace("\n}", ",\n}")
    (plain.root / "asv.conf.json").write_bytes(text.replace("\n", "\r\n").encode())
    commit = plain.commit()
    plain.asv("run")
    assert plain.measured() == {commit}


def test_a_misspelt_key_draws_a_warning_and_another_plugins_key_does_not(plain):
    plain.configure(regression_thresholds={}, build_cache_size=2)
    plain.commit()
    output = plain.asv("run")
    assert 'did you mean "regressions_thresholds"?' in output
    assert output.count("did you mean") == 1
