"""One case's crash, hang or fault does not take the others with it."""

import os
from textwrap import dedent

import pytest
import torch

from kernelzoo_bench.schema.effort import QUICK
from kernelzoo_bench.schema.records import CaseId
from kernelzoo_bench.schema.timing_warnings import run_warnings
from kernelzoo_bench.suite.precompiling import precompile_cases, precompile_jobs
from kernelzoo_bench.suite.provenance import Provenance
from kernelzoo_bench.suite.runner import CaseRunner
from kernelzoo_bench.workers.worker import Job, WorkerError

TROUBLE = """
    import os, signal, time, torch
    from kernelzoo_bench.asv.benchmark import KernelBenchmark
    from kernelzoo_bench.case import Case

    OPS = {
        "fine": lambda x: print("chatter") or x + x,
        "notes": lambda x: print(os.getpid(), file=open(__file__ + ".ours", "a")) or x + x,
        "tunes": lambda x: print(os.getpid(), file=open(__file__ + ".peer", "a")) or x + x,
        "crash": lambda x: os.kill(os.getpid(), signal.SIGSEGV),
        "hang": lambda x: time.sleep(600),
        "memory": lambda x: x.new_empty(1 << 48),
        "fault": lambda x: x[torch.full((1,), 10**9, device=x.device)],
        "waits": lambda x: x * (2 + 0 * x[0].item()),
    }

    class Trouble(KernelBenchmark):
        def case(self, ours, peer):
            return Case(
                inputs=lambda draw: [draw.normal(8, dtype=torch.float32)],
                ours=OPS[ours.split()[0]],
                reference=lambda x: x * 2,
                peers={"rival": lambda: OPS[peer]},
                tuning=("rival",) if peer in ("tunes", "crash") and "notes" in ours else (),
                bytes_moved=1 << 24,
                flops={"float": 2.5e3, "text": "8"}.get(peer, 0),
            )
"""


@pytest.fixture
def runner(tmp_path):
    (tmp_path / "__init__.py").write_text(dedent(TROUBLE))
    with CaseRunner(tmp_path) as runner:
        yield runner


def measure(runner, ours, peer="fine", timeout_seconds=120):
    case = CaseId("Trouble", {"ours": ours, "peer": peer}, "1")
    return runner.measure(case, timeout_seconds=timeout_seconds, effort=QUICK)


@pytest.mark.parametrize(
    ("ours", "reason"),
    [
        ("crash", "Segmentation fault"),
        ("hang", "no result within 2 s"),
        ("memory", "memory"),
        pytest.param("fault", "device-side assert", marks=pytest.mark.gpu),
        pytest.param("waits", "captur", marks=pytest.mark.gpu),
    ],
)
def test_trouble_stays_in_its_case(runner, ours, reason):
    troubled = measure(runner, ours, timeout_seconds=2 if ours == "hang" else 120)
    assert troubled.status == "failed"
    assert reason in troubled.reason
    assert measure(runner, "fine").status == "ok"
    assert "chatter" in runner.output


def test_a_peer_tunes_in_a_process_that_times_nothing(runner, tmp_path):
    with CaseRunner(tmp_path, environ=os.environ | {"KERNELZOO_PEERS": "all"}) as asked:
        assert measure(asked, "notes", "tunes").status == "ok"
        assert measure(asked, "fine").status == "ok"
        assert "Segmentation fault" in measure(asked, "notes", "crash").absent_peers["rival"]
    ours, peer = ((tmp_path / f"__init__.py.{n}").read_text().split() for n in ("ours", "peer"))
    assert peer[0] not in ours


