"""Which code is measured, and under which key it is stored."""

import json
import zipfile

import pytest

from ..toys import DOUBLE, Project


def test_each_commit_is_measured_offline_and_never_the_working_tree(plain):
    commits = [plain.commit(cost=cost) for cost in (1, 2, 3)]
    plain.write("src/toy/__init__.py", "COST = SPEEDUP = 99")
    plain.asv("run", "HEAD~2..HEAD", PYTHONPATH=f"{plain.environ.get('PYTHONPATH', '')}:src")
    assert plain.measured() == set(commits[1:])
    assert [plain.stored(commit, "track_cost") for commit in commits[1:]] == [[2], [3]]


def test_no_commit_finds_the_extensions_that_another_built(plain):
    source = """
        import os, pathlib  # As cpp_extension does, it builds only what is not there.
        built = pathlib.Path(os.environ["TORCH_EXTENSIONS_DIR"], "op.so")
        built.parent.mkdir(exist_ok=True)
        built.exists() or built.write_text(str(COST))
        COST = int(built.read_text())
    """
    commits = [plain.commit(source, cost=cost) for cost in (1, 2)]
    plain.asv("run", "ALL", TORCH_EXTENSIONS_DIR=str(plain.root / "shared"))
    assert [plain.stored(commit, "track_cost") for commit in commits] == [[1], [2]]


def test_the_commits_package_is_measured_whatever_edits_the_search_path(kernels):
    commit = kernels.commit(DOUBLE)
    kernels.write("src/toy/__init__.py", "def double(x): return 1 / 0")
    kernels.write("benchmarks/__init__.py", f"import sys; sys.path.insert(0, '{kernels.root}/src')")
    kernels.asv("run", "-b", "Double.track_error")
    assert kernels.stored(commit, "Double.track_error") == [0, 0, 0]


@pytest.mark.parametrize("mistake", [{"project": "Toy"}, {"package_dir": "src"}])
def test_a_package_that_no_commit_has_is_refused(plain, mistake):
    plain.commit()
    plain.configure(**mistake)
    output = plain.asv("run", code=1)
    assert 'Set "package_dir"' in output
    assert "Traceback" not in output
    assert not plain.measured()


def test_a_commit_from_before_the_package_is_skipped(kernels):
    early = kernels.commit(source=None)
    kernels.commit("def triple(x): return x * 3")
    output = kernels.asv("run", f"{early}^!", "-b", "Triple.track_latency")
    assert "has no src/toy/__init__.py" in output
    assert [case["status"] for case in kernels.journal_entries(early, "case")] == ["skipped"]


def test_code_cannot_be_stored_under_another_hash(plain):
    plain.commit()
    output = plain.asv("run", "-E", "existing", "--set-commit-hash", "HEAD", code=1)
    assert "whatever is installed" in output
    assert not plain.measured()


def test_an_existing_environment_measures_and_stores_nothing(kernels):
    kernels.commit("def triple(x): return x * 3")
    search = f"{kernels.root / 'src'}:{kernels.environ.get('PYTHONPATH', '')}"
    output = kernels.asv("run", "-E", "existing", "-b", "Triple.track_latency", PYTHONPATH=search)
    assert "1/1 bench.Triple(64)" in output
    assert "skipped" not in output
    assert not (kernels.root / "results").exists()


def test_a_matrix_entry_pins_another_triton(tmp_path):
    with zipfile.ZipFile(tmp_path / "triton-9.9-py3-none-any.whl", "w") as wheel:
        wheel.writestr("triton/__init__.py", "__version__ = '9.9'")
        info = "triton-9.9.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: triton\nVersion: 9.9\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    benchmarks = "import triton\ndef track_major(): return int(triton.__version__[0])"
    project = Project(tmp_path, benchmarks, matrix={"req": {"triton": ["9.9", None]}})
    project.commit()
    project.asv("run", PIP_FIND_LINKS=str(tmp_path))
    results = [json.loads(file.read_text()) for file in project.result_files()]
    seen = {r["params"]["triton"][0]: r["results"]["bench.track_major"][0] for r in results}
    assert seen == {"3": [3], "9": [9]}


def test_history_is_keyed_by_device_and_versions_and_cpu_results_are_ignored(plain):
    plain.write(".gitignore", ".asv\n__pycache__")
    plain.commit()
    plain.asv("run")
    (file,) = plain.result_files()
    params = json.loads(file.read_text())["params"]
    assert set(params) == {"machine", "device", "arch", "python", "torch", "triton"}
    assert params["machine"].startswith("cpu-")
    assert params["machine"].split("-")[1] in params["device"]
    assert f"torch{params['torch']}-triton{params['triton']}" in file.name
    assert plain.git("status", "--porcelain", "-uall") == "?? results/benchmarks.json"


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "NVIDIA-H100-80GB-HBM3"),
        ("NVIDIA H200", "NVIDIA-H200"),
        ("CPU: Intel(R) Xeon(R) Gold 6248 @ 2.50GHz", "cpu-Intel-Xeon-Gold-6248-2.50GHz"),
    ],
)
def test_machine_names(monkeypatch, device, name):
    from kernelzoo_bench.asv import machine

    monkeypatch.delenv("KERNELZOO_MACHINE", raising=False)
    monkeypatch.setattr(machine, "measured_device", lambda: device)
    assert machine.machine_name() == name


def test_the_name_can_be_overridden_but_not_to_mix_devices(plain):
    plain.commit()
    plain.asv("run", KERNELZOO_MACHINE="rack-1")
    plain.asv("run", "-m", "rack-2")
    assert [file.parent.name for file in plain.result_files()] == ["rack-1", "rack-2"]
    plain.write("results/rack-1/machine.json", '{"machine": "rack-1", "device": "NVIDIA H200"}')
    assert "holds results of NVIDIA H200" in plain.asv("run", "-m", "rack-1", code=1)
    assert "names a folder" in plain.asv("run", "-m", "../up", code=1)


def test_a_bare_run_on_a_feature_branch_measures_it_and_main(plain):
    plain.commit()
    main = plain.commit()
    plain.git("checkout", "-b", "feature")
    feature = plain.commit()
    plain.asv("run")
    assert plain.measured() == {main, feature}


def test_a_checkout_without_the_configured_branch_still_works(plain):
    commit = plain.commit()
    plain.git("checkout", "--detach")
    plain.git("branch", "-D", "main")
    assert "main does not exist" in plain.asv("run")
    plain.asv("publish")
    assert commit[:8] in (plain.root / "html/index.html").read_text()


def test_new_means_new_to_this_machine(plain):
    plain.commit()
    measured = plain.commit()
    plain.asv("run")
    new = {plain.commit(), plain.commit()}
    plain.asv("run", "-m", "elsewhere")
    plain.asv("run", "NEW")
    here = {file.name[:8] for file in plain.result_files(machine="cpu-*")}
    assert here == {commit[:8] for commit in (measured, *new)}
    assert "No new commits" in plain.asv("run", "NEW")
