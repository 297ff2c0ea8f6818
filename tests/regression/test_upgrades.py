"""A history across a new Triton or torch, and across adding the plugin."""

import json
import zipfile

import pytest

from ..cli.test_check import CLOCK
from ..site.sites import Site, made_up, slower_from
from ..toys import KERNEL_BENCHMARKS, Project
from .stored import history, history_text


def in_environment(project, numbers, triton, slowdown=lambda number, case: 1):
    project.measure(numbers, slowdown)
    for path in list(project.root.glob("results/*/*-env.*")):
        if path.suffix == ".json":
            data = json.loads(path.read_text())
            data["params"]["triton"] = data["env_name"] = triton
            path.write_text(json.dumps(data))
        path.rename(path.with_name(path.name.replace("-env.", f"-{triton}.")))
    return project


def upgraded(root, first=5):
    project = in_environment(made_up(root, 10), range(6), "3.6")
    return in_environment(project, range(first, 10), "3.9", slower_from(0))


@pytest.mark.parametrize(("first", "text"), [(5, ""), (6, ", or a commit that came with it")])
def test_the_history_goes_on_and_the_step_is_the_upgrades(tmp_path, first, text):
    upgraded(tmp_path, first)
    code, changes = history(tmp_path)
    assert (code, {change["outcome"] for change in changes}) == (0, {"upgrade"})
    assert changes[0]["causes"][0]["text"] == f"the upgrade: triton 3.6 → 3.9{text}"
    assert "UPGRADE  2 cases" in history_text(tmp_path)[1]
    site = Site(tmp_path)
    assert site.text().count("Measured at") == 2  # One card, and its table's heading.
    assert "Changed by the last upgrade" in site.text()


def test_a_regression_from_before_an_upgrade_still_stands(tmp_path):
    project = in_environment(made_up(tmp_path, 10), range(6), "3.6", slower_from(3))
    in_environment(project, range(6, 10), "3.9")
    assert (history(tmp_path)[0], Site(tmp_path).verdict) == (1, "Regressed")


def test_the_environments_of_a_matrix_stay_apart(tmp_path):
    project = in_environment(made_up(tmp_path, 6), range(6), "3.6")
    in_environment(project, range(6), "3.9", slower_from(0))
    assert history(tmp_path) == (0, [])


def test_asv_compare_takes_two_environments_or_two_cards_on_request(tmp_path):
    project = Project(tmp_path)
    made = upgraded(project.root).measure([9], machine="Other", speed=0.5)
    here, commit = ("-m", "Made-up-GPU"), made.commits[5]
    refusal = project.asv("compare", made.commits[0], "main", *here, code=2)
    assert "-E 3.6 -E 3.9" in refusal
    text = project.asv("compare", commit, commit, *here, "-E", "3.6", "-E", "3.9", code=1)
    assert "Two environments: 3.6 → 3.9" in text and "the upgrade: triton 3.6 → 3.9" in text
    text = project.asv("compare", "main", "main", *here, "-m", "Other")
    assert text.startswith("Passed: 2 faster") and "Made-up-GPU → Other" in text


@pytest.mark.thorough
def test_a_check_runs_one_commit_in_two_environments(tmp_path):
    for version in (1, 2):
        with zipfile.ZipFile(tmp_path / f"library-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("library.py", f"BUFFERS = {version}")
            info = f"library-{version}.dist-info"
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: library\nVersion: {version}\n"
            )
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")
    project = Project(tmp_path, KERNEL_BENCHMARKS)
    project.environ["PIP_FIND_LINKS"] = str(tmp_path)
    project.commit(
        f"{CLOCK}\nimport library\ndef double(x):\n spend(1e-3)\n"
        " scratch = [x.clone() for _ in range(library.BUFFERS)]\n return x + x"
    )
    pins = ("--base-with", "library==1", "--head-with", "library==2")
    text = project.kernelzoo("check", *pins, "-b", r"Double\(8", code=1)
    assert "HEAD with library==2" in text and "against HEAD with library==1" in text
    assert "one more buffer" in text


def test_a_project_keeps_its_machine_and_its_series_when_it_adds_the_plugin(tmp_path):
    project = Project(tmp_path)
    first = project.commit()
    project.configure(plugins=[], environment_type="existing")
    project.asv("machine", "--yes", "--machine", "our lab", "--os", "Linux")
    search = f"{project.root / 'src'}:{project.environ.get('PYTHONPATH', '')}"
    project.asv("run", "--set-commit-hash=HEAD", ASV_PYTHONPATH=search)
    project.configure()
    second = project.commit(cost=2)
    project.asv("run")
    assert {file.parent.name for file in project.result_files()} == {"our lab"}
    assert "os" in json.loads((project.root / "results/our lab/machine.json").read_text())
    (change,) = history(project.root)[1]
    assert (change["last_before"], change["first_after"], change["ratio"]) == (first, second, 2)