def test_cases_that_are_tuned_first_share_one_worker_for_that_and_one_for_timing(runner, tmp_path):
    cases = [CaseId("Trouble", {"ours": n, "peer": "tunes"}, "1") for n in ("notes", "notes too")]
    with CaseRunner(tmp_path, environ=os.environ | {"KERNELZOO_PEERS": "all"}) as asked:
        for case in cases:
            asked.tune(case, timeout_seconds=120)
        tuners = (tmp_path / "__init__.py.peer").read_text().split()
        for case in cases:
            assert asked.measure(case, timeout_seconds=120, effort=QUICK).status == "ok"
    (timer,) = set((tmp_path / "__init__.py.ours").read_text().split())
    assert tuners[0] == tuners[1] != timer


def test_a_count_may_be_any_number(runner):
    assert measure(runner, "fine", "float").flops == 2500
    assert "flops is '8'; expected a number" in measure(runner, "fine", "text").reason


@pytest.mark.gpu
@pytest.mark.parametrize("peer", ["crash", "fault", "waits"])
def test_a_peer_that_brings_the_worker_down_costs_only_itself(runner, peer):
    measurement = measure(runner, "fine", peer)
    assert (measurement.status, list(measurement.absent_peers)) == ("ok", ["rival"])


@pytest.mark.gpu
def test_the_card_and_its_other_users_are_recorded(runner):
    torch.zeros(1, device="cuda")
    conditions = runner.start()
    assert conditions.device == torch.cuda.get_device_name()
    assert conditions.driver
    assert "The card is busy" in run_warnings(conditions, [])[0]
    assert measure(runner, "fine").card.sm_clock_mhz > 0


def test_benchmarks_that_do_not_import_are_reported(tmp_path):
    (tmp_path / "__init__.py").write_text("raise SystemError('planted')")
    with pytest.raises(WorkerError, match="SystemError: planted"), CaseRunner(tmp_path) as broken:
        broken.start()


def test_precompiling_calls_each_case_and_outlives_those_that_fail(runner, tmp_path):
    cases = [CaseId("Trouble", {"ours": ours, "peer": "fine"}, "1") for ours in ("crash", "fine")]
    lines = []
    precompile_cases(
        [job for case in cases for job in precompile_jobs(case, 120, peers=False)],
        lambda variables: CaseRunner(tmp_path, environ=os.environ | variables),
        workers=1,
        report=lines.append,
    )
    outcomes = dict(line.split(") ", 1) for line in lines)
    crashed, fine = (outcomes[str(case)[:-1]] for case in cases)
    assert crashed.startswith("not compiled") and "Segmentation fault" in crashed
    assert fine.startswith("compiled")


def test_what_a_peer_adds_to_the_path_is_no_change_of_libraries(tmp_path):
    bundled = tmp_path / "bundled"
    (bundled / "helper-1.0.dist-info").mkdir(parents=True)
    loader = f"lambda: __import__('sys').path.append({str(bundled)!r})"
    (tmp_path / "__init__.py").write_text(dedent(TROUBLE).replace("lambda: OPS[peer]", loader))
    environ = os.environ | Provenance(str(tmp_path), [], [], built=False).variables
    case, digests = CaseId("Trouble", {"ours": "fine", "peer": "fine"}, "1"), []
    for peers in (False, True):
        with CaseRunner(tmp_path, environ=environ, deferred=True) as runner:
            runner.worker.call(Job("prepare", ([case], peers)))
            digests.append(runner.start().libraries_digest)
    assert digests[0] == digests[1] is not None


def test_a_prepared_worker_has_not_started_and_can_leave_the_peers_out(tmp_path):
    (tmp_path / "__init__.py").write_text(dedent(TROUBLE))
    case = CaseId("Trouble", {"ours": "fine", "peer": "crash"}, "1")
    broken = CaseId("Trouble", {"ours": "nonesuch", "peer": "fine"}, "1")
    with CaseRunner(tmp_path, deferred=True) as runner:
        assert runner.worker.call(Job("prepare", ([broken, case], True))) is True
        measurement = runner.measure(case, timeout_seconds=120, effort=QUICK, peers=False)
    assert (measurement.status, measurement.absent_peers) == ("ok", {})
    assert [*measurement.timings] == ["ours", "eager"]
