"""Programs written against the last release keep working, as docs/compatibility.md promises."""

import json
import pickle
import pkgutil

import pytest

from . import interface

RELEASED = json.loads(interface.RELEASED.read_text())


def positional(parameters):
    return [p for p in parameters if not p.startswith(("keyword ", "**"))]


def test_every_name_still_takes_its_arguments():
    now = interface.signatures()
    for name, old in RELEASED["signatures"].items():
        assert name in now
        bare = {new.partition("=")[0] for new in now[name]}  # One may gain a default.
        assert set(old) <= set(now[name]) | bare, name
        assert positional(now[name])[: len(positional(old))] == positional(old), name
        assert all("=" in new or "*" in new for new in set(now[name]) - set(old)), name


@pytest.mark.parametrize("part", ["custom_ops", "case_names"])
def test_nothing_is_lost_from(part):
    assert set(RELEASED[part]) - set(getattr(interface, part)()) == set()


def test_every_command_keeps_its_flags_and_their_defaults():
    now = interface.command_lines()
    for command, flags in RELEASED["command_lines"].items():
        assert set(flags) - set(now[command]) == set(), command


def test_benchmarks_are_described_to_asv_as_before():
    now = interface.benchmark_traits()
    assert {name: now.get(name) for name in RELEASED["benchmark_traits"]} == RELEASED[
        "benchmark_traits"
    ]


def test_pickles_find_their_classes():
    for name in RELEASED["pickled_classes"]:
        assert isinstance(pkgutil.resolve_name(name), type)


@pytest.mark.parametrize(
    ("kind", "part"),
    [
        ("RMSNorm", "norm"),
        ("MLP", "mlp"),
        ("DecoderLayer", "layer"),
        ("Attention", "rope"),
        ("ForCausalLM", "loss"),
    ],
)
def test_a_patched_modules_pickle_loads(kind, part):
    stock = getattr(pytest.importorskip("transformers.models.llama.modeling_llama"), f"Llama{kind}")
    # What the release writes before the module's state, in pickle's text protocol.
    recipe = f"(c{stock.__module__}\n{stock.__name__}\nV{part}\nF0.0\nI00\nt"
    module = pickle.loads(f"ckernelzoo.integrations.patching\n_new\n{recipe}R.".encode())
    assert isinstance(module, stock)
    assert type(module).forward is not stock.forward


def test_the_site_keeps_its_addresses(tmp_path):
    assert set(RELEASED["site_addresses"]) - set(interface.site_addresses(tmp_path)) == set()


@pytest.mark.thorough
def test_json_reports_keep_their_keys(tmp_path):
    now = interface.report_keys(tmp_path)
    for command, keys in RELEASED["report_keys"].items():
        assert set(keys) - set(now[command]) == set(), command
