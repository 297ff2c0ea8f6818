"""What the plugin assumes of asv's insides. A failure after an upgrade says what to re-read."""

import inspect
import pkgutil
from importlib.metadata import version

import pytest
from asv.results import Results

SIGNATURES = {
    "asv.commands.run:Run.run": "conf range_spec",
    "asv.commands.continuous:Continuous.run": "conf",
    "asv.commands.find:Find.run": "conf range_spec bench",
    "asv.commands.compare:Compare.run": "conf hash_1 hash_2 factor split only_changed sort machine",
    "asv.commands.compare:Compare.run_from_conf_args": "conf args",
    "asv.commands.continuous:Continuous.run_from_conf_args": "conf args",
    "asv.commands:make_argparser": "",
    "asv.console:log.set_nitems": "n",
    "asv.commands.publish:Publish.run": "conf range_spec pull",
    "asv.commands.run:run_benchmarks": "benchmarks env results",
    "asv.commands.find:run_benchmarks": "benchmarks env results",
    "asv.runner:get_spawner": "env benchmark_dir launch_method",
    "asv.runner:Spawner.run": "self name params_str profile_path result_file_name timeout cwd",
    "asv.config:_get_config_path": "",
    "asv.environment:Environment.__init__": "self conf python requirements tagged_env_vars",
    "asv.environment:Environment._set_commit_hash": "self commit_hash",
    "asv.machine:Machine.load": "interactive force_interactive _path machine_name",
    "asv.plugins.git:Git._run_git": "self args",
    "asv.graph:Graph.__init__": "self benchmark_name params",
    "asv.publishing:OutputPublisher.publish": "conf repo benchmarks graphs revisions",
    "asv.results:Results.load_data": "self result_dir",
    "asv.util:write_json": "path data",
}


def test_the_pinned_versions_are_installed():
    assert (version("asv"), version("asv-runner")) == ("0.6.6", "0.3.2")


@pytest.mark.parametrize(("name", "leading"), SIGNATURES.items())
def test_signatures(name, leading):
    parameters = list(inspect.signature(pkgutil.resolve_name(name)).parameters)
    assert parameters[: len(leading.split())] == leading.split()


def test_stock_asv_reads_and_publishes_what_the_plugin_stores(kernels):
    commit = kernels.commit("def triple(x): return x * 3")
    kernels.asv("run", "-b", "Triple.track_latency")
    (file,) = kernels.result_files()
    results = Results.load(str(file))
    assert results.commit_hash == commit
    assert results._filename == f"{file.parent.name}/{file.name}"
    kernels.configure(plugins=[], environment_type="virtualenv")
    assert "Skipping" not in kernels.asv("publish")
    assert "Triple.track_latency" in kernels.asv("compare", "HEAD", "HEAD")
