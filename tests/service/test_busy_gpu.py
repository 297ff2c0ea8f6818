"""A made-up card, on a made-up clock."""

from types import SimpleNamespace

import pytest
import torch

from kernelzoo_bench.asv.project import AsvProject, load_project
from kernelzoo_bench.measure import host
from kernelzoo_bench.schema.records import CardState, CaseId, Measurement
from kernelzoo_bench.service import idle
from kernelzoo_bench.service.measurer import Measurer
from kernelzoo_bench.service.watcher import Settings, Watcher
from kernelzoo_bench.store.journal import Journal


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimpleNamespace(uuid="ours", now=0, busy_until=0)
    gpu.state = lambda own_processes: CardState(other_processes=int(gpu.now < gpu.busy_until))
    other = SimpleNamespace(uuid="other", state=lambda own_processes: CardState(other_processes=9))

    def sleep(seconds):
        gpu.now += seconds

    monkeypatch.setattr(idle, "cards", lambda: [other, gpu])
    monkeypatch.setattr(idle, "visible_gpus", lambda: [("A GPU", "ours")])
    monkeypatch.setattr(idle, "time", SimpleNamespace(monotonic=lambda: gpu.now, sleep=sleep))
    return gpu


@pytest.fixture
def project(clone, monkeypatch):
    for name in ("HOME", "KERNELZOO_MACHINE", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, clone.environ[name])
    clone.add("first")
    return load_project(clone.root / "asv.conf.json")


def test_a_pass_gives_way_and_the_next_takes_the_commit_up(gpu, clone, project):
    gpu.busy_until, said = 900, []
    watcher = Watcher(project, Settings([], idle.IdlePolicy(600), 50), said.append)
    assert (watcher.run_pass(refetch=False), clone.take_runs()) == (2, [])
    assert "still busy after 600 s: 1 other process" in said[-1]
    assert clone.watched.failures == {}
    assert (watcher.run_pass(refetch=False), clone.take_runs(), gpu.now) == (0, ["first"], 900)


def test_sharing_does_not_wait(gpu):
    gpu.busy_until = 900
    assert (idle.IdlePolicy(0, shares=True).wait(print), gpu.now) == (False, 0)


def test_only_a_disturbed_case_is_measured_again_once_the_card_is_free(gpu, project, monkeypatch):
    monkeypatch.setattr(AsvProject, "environment_names", {"env"})
    journal, runs = Journal(project.results_dir / "here/abcdef01-env.runs.jsonl"), []

    def run(self, commit, patterns, only_missing):
        for size in (1, 2):
            card = CardState(other_processes=int(size == 2 and not runs))
            journal.add_case(Measurement(CaseId("b.Op", {"size": size}, "1"), "ok", card=card))
        runs.append((list(patterns), only_missing, gpu.now))
        gpu.busy_until = 40
        return 0

    monkeypatch.setattr(Measurer, "_run", run)
    Measurer(project, project.env_dir, idle.IdlePolicy(600), print).complete("abcdef012", [])
    assert runs == [([], True, 0), ([r"^b\.Op\.\w+\(2\)$"], False, 40)]


def test_the_cards_are_those_that_torch_sees(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("""
import uuid
from types import SimpleNamespace as Has

print("A greeting from a site hook")
cuda = Has(
    is_available=lambda: True,
    device_count=lambda: 2,
    get_device_properties=lambda index: Has(name=f"GPU {index}", uuid=uuid.UUID(int=index)),
)
""")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    monkeypatch.setattr(host, "cards", lambda: ["a card"])
    zeros = "00000000-0000-0000-0000-00000000000"
    assert host.visible_gpus.__wrapped__() == [("GPU 0", f"{zeros}0"), ("GPU 1", f"{zeros}1")]


@pytest.mark.gpu
def test_a_real_process_on_the_card_is_seen():
    torch.zeros(1, device="cuda")
    assert host.measured_device() == torch.cuda.get_device_name()
    assert "other process" in idle.who_else()
