import json

import pytest

from ..toys import CONFIG

GOOD = json.dumps(CONFIG, indent=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD.replace('"toy",', '"toy"'), "line 4"),
        ("", "asv.conf.json"),
        ("[]", "expected one JSON object"),
        (GOOD.replace('"repo"', '"project"'), 'Duplicate key "project"'),
        (json.dumps(CONFIG | {"branches": "main"}), '"branches" is "main"; expected a list'),
        (json.dumps(CONFIG | {"version": 1.0}), '"version" is 1.0; expected an integer'),
        (json.dumps(CONFIG | {"project": None}), '"project" is null; expected a string'),
        (json.dumps(CONFIG | {"launch_method": "fork"}), 'expected "forkserver" or "spawn"'),
        (GOOD.replace('".kernelzoo', '"kernelzoo'), 'write it as ".kernelzoo_bench.asv.plugin"'),
        (json.dumps(CONFIG | {"plugins": []}), 'needs "plugins"'),
        (GOOD.encode("utf-16"), "not UTF-8"),
    ],
    ids=range(11),
)
def test_a_mistake_is_named_without_a_traceback(plain, text, message):
    (plain.root / "asv.conf.json").write_bytes(text if isinstance(text, bytes) else text.encode())
    output = plain.asv("run", code=1)
    assert message in output
    assert "Traceback" not in output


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
